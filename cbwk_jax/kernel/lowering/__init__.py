"""From a jaxpr to the graph. The table in `primitives.py` names a rule for each primitive."""
