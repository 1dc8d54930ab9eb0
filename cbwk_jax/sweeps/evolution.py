"""Antithetic evolution strategies (Salimans et al. 2017), on ranks and with common draws.

Each generation tries pairs of opposite moves from a centre, all on the same fresh trials. Adam then
moves the centre towards the members that ranked higher.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.sweeps.spaces import Space

FEWEST_RUNS = 256
_SPREADS = 0.1, 0.2  # of the moves in a weight, and in a range


class Population(NamedTuple):
    """There are 2 × `pairs` members, which play `trials` each in each of the `generations`.

    The last moves are `narrowing` times as long as the first.
    """

    pairs: int
    trials: int
    generations: int
    narrowing: float

    @staticmethod
    def of(n_parameters: int, n_runs: int, is_constrained: bool) -> Population:
        """Under constraints it takes more trials to judge a member, and finer moves at the end."""
        pairs = int(np.clip(n_parameters, 4, 32))
        trials = 32 if is_constrained else 16 if n_runs >= 2**15 else 8
        trials = int(np.clip(n_runs // (16 * pairs), 1, trials))  # so that there are 8 generations
        generations = max(n_runs // (2 * pairs * trials), 1)
        return Population(pairs, trials, generations, 0.25 if is_constrained else 1.0)


def usual_runs(n_parameters: int, is_constrained: bool) -> int:
    """256 n² runs, from 2¹¹ to 2¹⁸, and at least 2¹³ with constraints."""
    return int(np.clip(256 * n_parameters**2, 2**13 if is_constrained else 2**11, 2**18))


def orthogonal_moves(random: np.random.Generator, n: int, size: int) -> np.ndarray:
    """`[n, size]`, with entries of about 1. Up to `size` of them are at right angles."""
    shape = -(-n // size), size, min(n, size)
    frames = np.linalg.qr(random.standard_normal(shape))[0]
    return frames.swapaxes(1, 2).reshape(-1, size)[:n] * size**0.5


def direction(moves: Array, ranks: Array) -> Array:
    """Σ (f₊ − f₋) ε over the pairs, with the differences divided by their root mean square."""
    differences = ranks[len(moves) :] - ranks[: len(moves)]  # a low rank is good
    size = jnp.sqrt((differences**2).mean()) + 1e-9
    return (differences[:, None] * moves).mean(axis=0) / size


def step_size(generation: int, n_generations: int) -> float:
    """0.8/√G at first, which falls along a cosine to 5% of that."""
    left = (1 + np.cos(np.pi * generation / n_generations)) / 2
    return 0.8 / n_generations**0.5 * (0.05 + 0.95 * left)


def _adam(step: Any) -> Any:
    import optax

    return optax.adam(step, b1=0.9)


@jax.jit
def _moved(centre: Array, state: Any, moves: Array, ranks: Array, step: Array) -> tuple[Array, Any]:
    change, state = _adam(step).update(-direction(moves, ranks), state)
    return centre + change, state


def evolve(
    ranked: Callable[[np.ndarray, int], np.ndarray], space: Space, population: Population, seed: int
) -> np.ndarray:
    """The last centre, followed by the last generation's members from the best.

    `ranked(positions, generation)` plays the members, and gives their ranks from 0 for the best.
    """
    random, centre, n = np.random.default_rng(seed), space.start, population.generations
    limits, spreads = np.where(space.is_bounded, 1, np.inf), np.take(_SPREADS, 1 * space.is_bounded)
    state = _adam(0.0).init(centre)
    for generation in range(n):
        moves = orthogonal_moves(random, population.pairs, len(centre)).astype(centre.dtype)
        spread = spreads * population.narrowing ** (generation / n)
        members = np.clip(centre + spread * np.vstack([moves, -moves]), -limits, limits)
        ranks = ranked(members.astype(centre.dtype), generation).astype(centre.dtype)
        moved, state = _moved(
            centre, state, moves, ranks, centre.dtype.type(step_size(generation, n))
        )
        centre = np.clip(np.asarray(moved), -limits, limits).astype(centre.dtype)
    return np.vstack([centre, members[ranks.argsort()].astype(centre.dtype)])
