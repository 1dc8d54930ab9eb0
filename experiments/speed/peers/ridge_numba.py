"""AUPD with ridge and the strict stopping rule in Numba, a thread per core."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from experiments.speed.common import BETA, NOISE, REG

BLOCK = 8  # columns; 4 was slower, and 16 no faster


@numba.njit(parallel=True)
def plain(
    features: np.ndarray, means: np.ndarray, horizon: int, budget: float, n: int
) -> np.ndarray:
    """The formulas as loops, with no allocation inside a round."""
    (n_contexts, n_arms, d), m = features.shape, means.shape[2]
    rate, totals = budget / horizon, np.zeros(n)
    for trial in numba.prange(n):
        np.random.seed(trial)
        inverse, theta = np.eye(d) / REG, np.zeros((m, d))
        queue, spent, direction = np.zeros(m), np.zeros(m), np.zeros(d)
        predicted, variance = np.zeros((n_arms, m)), np.zeros(n_arms)
        for _ in range(horizon):
            context = np.random.randint(n_contexts)
            x, best, arm = features[context], -np.inf, 0
            for a in range(n_arms):
                total = 0.0
                for i in range(d):
                    inner = 0.0
                    for j in range(d):
                        inner += inverse[i, j] * x[a, j]
                    total += inner * x[a, i]
                variance[a], width, score = total, BETA * np.sqrt(total), 0.0
                for k in range(m):
                    mean = 0.0
                    for j in range(d):
                        mean += theta[k, j] * x[a, j]
                    predicted[a, k] = mean
                    if k == 0:
                        score = rate * np.sqrt(horizon) * min(max(mean + width, 0.0), 1.0)
                    else:
                        score -= queue[k] * min(max(mean - width, 0.0), 1.0)
                if score > best:
                    best, arm = score, a
            for i in range(d):
                inner = 0.0
                for j in range(d):
                    inner += inverse[i, j] * x[arm, j]
                direction[i] = inner
            shrink, width = 1 / (1 + variance[arm]), BETA * np.sqrt(variance[arm])
            for k in range(m):
                seen = means[context, arm, k] + NOISE * np.random.standard_normal()
                if k > 0:
                    spent[k] += seen
                    lower = min(max(predicted[arm, k] - width, 0.0), 1.0)
                    queue[k] = max(queue[k] + lower - rate, 0.0)
                for j in range(d):
                    theta[k, j] += (seen - predicted[arm, k]) * shrink * direction[j]
            if spent.max() > budget:
                break
            totals[trial] += means[context, arm, 0]
            for i in range(d):
                for j in range(d):
                    inverse[i, j] -= shrink * direction[i] * direction[j]
    return totals


def tuned(features: np.ndarray, means: np.ndarray) -> Callable[[int, float, int], np.ndarray]:
    """Float32, fast math, shapes fixed at compile time, and arms along the vector.

    It keeps a block-triangular root, with a row of `root` for each of its columns.
    """
    (n_contexts, n_arms, d), m = features.shape, means.shape[2]
    lanes, f32 = -(-n_arms // 8) * 8, np.float32
    by_feature = np.zeros((n_contexts, d, lanes), f32)
    by_feature[..., :n_arms] = features.transpose(0, 2, 1)
    zero, one, beta = f32(0), f32(1), f32(BETA)

    fast = numba.njit(fastmath=True, error_model="numpy", inline="always")

    def up_to(end: int) -> tuple[Any, Any]:
        """The two steps for the first `end` columns. Loops of a fixed length are unrolled."""
        start = max(end - BLOCK, 0)
        earlier_squares, earlier_update = (
            up_to(start) if start else (fast(lambda r, x, v: None), fast(lambda r, x, w, g: one))
        )

        @fast
        def add_squares(root: np.ndarray, x: np.ndarray, variance: np.ndarray) -> None:
            earlier_squares(root, x, variance)
            for j in range(start, end):
                for a in range(lanes):
                    inner = zero
                    for i in range(end):
                        inner += root[j, i] * x[i, a]
                    variance[a] += inner * inner

        @fast
        def update(root: np.ndarray, x: np.ndarray, w: np.ndarray, gain: np.ndarray) -> Any:
            before = earlier_update(root, x, w, gain)
            after = before
            for j in range(start, end):
                inner = zero
                for i in range(end):
                    inner += root[j, i] * x[i]
                w[j] = inner
                after += inner * inner
            between = np.sqrt(before * after)
            first, second = one / (after + between), one / between
            for i in range(end):
                own = zero
                for j in range(start, end):
                    own += root[j, i] * w[j]
                shrink = own * first + gain[i] * second
                gain[i] += own
                for j in range(start, end):
                    root[j, i] -= shrink * w[j]
            return after

        return add_squares, update

    add_squares, update = up_to(d)

    @numba.njit(fastmath=True, error_model="numpy")
    def play(by_feature: np.ndarray, means: np.ndarray, horizon: int, budget: float) -> float:
        rate, v = f32(budget / horizon), f32(budget / np.sqrt(horizon))
        root, theta = np.eye(d, dtype=f32) / f32(np.sqrt(REG)), np.zeros((m, d), f32)
        queue, spent, reward = np.zeros(m, f32), np.zeros(m), 0.0
        direction, chosen, whitened = np.zeros(d, f32), np.zeros(d, f32), np.zeros(d, f32)
        predicted, variance = np.zeros((m, lanes), f32), np.zeros(lanes, f32)
        score = np.zeros(lanes, f32)
        for _ in range(horizon):
            context = np.random.randint(n_contexts)
            x = by_feature[context]
            variance[:] = zero
            add_squares(root, x, variance)
            for k in range(m):
                for a in range(lanes):
                    mean = zero
                    for j in range(d):
                        mean += theta[k, j] * x[j, a]
                    predicted[k, a] = mean
            for a in range(lanes):
                width = beta * np.sqrt(variance[a])
                total = v * min(max(predicted[0, a] + width, zero), one)
                for k in range(1, m):
                    total -= queue[k] * min(max(predicted[k, a] - width, zero), one)
                score[a] = total
            arm = score[:n_arms].argmax()
            for j in range(d):
                chosen[j], direction[j] = x[j, arm], zero
            shrink = one / update(root, chosen, whitened, direction)
            width = beta * np.sqrt(variance[arm])
            for k in range(m):
                seen = means[context, arm, k] + f32(NOISE * np.random.standard_normal())
                if k > 0:
                    spent[k] += seen
                    if spent[k] > budget:
                        return reward
                    queue[k] = max(
                        queue[k] + min(max(predicted[k, arm] - width, zero), one) - rate, zero
                    )
                step = (seen - predicted[k, arm]) * shrink
                for j in range(d):
                    theta[k, j] += step * direction[j]
            reward += means[context, arm, 0]
        return reward

    @numba.njit(parallel=True)
    def run(
        by_feature: np.ndarray, means: np.ndarray, horizon: int, budget: float, n: int
    ) -> np.ndarray:
        totals = np.zeros(n)
        for trial in numba.prange(n):
            np.random.seed(trial)
            totals[trial] = play(by_feature, means, horizon, budget)
        return totals

    return lambda horizon, budget, n: run(by_feature, means, horizon, budget, n)
