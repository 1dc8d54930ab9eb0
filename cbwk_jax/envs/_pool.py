"""Environments with a finite pool of contexts, and the helpers that build them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import take
from cbwk_jax.core.draws import Draws
from cbwk_jax.data.tables.encoder import block_scaling, into_blocks
from cbwk_jax.data.tables.ranges import read_noise
from cbwk_jax.types import Environment, Scaling, Spec, State, component, static


@component
class Pool(Environment):
    """Contexts are rows of `pool`, which is `[X, A·d]`, or `[X, d]` if the arms share them.

    Rows are kept flat because a flat row is gathered with one copy. Outcomes are means plus
    Gaussian noise, or 0 and 1 for the targets that `bernoulli` marks.
    """

    spec: Spec
    pool: Array
    noise_scale: Array
    weights: Array | None
    cutoffs: Array | None
    bernoulli: tuple[bool, ...] | None = static(default=None, kw_only=True)

    def context(self, instance: State, draws: Draws) -> Array:
        if self.cutoffs is None:
            return draws.integers("context", len(self.pool))
        return jnp.searchsorted(self.cutoffs, draws.bits("context") >> 1, side="right")

    def features(self, instance: State, context: Array) -> Array:
        row, shape = take(self.pool, context), (self.spec.n_arms, self.spec.n_features)
        return jnp.broadcast_to(row, shape) if self.spec.shared_context else row.reshape(shape)

    def noise(self, draws: Draws) -> State:
        # A stream per target, since XLA vectorises single draws across trials.
        return [
            (draws.uniform if is_coin else draws.normal)(f"noise {target}")
            for target, is_coin in enumerate(self.bernoulli or [False] * len(self.noise_scale))
        ]

    def observe(self, mean: Array, arm: Array, noise: State) -> Array:
        drawn = jnp.stack(noise)
        seen = mean + self.noise_scale * drawn
        return jnp.where(jnp.array(self.bernoulli), drawn < mean, seen) if self.bernoulli else seen

    def row(self, context: Array) -> Array:
        return context

    def support(self, instance: State) -> tuple[Array, Array]:
        n = len(self.pool)
        weights = jnp.full(n, 1 / n) if self.weights is None else self.weights
        return jnp.arange(n, dtype=jnp.int32), weights


@component
class Table(Pool):
    """`outcomes` `[X·A, 1 + K]` holds the means."""

    outcomes: Array

    def mean(self, instance: State, context: Array, arm: Array) -> Array:
        return take(self.outcomes, context * self.spec.n_arms + arm)


def _context_law(weights: Any, n_contexts: int) -> tuple[Array, Array]:
    """Probabilities, and their running sum in 31 bits, which float32 would hold too coarsely."""
    weights = checks.array("weights", weights, at_least=0)
    if weights.ndim not in (1, 2) or weights.shape[-1] != n_contexts or not weights.size:
        raise ValueError(
            f"weights must have shape [{n_contexts}], or [rounds, {n_contexts}], "
            f"got {list(weights.shape)}"
        )
    if not checks.traced(weights):
        weights = weights.astype(np.float64)
        for t in np.flatnonzero(~weights.any(axis=-1)):
            raise ValueError(f"weights{f'[{t}]' * (weights.ndim - 1)} must not all be 0")
    running = weights.cumsum(axis=-1)
    cutoffs = (running / running[..., -1:] * 2.0**31).round().astype(np.uint32)
    return jnp.asarray(weights / running[..., -1:], float), jnp.asarray(cutoffs)


def pool_fields(
    features: Any, ranges: Any, noise: Any, null_arm: bool, weights: Any = None, **spec: Any
) -> dict[str, Any]:
    """The fields of a `Pool`, from checked features `[X, A, d]` and ranges `[1 + K, 2]`.

    Where the arms share a context, A is 1 and `spec` gives their number.
    """
    n_contexts, n_rows, n_features = features.shape
    scale, bernoulli = read_noise(noise, len(ranges))
    law = (None, None) if weights is None else _context_law(weights, n_contexts)
    spec = {"n_arms": n_rows, "n_features": n_features, "null_arm": bool(null_arm)} | spec
    return {
        "spec": Spec(checks.array("ranges", ranges), scaling=Scaling.of(features), **spec),
        "pool": jnp.array(features.reshape(n_contexts, n_rows * n_features)),
        "noise_scale": scale,
        "weights": law[0],
        "cutoffs": law[1],
        "bernoulli": bernoulli,
    }


def pool_generator(n_contexts: int, numbers_per_context: int, seed: int) -> Any:
    """A generator for a pool of this size. NumPy promises to keep `RandomState`'s stream."""
    n_contexts = checks.count("n_contexts", n_contexts)
    checks.fits_in_memory(
        f"n_contexts={n_contexts}",
        "use a smaller pool",
        on_host=24 * n_contexts * numbers_per_context,
    )
    return np.random.RandomState(checks.word("seed", seed))


def block_per_arm(features: np.ndarray, n_arms: int) -> np.ndarray:
    """`[X, A, A(1 + d)]`: 1 and the features `[X, d]`, in each arm's own block.

    One linear model over these is a separate model for each arm. Norms are at most 1.
    """
    rows = np.pad(features[:, None], ((0, 0), (0, 0), (1, 0)), constant_values=1)
    return into_blocks(rows / np.linalg.norm(rows, axis=2).max(), n_arms)


def in_blocks(env: Any) -> Any:
    """Mark a table's features as those of `block_per_arm`, so that oracles can fit arms apart."""
    return replace(env, spec=replace(env.spec, scaling=block_scaling(env.pool, env.spec.n_arms)))
