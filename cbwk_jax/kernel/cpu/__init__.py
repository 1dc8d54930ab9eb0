"""The compiler's two targets for a CPU, and loading what they write."""
