"""The compiler's two targets for a CPU, and compiling and loading their code."""
