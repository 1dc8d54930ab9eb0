"""How an agent persists: as events in a database or a log, or as a saved file."""
