"""Deciding the order of the steps, which of them share a loop, and where arrays are stored."""
