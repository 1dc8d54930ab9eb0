"""Reading learning-to-rank files."""
