"""Assemble the GPU kernel of every built-in job with NVIDIA's `ptxas`, which needs no card.

It needs `ptxas` and `nvdisasm` on the path, as from the packages `nvidia-cuda-nvcc` and
`nvidia-cuda-nvdisasm`.
"""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cbwk_jax as cb
from cbwk_jax import cli
from cbwk_jax.core.arrays import abstract
from cbwk_jax.engine.job import checked_job
from cbwk_jax.kernel import GpuKernel, GpuProgram
from cbwk_jax.kernel.gpu.layouts import MANY_RUNS
from cbwk_jax.runners.cpu.fused import Run
from cbwk_jax.runners.gpu.kernel_blocks import Segment
from experiments.recording import (
    record,
)
from experiments.speed.gpu_jobs import JOBS
from tests.cases import NAMES, case, feature_cases

CARDS = "sm_80", "sm_90"
# Registers, spilled bytes and instructions for sm_90, of the prototype that was timed on an H100.
PROTOTYPE = {
    "reference": (255, 48, 2992),
    "auto": (243, 0, 11_248),
    "64 features": (168, 0, 5312),
    "128 features": (168, 0, 10_440),
}


class Usage(NamedTuple):
    registers: int
    spilled: int


def program_of(env: Any, policy: Any, horizon: int = 2000, **options: Any) -> GpuProgram:
    stop = options.pop("stop", "strict")
    job = checked_job(env, horizon, [1], 1, 0, 0, **options)
    run = Run(job.env, policy, job.budgets[0], np.uint32(0), np.uint32(0))
    return Segment.of(abstract(run), job.rules(stop)).program


def assembled(kernel: GpuKernel, card: str, file: Path) -> Usage:
    command = ["ptxas", "--verbose", f"--gpu-name={card}", "--output-file", str(file), "-"]
    done = subprocess.run(command, input=kernel.ptx, text=True, capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    counted = "registers", "bytes spill stores"
    return Usage(*(int(re.findall(rf"(\d+) {what}", done.stderr)[0]) for what in counted))


def n_instructions(file: Path) -> int:
    listing = subprocess.check_output(["nvdisasm", "-c", str(file)], text=True)
    return len(re.findall(r"/\*[0-9a-f]{4,}\*/", listing))


def kernels() -> Iterator[tuple[str, GpuKernel]]:
    """The benchmark's at their own sizes, and the others for few runs and for many."""
    for name, job in JOBS.items():
        yield name, program_of(*job.make(), job.horizon).kernel(job.n_trials)
    options = cli.parser().parse_args(["paper", "--out", "unused"])
    ranking = cb.envs.ranking(cb.data.ranking_stand_in(), scale=False)
    others = {f"paper, {n}": (ranking, p, {}) for n, p in cli.paper.paper_policies(options).items()}
    others |= {name: (*case(name), {}) for name in NAMES}
    others |= {name: (*x, rules | {"horizon": 70}) for name, (*x, rules) in feature_cases().items()}
    for name, (env, policy, rules) in others.items():
        program = program_of(env, policy, **rules)
        yield from ((name, x) for x in dict.fromkeys(map(program.kernel, (1, MANY_RUNS))))


def main() -> None:
    table, spills = {}, []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernel.cubin")
        for name, kernel in kernels():
            usages = [assembled(kernel, card, file) for card in CARDS]
            spills += [usage.spilled for usage in usages]
            print(name, kernel.group, *usages, flush=True)
            if name in PROTOTYPE and name not in table:
                names = "Registers", "Bytes spilled", "Instructions"
                sizes = zip(
                    names, (*usages[-1], n_instructions(file)), PROTOTYPE[name], strict=True
                )
                table[name] = {
                    "Threads for each run": str(kernel.group),
                    "KiB shared for a warp": kernel.rendered.near_bytes / 1024,
                    **{column: f"{ours:,} ({theirs:,})" for column, ours, theirs in sizes},
                }
    table[f"the worst of all {len(spills)} kernels"] = {"Bytes spilled": f"{max(spills):,}"}
    record("gpu/assembled", "Job", table, "{:.1f}")


if __name__ == "__main__":
    main()
