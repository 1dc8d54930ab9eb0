"""How an agent is kept: as events in a database or a log, or as a saved file."""
