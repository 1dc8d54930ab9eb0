"""How runs are played. Every runner plays the round of `engine/`, and meets the same draws.

`run_trials` checks its arguments, and `choice` picks one of two engines. The kernel compiles the
round into one native loop, which `cpu/` or `gpu/` drives. The scan, in `scan/`, leaves the rounds
to XLA, and so takes any JAX code. `devices` spreads XLA's trials over devices, with
`compiler_options`. `host` runs the CPU's kernel on threads, even inside a user's `jit` or `vmap`.
"""
