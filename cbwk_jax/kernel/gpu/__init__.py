"""The compiler's targets for an NVIDIA GPU, and launching their code."""
