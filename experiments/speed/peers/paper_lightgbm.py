"""The paper's experiment in NumPy and LightGBM.

Rounds are batched over budgets and trials, stopped runs are dropped, and each fit predicts
only the distinct queries that come before the next one.
"""

from __future__ import annotations

from typing import Any

import lightgbm
import numpy as np

POLICIES = ("aupd", "pgd_adaptive", "square_cbwk")
NOISE, COST_WIDTH = 0.05, 0.1


def fit(rows: np.ndarray, values: np.ndarray, **settings: Any) -> lightgbm.Booster:
    options = {
        "max_depth": 4,
        "num_leaves": 16,
        "num_threads": 1,
        "force_col_wise": True,
        "verbose": -1,
    }
    return lightgbm.train(
        options | settings, lightgbm.Dataset(rows, values), 30, keep_training_booster=True
    )


def play(
    features: np.ndarray,
    labels: np.ndarray,
    budgets: list[float],
    settings: dict[str, Any],
    policy: str,
    queries: np.ndarray,
    arm_costs: np.ndarray,
) -> np.ndarray:
    """Rewards `[budget, trial]`, for `queries` `[trial, round]` and `arm_costs` `[trial, arm]`."""
    random, (n_trials, horizon), n_arms = np.random.default_rng(0), queries.shape, labels.shape[1]
    queries, arm_costs = (np.tile(x, (len(budgets), 1)) for x in (queries, arm_costs))
    budget, n = np.repeat(budgets, n_trials), len(queries)
    root, log = np.sqrt(horizon), np.log(horizon)
    pulls, sums = np.zeros((n, n_arms)), np.zeros((n, n_arms))
    bound = np.zeros((n, n_arms))  # the cost estimate that this policy uses
    dual, overspend, spent, total = np.zeros((4, n))
    step = np.full(n, 1 / root)
    arms, seen = np.zeros((n, horizon), int), np.zeros((n, horizon))
    live, start, predicted = np.arange(n), 0, np.zeros((n, 32, n_arms), np.float32)

    for t in range(horizon):
        if t == max(32, 2 * start):
            start, predicted = t, np.empty((n, min(t, horizon - t), n_arms), np.float32)
            for run in live:
                model = fit(features[queries[run, :t], arms[run, :t]], seen[run, :t], **settings)
                distinct, places = np.unique(queries[run, t : 2 * t], return_inverse=True)
                values = model.predict(
                    features[distinct].reshape(-1, features.shape[2]), num_threads=1
                )
                predicted[run] = values.reshape(-1, n_arms).clip(0, labels.max())[places]

        rate, state = budget[live] / horizon, dual[live]
        if policy == "square_cbwk":
            score = (
                predicted[live, t - start]
                - (1 / rate / (1 + np.exp(-state)))[:, None] * bound[live]
            )
            gamma = 0.1 * np.sqrt(horizon / np.sqrt(horizon * log))
            chances = 1 / (n_arms + gamma * (score.max(axis=1, keepdims=True) - score))
            chances[np.arange(len(live)), score.argmax(axis=1)] += 1 - chances.sum(axis=1)
            arm = (chances.cumsum(axis=1)[:, :-1] < random.random((len(live), 1))).sum(axis=1)
        else:
            price = state / (0.1 * rate * root) if policy == "aupd" else state
            arm = (predicted[live, t - start] - price[:, None] * bound[live]).argmax(axis=1)

        reward, cost, estimate = (
            labels[queries[live, t], arm],
            arm_costs[live, arm],
            bound[live, arm],
        )
        noise = random.normal(0, NOISE, (2, len(live)))
        arms[live, t], seen[live, t], observed = arm, reward + noise[0], cost + noise[1]
        if policy == "aupd":
            dual[live] = np.maximum(state + estimate - rate, 0)
        elif policy == "square_cbwk":
            dual[live] = state + 2 * np.log(2) / root * (observed - rate)
        else:
            dual[live] = np.maximum(state + step[live] * (estimate - rate + 1 / root), 0)
            overspend[live] += observed - rate + 1 / root
            ended = overspend > 4 * root + 2 * root * np.sqrt(log)
            dual[ended], overspend[ended], step[ended] = 0, 0, 2 * step[ended]
        pulls[live, arm] += 1
        sums[live, arm] += observed
        count, width = pulls[live, arm], COST_WIDTH * (policy != "square_cbwk")
        bound[live, arm] = (sums[live, arm] / count - width / np.sqrt(count)).clip(0, 5)
        total[live] += reward
        spent[live] += cost
        live = live[spent[live] < budget[live]]
        if not len(live):
            break
    return total.reshape(len(budgets), n_trials)
