"""A first-price market of `paced_bid`s in Numba, a thread per core.

Each function returns every bidder's reward and spending in every trial. Ties are broken by adding a
random fraction to each bid, from a 32-bit congruential generator. They keep no curves.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

TOP, LANES, CHUNK = 100, 64, 256
f32, u32 = np.float32, np.uint32
_FAST: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "nnan", "nsz", "arcp"}}


@numba.njit(inline="always")
def _next(state: Any) -> Any:
    return u32(u32(state * u32(1664525)) + u32(1013904223))


@numba.njit(inline="always")
def _row(state: Any, n: Any) -> Any:
    return (np.uint64(state) * np.uint64(n)) >> np.uint64(32)


@numba.njit(inline="always", **_FAST)
def _key(value: Any, dual: Any, left: Any, state: Any) -> Any:
    bid = np.floor(min(min(value / dual, left), f32(TOP)))
    return bid + f32(np.int32(state >> u32(16))) * f32(2.0**-16)


@numba.njit(inline="always", **_FAST)
def _moved(dual: Any, paid: Any, target: Any, step: Any) -> Any:
    factor = max(f32(1) + step * (paid - target), f32(0.5))
    return min(max(dual * factor, f32(1e-6)), f32(1e12))


@numba.njit(parallel=True, **_FAST)
def plain(
    values: np.ndarray, horizon: int, budget: float, start: float, step: float, n: int
) -> Any:
    """One trial at a time."""
    n_rows, n_bidders = values.shape
    totals = np.zeros((n, 2, n_bidders))
    for trial in numba.prange(n):
        dual, left = np.full(n_bidders, f32(start)), np.full(n_bidders, f32(budget))
        state, reward = u32((trial + 1) * 0x9E3779B9), np.zeros(n_bidders)
        for t in range(horizon):
            state = _next(state)
            row, top, winner = values[_row(state, n_rows)], f32(-1), 0
            for i in range(n_bidders):
                state = _next(state)
                key = _key(row[i], dual[i], left[i], state)
                winner, top = (i if key > top else winner), max(key, top)
            share, bid = f32(1) / f32(horizon - t), np.floor(top)
            for i in range(n_bidders):
                dual[i] = _moved(dual[i], bid * f32(i == winner), left[i] * share, f32(step))
            left[winner] -= bid
            reward[winner] += row[winner]
        totals[trial, 0], totals[trial, 1] = reward, budget - left
    return totals


@numba.njit(parallel=True, **_FAST)
def side_by_side(
    values: np.ndarray, horizon: int, budget: float, start: float, step: float, n: int
) -> Any:
    """Trials in the lanes of vectors. Rewards are summed in float32 for a chunk of rounds."""
    n_rows, n_bidders = values.shape
    totals, shape = np.zeros((n, 2, n_bidders)), (n_bidders, LANES)
    for block in numba.prange(n // LANES):
        dual, left = np.full(shape, f32(start)), np.full(shape, f32(budget))
        drawn, keys, top = np.empty(shape, f32), np.empty(shape, f32), np.empty(LANES, f32)
        recent, reward = np.zeros(shape, f32), np.zeros(shape)
        states = ((block * LANES + np.arange(LANES) + 1) * 0x9E3779B9).astype(u32)
        for t in range(horizon):
            for lane in range(LANES):
                states[lane], top[lane] = _next(states[lane]), f32(-1)
                row = _row(states[lane], n_rows)
                for i in range(n_bidders):
                    drawn[i, lane] = values[row, i]
            for i in range(n_bidders):
                v, d, r, k = drawn[i], dual[i], left[i], keys[i]
                for lane in range(len(top)):
                    states[lane] = _next(states[lane])
                    k[lane] = _key(v[lane], d[lane], r[lane], states[lane])
                    top[lane] = max(top[lane], k[lane])
            share = f32(1) / f32(horizon - t)
            for i in range(n_bidders):
                v, d, r, k, w = drawn[i], dual[i], left[i], keys[i], recent[i]
                for lane in range(len(top)):
                    won = f32(k[lane] == top[lane])
                    paid = won * np.floor(k[lane])
                    d[lane] = _moved(d[lane], paid, r[lane] * share, f32(step))
                    r[lane] -= paid
                    w[lane] += won * v[lane]
            if (horizon - 1 - t) % CHUNK == 0:
                for i in range(n_bidders):
                    for lane in range(LANES):
                        reward[i, lane], recent[i, lane] = reward[i, lane] + recent[i, lane], 0
        own = totals[block * LANES : (block + 1) * LANES]
        own[:, 0], own[:, 1] = reward.T, budget - left.T
    return totals
