"""Compile the reference job, markets and the paper's experiment for an H100, with no card.

It needs Python 3.12 and `pip install . tabulate "jax[cuda13]==0.11.2"`, which is 1.3 GB.
"""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

from experiments.recording import (
    record,
)

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
from jax.experimental import topologies

import cbwk_jax as cb
from cbwk_jax import cli
from cbwk_jax.benchmarks.programs import Solution
from cbwk_jax.cli.doctor import probes
from cbwk_jax.engine.job import Job, Rules, checked_job, env_records
from cbwk_jax.runners.choice import choose_runner
from cbwk_jax.runners.devices import compiler_options
from cbwk_jax.runners.scan import blocks
from cbwk_jax.sweeps.reducing import on_one_device
from experiments.speed.gpu_jobs import JOBS

MEMORY, MOST_MEMORY = 84_978_434_048, 16e9
MSLR_QUERIES = 31_531
H100 = f"""platform_name: "CUDA" device_description_str: "H100" gpu_device_info {{
    cuda_compute_capability {{ major: 9 }} core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
    threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
    registers_per_block_limit: 65536 registers_per_core_limit: 65536
    shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
    shared_memory_per_core: 233472 l2_cache_size: 52428800
    device_memory_size: {MEMORY} memory_bandwidth: 3352320000000
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}"""


def compiled(job: Job, policy: Any, stop: str, engine: str, card: Any) -> Any:
    """The program of one batch of a sweep with regret."""
    pool = (int(0.75 * MEMORY),) * 2  # what JAX takes by default
    with (
        mock.patch("cbwk_jax.runners.devices.device_memory", return_value=pool),
        mock.patch("cbwk_jax.core.checks.device_memory", return_value=pool),
        mock.patch("cbwk_jax.runners.choice.verify_on_card"),
    ):
        runner = choose_runner(engine, job, policy, Rules(job.horizon, stop), (card,))

    def batch(job: Job, policy: Any, fluid: Solution) -> Any:
        how = runner.rules, runner.config, runner.devices, on_one_device
        given = fluid, job.env.spec.constraints, dict.fromkeys(env_records(job))
        return blocks.simulate(job, policy, job.n_trials, *how, given)

    values = np.zeros((len(job.budgets), job.n_trials), np.float32)
    there = jax.sharding.SingleDeviceSharding(card)
    inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there),
        (job, policy, Solution(values, values > 0, None)),
    )
    return jax.jit(batch).lower(*inputs).compile(compiler_options(card))


def host_waits(text: str) -> float:
    """At most. XLA reads a branch's index on the host, and the test of a loop of unknown length."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))

    def inside(name: str) -> Iterator[float]:
        for line in bodies[name].splitlines():
            if " while(" in line:
                passes = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                body = re.findall(r"body=%([\w.-]+)", line)[0]
                yield int(passes[1]) * sum(inside(body)) if passes else np.inf
            elif " conditional(" in line:
                listed = re.findall(r"_computations?=(\{[^}]*\}|\S+)", line)
                yield 1 + max(sum(inside(b)) for b in re.findall(r"%([\w.-]+)", " ".join(listed)))
            elif " call(" in line:
                yield sum(inside(re.findall(r"to_apply=%([\w.-]+)", line)[0]))

    return sum(inside(re.findall(r"^ENTRY %(\S+)", text, re.M)[0]))


def jobs() -> Iterator[tuple[str, Job, Any, str]]:
    env, policy = probes.reference_job()
    for horizon in (probes.HORIZON, 100 * probes.HORIZON):
        job = checked_job(env, horizon, [0.6 * horizon], 2**15, 0, 0)
        yield "reference", job, policy, "strict"

    for name in "market of 5", "market of 20":
        market, (env, policy) = JOBS[name], JOBS[name].make()
        budgets = [market.rate * market.horizon]
        yield name, checked_job(env, market.horizon, budgets, 2**14, 0, 0), policy, "strict"

    options = cli.parser().parse_args(["paper", "--out", "unused"])
    queries = cb.data.ranking_stand_in(n_queries=MSLR_QUERIES, n_arms=options.arms)
    env = cb.envs.ranking(queries, noise=options.noise, scale=False)
    job = checked_job(env, options.horizon, options.budgets, options.trials, 0, 0)
    for name, policy in cli.paper.paper_policies(options).items():
        yield f"paper, {name}", job, policy, options.stop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", default=["scan", "kernel"])
    engines = parser.parse_args().engines
    (card,) = topologies.get_topology_desc(
        platform="cuda", target_config=H100, topology="1x1x1"
    ).devices
    table, failures = {}, []
    for name, job, policy, stop in jobs():
        runs = job.n_trials * len(job.budgets)
        row = table[f"{name}, {runs:,} runs of {job.horizon:,} rounds"] = {}
        for engine in engines:
            program = compiled(job, policy, stop, engine, card)
            use, waits = program.memory_analysis(), host_waits(program.as_text())
            size = use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes
            row |= {f"Waits: {engine}": f"{waits:g}", f"GB: {engine}": size / 1e9}
            if waits > job.horizon / 10 or size > MOST_MEMORY:
                failures.append(f"{name} on the {engine}")
    record("gpu/compiled", "Job", table)
    if failures:
        raise SystemExit(f"Too many waits, or too much memory: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
