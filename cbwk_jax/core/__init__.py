"""What all other packages build on: the protocols, draws, periods, checks and array helpers."""
