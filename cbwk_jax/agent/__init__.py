"""A policy on real traffic."""
