"""The time that each feature of a changing world adds to the reference job."""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

import numpy as np

import cbwk_jax as cb
from experiments.recording import (
    record,
)
from experiments.speed.common import LASTING_RATE, NOISE, reference_table, side_by_side


def speed(repeats: int, engine: str) -> None:
    """The reference job, with its rows twice over so that an order lasts the horizon."""
    horizon, random = 2000, np.random.RandomState(0)
    features, means = (np.concatenate([x, x]) for x in reference_table())

    def table(means: np.ndarray = means, **options: Any) -> Any:
        options |= {"noise": NOISE, "reward_range": (0, 1), "cost_range": (0, 1)}
        return cb.envs.table(features, means[..., 0], means[..., 1:], **options)

    def job(env: Any, memory: int | None = None, **rules: Any) -> Any:
        policy = cb.policies.aupd(
            cb.oracles.ridge(memory=memory, units="raw", prior=0), units="raw"
        )
        run = partial(cb.run_trials, env, policy, horizon, [LASTING_RATE * horizon], 1024)
        return lambda: np.asarray(run(engine=engine, **rules).rounds).mean()

    plain, late = table(), partial(cb.envs.delayed, table())
    jobs = {
        "plain": job(plain),
        "given order": job(table(order="given")),
        "shuffled": job(table(order="shuffled")),
        "demand by round": job(table(weights=random.uniform(size=(horizon, len(means))))),
        "phases": job(cb.envs.phases([plain, table(0.9 * means)], [0, horizon // 2])),
        "memory": job(plain, memory=300),
        "available arms": job(table(available=random.uniform(size=means.shape[:2]) < 0.8)),
        "both late": job(late(reward=100, cost=100)),
        "rewards late": job(late(reward=100)),
        "rewards late at random": job(late(reward=range(201))),
        "both late at random": job(late(reward=range(201), cost=range(201))),
        "skip": job(plain, stop="skip"),
        "periods": job(plain, periods=7),
        "carry-over": job(plain, periods=7, carry_over=True),
    }
    seconds = {name: run["seconds"] for name, run in side_by_side(jobs, repeats).items()}
    plain = seconds.pop("plain")
    record(
        "speed/worlds", "With", {name: {"Times as long": x / plain} for name, x in seconds.items()}
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--engine", default="auto")
    speed(**vars(parser.parse_args()))
