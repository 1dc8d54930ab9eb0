"""The three protocols, and the objects that their methods pass. `cbwk_jax.types` exports them."""
