"""AUPD with ridge and the strict stopping rule in NumPy. Each function returns total rewards."""

from __future__ import annotations

import numpy as np

from experiments.speed.common import BETA, NOISE, REG


def loop(
    features: np.ndarray, means: np.ndarray, horizon: int, budget: float, n: int
) -> np.ndarray:
    """One trial at a time, as research code usually is."""
    random, (n_contexts, _, d), m = np.random.default_rng(0), features.shape, means.shape[2]
    rate, totals = budget / horizon, np.zeros(n)
    for trial in range(n):
        inverse, theta = np.eye(d) / REG, np.zeros((d, m))
        queue, spent = np.zeros(m - 1), np.zeros(m - 1)
        contexts = random.integers(n_contexts, size=horizon)
        for context, noise in zip(contexts, random.normal(0, NOISE, (horizon, m)), strict=True):
            x = features[context]
            directions, predicted = x @ inverse, x @ theta
            variance = (directions * x).sum(axis=1)
            width = BETA * np.sqrt(variance)
            lower = (predicted[:, 1:] - width[:, None]).clip(0, 1)
            arm = (
                rate * horizon**0.5 * (predicted[:, 0] + width).clip(0, 1) - lower @ queue
            ).argmax()
            seen = means[context, arm] + noise
            spent += seen[1:]
            if spent.max() > budget:
                break
            totals[trial] += means[context, arm, 0]
            gain = directions[arm, :, None] / (1 + variance[arm])
            inverse -= gain * directions[arm]
            theta += gain * (seen - predicted[arm])
            queue = np.maximum(queue + lower[arm] - rate, 0)
    return totals


def batched(
    features: np.ndarray, means: np.ndarray, horizon: int, budget: float, n: int, seed: int = 0
) -> np.ndarray:
    """All trials at once, in float32, with one Gram matrix and one product for all arms."""
    random, (n_contexts, _, d), m = np.random.default_rng(seed), features.shape, means.shape[2]
    rate, each = budget / horizon, np.arange(n)
    fit = np.tile(np.eye(d, d + m, dtype=np.float32) / REG, (n, 1, 1))  # [V⁻¹ | θ]
    queue, spent = np.zeros((n, m - 1), np.float32), np.zeros((n, m - 1))
    totals, live = np.zeros(n), np.ones(n, bool)
    for _ in range(horizon):
        contexts = random.integers(n_contexts, size=n)
        x = features[contexts]
        product = x @ fit
        variance = np.einsum("nad,nad->na", product[..., :d], x)
        width = BETA * np.sqrt(variance)
        score = rate * horizon**0.5 * (product[..., d] + width).clip(0, 1)
        for k in range(m - 1):
            score -= queue[:, k, None] * (product[..., d + 1 + k] - width).clip(0, 1)
        arms = score.argmax(axis=1)
        mean, row = means[contexts, arms], product[each, arms]
        seen = mean + NOISE * random.standard_normal((n, m), np.float32)
        spent += seen[:, 1:]
        live &= (spent <= budget).all(axis=1)
        totals += live * mean[:, 0]
        lower = (row[:, d + 1 :] - width[each, arms, None]).clip(0, 1)
        queue = np.maximum(queue + lower - rate, 0)
        row[:, d:] -= seen
        fit -= np.einsum("ni,nj->nij", row[:, :d] / (1 + variance[each, arms, None]), row)
    return totals
