"""How runs are played: `run_trials`, the choice of an engine, and a folder for each engine."""
