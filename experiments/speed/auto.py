"""`auto`'s rate beside `paced`'s, and a shared context beside the same model in blocks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import cbwk_jax as cb
from cbwk_jax.envs._pool import block_per_arm
from experiments.recording import (
    record,
)
from experiments.speed.common import reference_job, side_by_side

PACED, AUTO = cb.policies.paced(cb.oracles.ridge()), cb.policies.auto()


def job(env: Any, policy: Any, horizon: int, n: int, engine: str = "auto") -> Callable[[], Any]:
    options = {"stop": "never", "engine": engine}  # so that every job plays all its rounds
    return lambda: np.asarray(cb.run_trials(env, policy, horizon, [horizon], n, **options).reward)


def main() -> None:
    found = {}
    for name, env in {
        "the reference table": reference_job()[0],
        "`linear`": cb.envs.linear(),
    }.items():
        runs = side_by_side({p: job(env, p, 2000, 256, "kernel") for p in (PACED, AUTO)}, 21)
        share = runs[PACED]["seconds"] / runs[AUTO]["seconds"]
        found[f"`auto` over `paced(ridge())`, on {name}"] = 1 / share

    random = np.random.RandomState(0)
    lines = cb.policies.auto(oracle=cb.oracles.bayes(products=False))
    for d in (7, 8):
        shapes = (500, d), (500, 7), (500, 7, 2)
        env = cb.envs.table(*(random.uniform(size=x) for x in shapes), noise=0.1, null_arm=True)
        runs = side_by_side({p: job(env, p, 1000, 32) for p in (AUTO, lines)}, 9)
        times = runs[AUTO]["seconds"] / runs[lines]["seconds"]
        found[f"`auto` with the products of {d} shared features, over without"] = times

    random = np.random.RandomState(0)
    features, means = random.normal(size=(200, 384)) / 20, random.uniform(size=(200, 12, 2))
    four, twelve = ((means[:, :a, 0], means[:, :a, 1:]) for a in (4, 12))
    tables = {
        "4 arms in blocks": cb.envs.table(block_per_arm(features, 4), *four),
        "4 arms, shared": cb.envs.table(features, *four),
        "12 arms, shared": cb.envs.table(features, *twelve),
    }
    runs = side_by_side({name: job(env, PACED, 1000, 1) for name, env in tables.items()}, 5)
    blocks, shared, more = (run["seconds"] for run in runs.values())
    found["4 arms with 384 features each in blocks, over the same as a shared context"] = (
        blocks / shared
    )
    found["12 arms that share 384 features, over 4"] = more / shared
    record(
        "speed/auto", "Comparison", {k: {"Times as long": x} for k, x in found.items()}, "{:.1f}"
    )


if __name__ == "__main__":
    main()
