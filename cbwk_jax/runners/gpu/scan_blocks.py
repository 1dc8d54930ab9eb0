"""The scan on a GPU. Its loops have fixed lengths, or XLA would wait for the host in each pass."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from cbwk_jax.engine.round import TrialState
from cbwk_jax.engine.segments import with_settled_types
from cbwk_jax.runners.scan.blocks import Block, Carry
from cbwk_jax.runners.scan.refits import Refit, refit_together
from cbwk_jax.types import State

_MOST_LENGTHS, _BASE = 3, 8


def with_few_lengths(ends: np.ndarray, points: np.ndarray) -> np.ndarray:
    """If segments have many lengths, split them into gaps between `points` and powers of 8."""
    lengths = np.diff(ends, prepend=0).tolist()
    if len(set(lengths)) <= _MOST_LENGTHS:
        return ends
    usual, pieces = set(np.diff(points, prepend=0).tolist()), []
    for left in lengths:
        while left:
            power = _BASE ** ((left.bit_length() - 1) // (_BASE.bit_length() - 1))
            pieces.append(left if left in usual else power)
            left -= pieces[-1]
    return np.cumsum(pieces, dtype=np.int32)


class GpuBlock(Block):
    """A block with one loop for each length of segment. The host only picks the next loop."""

    round_axis = 1

    def opening(self, live: Array) -> TrialState:
        trial = super().opening(live)
        return with_settled_types(trial, jax.eval_shape(self.round, trial, np.int32(0))[0])

    def ends(self) -> np.ndarray:
        return with_few_lengths(self.schedule.ends, self.schedule.points)

    def rounds(self, carry: Carry, start: Array, end: Array) -> Carry:
        def play(length: int, carry: Carry) -> Carry:
            rounds = start + lax.iota(start.dtype, length)
            return lax.scan(lambda carry, t: (step(t, carry), None), carry, rounds)[0]

        step, lengths = jax.jit(self.step), np.unique(np.diff(self.ends(), prepend=0))
        loops: list[Any] = [lambda carry: carry, *(partial(play, n) for n in lengths.tolist())]
        return lax.switch((lengths <= end - start).sum(), loops, carry)

    def refit_each(self, refit: Refit, fixed: Any, states: State, waiting: Array) -> State:
        return refit_together(refit, fixed, states, waiting, self.config.refit_room)
