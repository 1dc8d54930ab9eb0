"""Summaries of results, and `check_component` for a user's own parts."""
