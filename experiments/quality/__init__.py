"""How much policies and agents earn, and how often the intervals from logs hold."""
