"""The paper's experiment beside NumPy and LightGBM."""

from __future__ import annotations

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from experiments.recording import (
    MSLR,
    listed,
    parser_with_data,
    record,
)
from experiments.speed.common import side_by_side
from experiments.speed.peers import paper_lightgbm


def main() -> None:
    import jax

    import cbwk_jax as cb
    from cbwk_jax import cli
    from cbwk_jax.core.machine import usable_cores

    parser = parser_with_data(__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    cores = usable_cores()
    data = cb.data.read_ranking(options.data / MSLR)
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
        "**`sweep`**": ours,
        "LightGBM, searching all 136 features": partial(peer, max_bin=paper.bins),
        f"LightGBM, searching {paper.candidates} features a tree, as ours does": partial(
            peer, max_bin=paper.bins, feature_fraction=paper.candidates / data.features.shape[2]
        ),
    }
    with pool:
        runs = side_by_side(jobs, options.repeats)
    table = {
        name: {
            "Seconds": run["seconds"],
            "Its time over ours": run["seconds"] / runs["**`sweep`**"]["seconds"],
            "AUPD's mean rewards": listed(run["result"][0].mean(axis=1), "{:.0f}"),
        }
        for name, run in runs.items()
    }
    record("speed/paper", "Program", table, "{:.1f}")


if __name__ == "__main__":
    main()
