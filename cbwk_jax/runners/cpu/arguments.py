"""The kernel's arguments for a grid of runs. Runs share an array where they can, without copies."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from cbwk_jax.core.arrays import n_bytes
from cbwk_jax.engine.job import Job

_ALIGNMENT = 64  # lets XLA read an array without copying it


def aligned_bytes(size: int) -> np.ndarray:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size]


@dataclass(frozen=True)
class Column:
    """An argument for many runs: run j takes `array[rows[j]]`, or all of it without `rows`."""

    array: np.ndarray
    rows: Any = None

    @staticmethod
    def over(
        grid: tuple[int, ...], array: Any, lacks: tuple[int, ...], varies: bool = False
    ) -> Column:
        """From an array whose leading axes are the grid's, except for those that it `lacks`."""
        array = np.expand_dims(np.require(array, requirements=["C", "A"]), lacks)
        lead, shape = array.shape[: len(grid)], array.shape[len(grid) :]
        n = math.prod(lead)
        if n == 1 and not varies:
            return Column(array.reshape(shape))
        rows = np.broadcast_to(np.arange(n).reshape(lead), grid)
        return Column(array.reshape(n, *shape), rows.ravel())

    @staticmethod
    def empty(n: int, rows: np.ndarray, like: Any) -> Column:
        memory = aligned_bytes(n * n_bytes(like))
        return Column(memory.view(like.dtype).reshape(n, *like.shape), rows)


def job_columns(job: Job, grid: tuple[int, ...], first: int) -> list[Any]:
    """The env, budgets, seed and trial's number, over a grid that ends in (budget, trial).

    The job's leaves start with the axes of a caller's `vmap`, as the grid does. A single budget or
    trial also gets `rows`, so that the same compiled kernel serves any number of them.
    """
    own = tuple(range(job.seed.ndim, len(grid)))
    env, seed = jax.tree.map(lambda x: Column.over(grid, x, own), (job.env, job.seed))
    budgets = Column.over(grid, job.budgets, (*own[:-2], own[-1]), varies=True)
    trials = job.first_trial[..., None] + np.arange(first, first + grid[-1], dtype=np.uint32)
    return [env, budgets, seed, Column.over(grid, trials, own[:-1], varies=True)]
