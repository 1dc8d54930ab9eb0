"""The compiler's targets for an NVIDIA GPU, and launching what they write."""
