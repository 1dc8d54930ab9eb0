"""Driving the kernel from the host: blocks of runs on threads, a chunk of rounds at a time.

Each run takes one lane of a vector. Between chunks, stopped runs give up their lanes, refits run,
and Ctrl-C is noticed. The sizes of blocks and chunks change no result.
"""

from __future__ import annotations

import math
import threading
import time
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from cbwk_jax.engine.job import Job
from cbwk_jax.engine.results import Outcome
from cbwk_jax.engine.segments import spending
from cbwk_jax.kernel.cpu import native
from cbwk_jax.runners.cpu.arguments import Column, job_columns
from cbwk_jax.runners.cpu.fused import Run, Stages
from cbwk_jax.runners.cpu.stages import FEW, in_blocks
from cbwk_jax.runners.devices import CORE_CACHE
from cbwk_jax.runners.host import in_threads
from cbwk_jax.types import Policy

_CHUNK_SECONDS = 0.1
_SHORTEST_CHUNK = 32  # rounds; enough to outweigh moving state into and out of the lanes
_BLOCK_BYTES, _BLOCK_RUNS = 2**27, 512  # the most that a thread works on at once
_LARGE_ROUND = 30_000  # multiply-adds, above which idle lanes cost more than a one-lane kernel
_FEWEST_LANES = 4


def lanes_for(stages: Stages, n_runs: int, n_threads: int) -> int:
    """How many runs to play in one vector. The number changes no result.

    Large runs play one at a time if they are few, or if half a vector of them outgrows the cache.
    """
    lanes, program = native.host().vectors.lanes, stages.advance.program
    assert program
    are_few = program.products >= _LARGE_ROUND and 2 * n_runs <= lanes * max(n_threads, 1)
    widths = () if are_few else (lanes, max(lanes // 2, _FEWEST_LANES))
    return next((n for n in widths if n * program.matrix_bytes <= CORE_CACHE), 1)


def run_columns(job: Job, policy: Policy, grid: tuple[int, ...], first: int, stacked: bool) -> Run:
    """The columns for a grid of (variant, budget, trial), after the axes of a caller's `vmap`."""
    env, *numbers = job_columns(job, grid, first)
    own = tuple(range(len(grid) - 3 + stacked, len(grid)))
    return Run(env, jax.tree.map(lambda x: Column.over(grid, x, own), policy), *numbers)


def empty_outcome(stages: Stages, runs: np.ndarray) -> Outcome:
    return jax.tree.map(partial(Column.empty, len(runs), runs), stages.outcome())


def play(stages: Stages, runs: Any, grid: tuple[int, ...], n_bytes: int, n_threads: int) -> Outcome:
    """Play every run of the grid. `runs` is a `Run` of columns, and each run touches `n_bytes`."""
    numbers = np.arange(math.prod(grid))
    outcome = empty_outcome(stages, numbers)
    # Every block gets runs of each budget, so that all blocks take about equally long.
    by_trial = numbers.reshape(-1, grid[-1]).T.ravel()
    lanes = lanes_for(stages, len(numbers), n_threads)
    blocks = in_blocks(by_trial, min(_BLOCK_BYTES // n_bytes, _BLOCK_RUNS), n_threads, lanes)
    slots = np.empty_like(numbers)
    slots[by_trial] = np.concatenate([np.arange(len(block)) for block in blocks])
    in_threads(partial(Worker, stages, runs, outcome, slots, lanes), blocks, n_threads)
    return jax.tree.map(lambda c: c.array.reshape(grid + c.array.shape[1:]), outcome)


class Worker:
    """Plays blocks on one thread. Run j keeps its state in row `slots[j]` of its arrays."""

    def __init__(
        self,
        stages: Stages,
        runs: Any,
        outcome: Any,
        slots: np.ndarray,
        lanes: int,
        cancelled: threading.Event,
    ) -> None:
        room = partial(Column.empty, slots.max() + 1, slots)
        trial, instance = jax.tree.map(room, stages.start.results[:2])
        ledger = replace(trial.ledger, rounds=outcome.rounds, finite=outcome.finite)
        trial = replace(trial, ledger=ledger, pulls=outcome.pulls)
        self.schedule, self.rules, self.cancelled = stages.schedule, stages.rules, cancelled
        self.outlasts_stop = stages.rules.outlasts_stop(runs.env)
        self.live, self.finite = ledger.live, outcome.finite.array
        self.curves = [column.array for column in jax.tree.leaves(outcome.curve)]

        self.chunk, self.rounds = np.zeros(3, np.int32), np.zeros((), np.int32)
        self.start = stages.start.bind(trial, instance, outcome.queue_law, runs)
        carry = trial, outcome.curve, outcome.trace
        self.arguments = carry, runs, instance, Column(self.chunk)
        self.advance = stages.advance.bind(*self.arguments, lanes=lanes)
        self.refit = stages.refit and stages.refit.bind(
            trial.state, runs, spending(trial), Column(self.rounds)
        )
        self.longest_chunk = 1  # the rounds that take `_CHUNK_SECONDS`, as last measured

    def __call__(self, block: np.ndarray) -> None:
        self.start(block)
        t, runs, self.longest_chunk = 0, block, 1
        for pause in (*self.schedule.pauses, self.rules.horizon):
            while t < pause and len(runs) and not self.cancelled.is_set():
                t = self._play_chunk(runs, t, pause)
                if not self.outlasts_stop:
                    runs = self._drop_stopped(runs, t)
            if self.refit and pause < self.rules.horizon:
                waiting, self.rounds[...] = runs[self._are_live(runs)], pause
                for i in range(0, len(waiting), FEW):
                    if not self.cancelled.is_set():
                        self.refit(waiting[i : i + FEW])
        for curve in self.curves:
            curve[block[~self.finite[block]]] = np.nan

    def set_chunk(self, t: int, end: int) -> None:
        self.chunk[:] = t, end, self.schedule.ends.searchsorted(t, "right")

    def _play_chunk(self, runs: np.ndarray, t: int, pause: int) -> int:
        """A stopped run keeps its lane until the chunk ends, so chunks are limited to t/4."""
        end = min(pause, t + min(max(t // 4, _SHORTEST_CHUNK), self.longest_chunk))
        began = time.perf_counter()
        self.set_chunk(t, end)
        self.advance(runs)
        self.longest_chunk = 1 + int((end - t) * _CHUNK_SECONDS / (time.perf_counter() - began))
        return end

    def _are_live(self, runs: np.ndarray) -> np.ndarray:
        return self.live.array[self.live.rows[runs]]

    def _drop_stopped(self, runs: np.ndarray, t: int) -> np.ndarray:
        """Return the live runs, and extend the others' curves with their last values."""
        live = self._are_live(runs)
        if not live.all():
            last = self.schedule.points.searchsorted(t)
            for curve in self.curves:
                curve[runs[~live], last:] = curve[runs[~live], last, None]
        return runs[live]
