"""The trees' squared error on held-out queries, over LightGBM's with as many trees as deep."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np

import cbwk_jax as cb
from cbwk_jax.types import Observation, Oracle, Sample, Task
from experiments.recording import (
    MSLR,
    parser_with_data,
    record,
)

SETTINGS = {"its defaults": {}, "the settings of `cbwk paper`": {"n_bins": 16, "n_candidates": 16}}


@jax.jit
def fit_and_predict(oracle: Oracle, x: jax.Array, y: jax.Array, held_out: jax.Array) -> jax.Array:
    """Through the oracle's own interface. Its first refit must be at `len(y)` rounds."""
    task = Task(jnp.array([[0.0, 4.0]]), len(held_out), x.shape[1], len(y) + 1)

    def update(t: jax.Array, state: object) -> object:
        return oracle.update(task, state, Sample(x[t], jnp.int32(0), y[t, None], jnp.ones(()), t))

    state = jax.lax.fori_loop(0, len(y), update, oracle.init(task, cb.Draws.for_trial(0, 0)))
    state = oracle.refit(task, state, jnp.int32(len(y)))
    return oracle.predict(task, state, Observation(held_out, jnp.int32(0), jnp.zeros(1))).mean[0]


def error_ratios(data: cb.data.RankingData, folds: int = 4) -> dict[str, float]:
    """Cross-validated over queries, against LightGBM's defaults at 30 trees of depth 4."""
    d, errors = data.features.shape[2], dict.fromkeys([*SETTINGS, "LightGBM"], 0.0)
    n = len(data.labels) // folds * folds
    for fold in range(folds):
        held = np.arange(n) % folds == fold
        x, x_held = (data.features[:n][part].reshape(-1, d) for part in (~held, held))
        y, y_held = (data.labels[:n][part].ravel() for part in (~held, held))
        options = {"max_depth": 4, "num_leaves": 16, "num_threads": 1, "verbose": -1}
        predictions = {
            "LightGBM": lightgbm.train(options, lightgbm.Dataset(x, y), 30).predict(x_held)
        }
        for name, settings in SETTINGS.items():
            trees = cb.oracles.boosted_trees(first_refit=len(y), prior=0, **settings)
            predictions[name] = fit_and_predict(trees, x, y, x_held)
        for name, predicted in predictions.items():
            errors[name] += float(np.mean((predicted - y_held) ** 2))
    return {name: errors[name] / errors["LightGBM"] for name in SETTINGS}


def main() -> None:
    data = cb.data.read_ranking(parser_with_data(__doc__).parse_args().data / MSLR)
    table = {name: {"Squared error, over LightGBM's": x} for name, x in error_ratios(data).items()}
    record("paper/trees", "`boosted_trees` with", table, "{:.3f}")


if __name__ == "__main__":
    main()
