"""Real traffic: the agent, and evaluation from logs."""
