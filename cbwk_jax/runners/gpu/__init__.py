"""Playing runs on a GPU, with the compiled kernel or with the scan."""
