"""`resolving`, which solves the estimated program again as the run goes."""
