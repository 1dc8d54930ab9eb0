"""Assemble the GPU kernel of every built-in job with NVIDIA's `ptxas`, which needs no card.

Run it from the checkout's root: `python -m experiments.assemble_kernels`.
"""

from __future__ import annotations

import os
import re
import subprocess
from typing import Any, NamedTuple

import numpy as np

import cbwk_jax as cb
from cbwk_jax import cli
from cbwk_jax.cli.doctor.reference import reference_job
from cbwk_jax.core.arrays import abstract
from cbwk_jax.engine.fused import Run
from cbwk_jax.engine.gpu_kernel import segment_kernel
from cbwk_jax.engine.job import Rules
from cbwk_jax.kernel import GpuKernel
from tests.cases import NAMES, case

# A multiprocessor's shared memory in KiB. Both have 65,536 registers, and 64 warps in 32 blocks.
SHARED = {"sm_80": 164, "sm_90": 228}


class Usage(NamedTuple):
    registers: int
    spilled: int
    stack: int
    warps: int


def kernel_of(env: Any, policy: Any, horizon: int = 2000, trace: bool = False) -> GpuKernel:
    run = Run(env, policy, np.ones(env.spec.n_resources), np.uint32(0), np.uint32(0))
    return segment_kernel(abstract(run), Rules(horizon, "strict", trace))


def assembled(kernel: GpuKernel, card: str) -> Usage:
    command = ["ptxas", "--verbose", f"--gpu-name={card}", "--output-file", os.devnull, "-"]
    done = subprocess.run(command, input=kernel.ptx, text=True, capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    registers, spilled, stack = (
        int(re.findall(rf"(\d+) {what}", done.stderr)[0])
        for what in ("registers", "bytes spill stores", "bytes stack frame")
    )
    # A block is one warp. It takes registers 256 at a time, from one of four files, and 1 KiB more.
    by_registers = 4 * (16_384 // (256 * -(-registers // 8)))
    by_memory = SHARED[card] * 1024 // (kernel.near_bytes + 1024)
    return Usage(registers, spilled, stack, min(by_registers, by_memory, 32))


def main() -> None:
    ridge, options = cb.oracles.ridge(), cli.parser().parse_args(["paper", "--out", "unused"])
    ranking = cb.envs.ranking(cb.data.ranking_stand_in(), scale=False)
    jobs = {
        "the reference job": reference_job(),
        "aupd on linear()": (cb.envs.linear(), cb.policies.aupd(ridge)),
        "paced on linear()": (cb.envs.linear(), cb.policies.paced(ridge)),
        **{f"paper, {n}": (ranking, p, 5000) for n, p in cli.paper.paper_policies(options).items()},
        **{name: case(name) for name in NAMES},
    }
    print(f"Pairs are {' / '.join(SHARED)}. Warps are those that one multiprocessor holds, of 64.")
    print("| Job | Shared KiB a warp | Other KiB | Registers | Spilled bytes | Stack | Warps |")
    for name, job in jobs.items():
        kernel = kernel_of(*job)
        usages = [assembled(kernel, card) for card in SHARED]
        pairs = " | ".join(f"{a} / {b}" for a, b in zip(*usages, strict=True))
        memory = f"{kernel.near_bytes / 1024:.1f} | {kernel.far_bytes / 1024:.1f}"
        print(f"| {name} | {memory} | {pairs} |", flush=True)


if __name__ == "__main__":
    main()
