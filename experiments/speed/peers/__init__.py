"""Other implementations of the benchmarked jobs. They share no code with cbwk_jax."""
