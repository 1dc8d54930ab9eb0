"""Reading logs of choices, from a table or from an agent's events."""
