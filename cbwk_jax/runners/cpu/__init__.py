"""Playing runs on a CPU with the compiled kernel."""
