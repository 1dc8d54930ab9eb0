"""Evaluating policies from logs."""
