"""Opening sweeps, agents and stores that earlier releases wrote."""
