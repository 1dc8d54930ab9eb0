"""Benchmarks. Each times the programs that it compares in turns, within one run."""
