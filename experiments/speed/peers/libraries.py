"""Bandit libraries on the nearest job that they can play: the same table, with no budget."""

from __future__ import annotations

import numpy as np

from experiments.speed.common import BETA, NOISE, REG


def vowpal_wabbit(features: np.ndarray, means: np.ndarray, horizon: int) -> np.ndarray:
    """One trial of SquareCB over one linear model, with the table's text made beforehand."""
    import vowpalwabbit

    random, total = np.random.default_rng(0), 0.0
    learner = vowpalwabbit.Workspace("--cb_explore_adf --squarecb --gamma_scale 100 --quiet")
    for context in random.integers(len(features), size=horizon):
        lines = list(_text(features)[context])
        chances = np.array(learner.predict(lines))
        arm = random.choice(len(chances), p=chances / chances.sum())
        total += means[context, arm, 0]
        lines[arm] = (
            f"0:{-random.normal(means[context, arm, 0], NOISE)}:{chances[arm]} {lines[arm]}"
        )
        learner.learn(lines)
    return np.array([total])


_TEXTS: dict[int, list[list[str]]] = {}


def _text(features: np.ndarray) -> list[list[str]]:
    if id(features) not in _TEXTS:
        _TEXTS[id(features)] = [
            ["| " + " ".join(f"{j}:{value:.5f}" for j, value in enumerate(x)) for x in context]
            for context in features
        ]
    return _TEXTS[id(features)]


def mabwiser(features: np.ndarray, means: np.ndarray, horizon: int) -> np.ndarray:
    """One trial of LinUCB. It has no features per arm, so one model scores each arm's row."""
    from mabwiser.mab import MAB, LearningPolicy

    random, total = np.random.default_rng(0), 0.0
    learner = MAB([0], LearningPolicy.LinUCB(alpha=BETA, l2_lambda=REG))
    learner.fit([0], [0.0], np.zeros((1, features.shape[2])))
    for context in random.integers(len(features), size=horizon):
        arm = np.argmax([row[0] for row in learner.predict_expectations(features[context])])
        total += means[context, arm, 0]
        seen = random.normal(means[context, arm, 0], NOISE)
        learner.partial_fit([0], [seen], features[context, arm][None])
    return np.array([total])
