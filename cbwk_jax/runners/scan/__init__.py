"""The scan, in which XLA plays the rounds. It takes any JAX code."""
