"""Deciding the order of the steps, which share a loop, and where arrays are kept."""
