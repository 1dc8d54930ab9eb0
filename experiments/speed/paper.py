"""The paper's experiment beside NumPy and LightGBM."""

from __future__ import annotations

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from experiments.speed.common import machine, peak_memory_mb, side_by_side
from experiments.speed.peers import paper_lightgbm


def main() -> None:
    import jax

    import cbwk_jax as cb
    from cbwk_jax import cli
    from cbwk_jax.core.machine import usable_cores

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="an MSLR file; without it, a generated stand-in")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    cores = usable_cores()
    data = cb.data.read_ranking(options.data) if options.data else cb.data.ranking_stand_in()
    paper = cli.parser().parse_args(["paper", "--out", "unused"])
    env, policies = cb.envs.ranking(data, scale=False), cli.paper.paper_policies(paper)

    # The peer meets the same costs and queries, so that its trials last as long as ours.
    draws = jax.vmap(cb.Draws.for_trial, (None, 0))(paper.seed, np.arange(paper.trials))
    costs = np.asarray(jax.vmap(env.instance)(draws))[..., 0]
    rounds = np.arange(paper.horizon)
    queries = np.asarray(
        jax.vmap(lambda d: jax.vmap(lambda t: env.context(None, d.at(t)))(rounds))(draws)
    )
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("spawn"))

    def peer(**settings: Any) -> np.ndarray:
        play = partial(paper_lightgbm.play, data.features, data.labels, paper.budgets, settings)
        shares = np.array_split(np.arange(paper.trials), cores)
        parts = [
            [pool.submit(play, name, queries[s], costs[s]) for s in shares] for name in policies
        ]
        return np.stack([np.hstack([part.result() for part in row]) for row in parts])

    def ours() -> np.ndarray:
        job = (paper.horizon, paper.budgets, paper.trials)
        return cb.sweep(
            env, policies, *job, stop="paper", regret=False, progress=False
        ).reward.values

    jobs = {
        "cbwk-jax": ours,
        "LightGBM, all features": partial(peer, max_bin=paper.bins),
        f"LightGBM, {paper.candidates} features a tree": partial(
            peer, max_bin=paper.bins, feature_fraction=paper.candidates / data.features.shape[2]
        ),
    }
    with pool:
        runs = side_by_side(jobs, options.repeats)
    print(
        f"{machine()}; peak memory {peak_memory_mb():.0f} MB; "
        f"compile {runs['cbwk-jax']['compile']:.1f} s"
    )
    for name, run in runs.items():
        lead, rewards = run["seconds"] / runs["cbwk-jax"]["seconds"], run["result"].mean(axis=2)
        print(f"{name:30}{run['seconds']:6.1f} s {lead:5.2f}x  rewards {rewards.round().tolist()}")


if __name__ == "__main__":
    main()
