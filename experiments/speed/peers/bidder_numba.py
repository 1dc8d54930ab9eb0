"""`paced_bid` on shuffled second-price auctions in Numba, a thread per core.

Each function returns every trial's reward and spending, and how often it made each bid.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

TOP, LANES, CHUNK = 300, 16, 256
f32, u32, u64 = np.float32, np.uint32, np.uint64
_FAST: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "nnan", "nsz", "arcp"}}


@numba.njit(inline="always", **_FAST)
def _round(value: Any, price: Any, dual: Any, left: Any, per_round: Any, step: Any) -> Any:
    bid = np.floor(min(min(value / dual, left), f32(TOP)))
    won = f32(bid >= price)
    factor = max(f32(1) + step * (won * price - left * per_round), f32(0.5))
    return bid, won, min(max(dual * factor, f32(1e-12)), f32(1e8))


@numba.njit(inline="always")
def _draw(state: Any, n: Any) -> Any:
    """The next state of a 64-bit congruential generator, and a number below n."""
    state = state * u64(6364136223846793005) + u64(1442695040888963407)
    return state, ((state >> u64(32)) * u64(n)) >> u64(32)


@numba.njit(parallel=True, **_FAST)
def plain(rows: np.ndarray, budget: float, start: float, step: float, n: int) -> Any:
    """One trial at a time, shuffling by Fisher and Yates as it plays."""
    totals, counts, horizon = np.zeros((n, 2)), np.zeros((n, TOP + 1), np.int32), len(rows)
    for trial in numba.prange(n):
        order, state = np.arange(horizon).astype(u32), u64(trial + 1) * u64(0x9E3779B97F4A7C15)
        dual, left, reward = f32(start), f32(budget), 0.0
        for t in range(horizon):
            state, place = _draw(state, horizon - t)
            row, order[place] = order[place], order[u64(horizon - t - 1)]
            value, price = rows[row, 0], rows[row, 1]
            bid, won, dual = _round(value, price, dual, left, f32(1) / f32(horizon - t), f32(step))
            left, reward = left - won * price, reward + won * value
            counts[trial, u32(bid)] += 1
        totals[trial] = reward, budget - left
    return totals, counts


@numba.njit(parallel=True, **_FAST)
def side_by_side(rows: np.ndarray, budget: float, start: float, step: float, n: int) -> Any:
    """Sixteen trials in a vector, with their rows drawn a chunk ahead, a trial at a time."""
    totals, counts, horizon = np.zeros((n, 2)), np.zeros((n, TOP + 1), np.int32), len(rows)
    for block in numba.prange(n // LANES):
        first, shuffled = block * LANES, np.empty((LANES, horizon), u32)
        for lane in range(LANES):
            order, state = shuffled[lane], u64(first + lane + 1) * u64(0x9E3779B97F4A7C15)
            for t in range(horizon):
                state, place = _draw(state, t + 1)
                order[t] = order[place]
                order[place] = t
        dual, left = np.full(LANES, f32(start)), np.full(LANES, f32(budget))
        values, prices = np.empty((CHUNK, LANES), f32), np.empty((CHUNK, LANES), f32)
        bids, reward = np.empty((CHUNK, LANES), np.int32), np.zeros(LANES)
        for begin in range(0, horizon, CHUNK):
            length = min(CHUNK, horizon - begin)
            for lane in range(LANES):
                for i in range(length):
                    row = shuffled[lane, u64(begin + i)]
                    values[i, lane], prices[i, lane] = rows[row, 0], rows[row, 1]
            for i in range(length):
                share, v, p, b = f32(1) / f32(horizon - begin - i), values[i], prices[i], bids[i]
                for lane in range(len(dual)):
                    bid, won, dual[lane] = _round(
                        v[lane], p[lane], dual[lane], left[lane], share, f32(step)
                    )
                    left[lane] -= won * p[lane]
                    reward[lane] += won * v[lane]
                    b[lane] = np.int32(bid)
            for i in range(length):
                for lane in range(LANES):
                    counts[first + lane, u32(bids[i, lane])] += 1
        totals[first : first + LANES, 0] = reward
        totals[first : first + LANES, 1] = budget - left
    return totals, counts
