"""Estimating one round of a policy that neither learns nor paces, by four standard estimators.

Each estimator gives every row a score. The scores' mean is the estimate, and their variance gives
its error. Two estimators use a model m(x, a) of the outcomes, which is also defined here.
"""

from __future__ import annotations

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from cbwk_jax.data.logs.log import Log
from cbwk_jax.offline.estimates import Chances
from cbwk_jax.offline.weights import Weights, effective_rows, typical

_FOLDS, _PENALTY = 5, 10.0
METHODS = ("ipw", "snipw", "direct", "doubly_robust")


def ipw_scores(weights: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """π/p · y (Horvitz and Thompson 1952)."""
    return weights[:, None] * seen


def snipw_scores(weights: np.ndarray, seen: np.ndarray, played: np.ndarray) -> np.ndarray:
    """Σ π/p · y / Σ π/p, linearised. `played` is each row's probability of playing any arm."""
    mean, scale = weights @ seen / weights.sum(), played.sum() / weights.sum()
    return played[:, None] * mean + scale * weights[:, None] * (seen - mean)


def direct_scores(expected: np.ndarray, residuals: np.ndarray, leverage: np.ndarray) -> np.ndarray:
    """Σ π(a|x) m(x, a), plus a centred term that adds the fit's noise to the scores' variance."""
    noise = leverage[:, None] * residuals
    return expected + noise - noise.mean(axis=0)


def doubly_robust_scores(
    expected: np.ndarray, predicted: np.ndarray, weights: np.ndarray, seen: np.ndarray
) -> np.ndarray:
    """Σ π(a|x) m(x, a) + π/p · (y − m(x, a)) (Dudík, Langford and Li 2011)."""
    return expected + weights[:, None] * (seen - predicted)


class _OutcomeModel:
    """m(x, a): a ridge regression for each arm, cross-fitted.

    A row's prediction comes from the other folds. An arm without rows gets the log's mean.
    """

    def __init__(self, log: Log, outcomes: np.ndarray, seed: int) -> None:
        self._log, self._outcomes, self._mean = log, outcomes, outcomes.mean(axis=0)
        self._folds = np.random.RandomState(seed).permutation(len(log.arms)) % _FOLDS
        self._fits: dict[int, np.ndarray] = {}

    def _design(self, rows: np.ndarray, arm: int) -> np.ndarray:
        features, scaling = self._log.features, self._log.spec.scaling
        own = features[rows] if features.ndim == 2 else features[rows, arm]
        own = scaling.apply(own) if scaling else own  # type: ignore[arg-type]
        return np.pad(np.asarray(own, float), ((0, 0), (1, 0)), constant_values=1)

    @staticmethod
    def _gram(x: np.ndarray) -> np.ndarray:
        return x.T @ x + np.diag([1e-9] + [_PENALTY] * (x.shape[1] - 1))

    def _coefficients(self, arm: int) -> np.ndarray:
        """The arm's fit without each fold, `[folds, d, 1 + K]`."""
        if arm not in self._fits:
            own = np.flatnonzero(self._log.arms == arm)
            x, y = self._design(own, arm), self._outcomes[own] - self._mean
            kept = (self._folds[own] != fold for fold in range(_FOLDS))
            self._fits[arm] = np.stack(
                [np.linalg.solve(self._gram(x[k]), x[k].T @ y[k]) for k in kept]
            )
        return self._fits[arm]

    def predict(self, rows: np.ndarray, arm: int) -> np.ndarray:
        found, folds = np.zeros((len(rows), len(self._mean))), self._folds[rows]
        for fold, coefficients in enumerate(self._coefficients(arm)):
            found[folds == fold] = self._design(rows[folds == fold], arm) @ coefficients
        return found + self._mean

    def means(self, chances: Chances) -> tuple[np.ndarray, np.ndarray]:
        """For each row, Σ π(a|x) m(x, a), and m(x, a) for its logged arm wherever π may pick it."""
        expected, logged = np.zeros((2, *self._outcomes.shape))
        for arm in chances.arms:
            rows = np.flatnonzero(each := chances.of(arm))
            predicted = self.predict(rows, arm)
            expected[rows] += each[rows, None] * predicted
            logged[rows] += (self._log.arms[rows] == arm)[:, None] * predicted
        return expected, logged

    def errors(self, chances: Chances) -> tuple[np.ndarray, np.ndarray]:
        """Each row's residual, and its leverage on the mean of Σ π(a|x) m(x, a)."""
        residuals, leverage = np.zeros_like(self._outcomes), np.zeros(len(self._outcomes))
        for arm in chances.arms:
            own = np.flatnonzero(self._log.arms == arm)
            rows = np.flatnonzero(each := chances.of(arm))
            x, asked = self._design(own, arm), each[rows] @ self._design(rows, arm)
            leverage[own] = x @ np.linalg.solve(self._gram(x), asked)
            residuals[own] = self._outcomes[own] - self.predict(own, arm)
        return residuals, leverage


@dataclass(frozen=True)
class OneRound:
    """The estimate of one round, for one set of affordable arms.

    Attributes:
        scores: Each row's score, `[n, 1 + K]`.
        outcomes: With their `probabilities`, a distribution whose mean is near that of the scores.
        played: The probability that an arm is played.
        answered: The probability that an arm or the null arm is played.
        rows: The effective number of rows that agree with the policy.
        unknown: The probability of a choice that the log cannot evaluate. `fault` says why.
    """

    scores: np.ndarray
    outcomes: np.ndarray
    probabilities: np.ndarray
    played: float
    answered: float
    rows: float
    unknown: float
    fault: str

    @property
    def mean(self) -> np.ndarray:
        return self.probabilities @ self.outcomes


class Scorer:
    def __init__(self, log: Log, weights: Weights, seed: int) -> None:
        self._log, self._weights = log, weights
        self._outcomes = log.outcomes.astype(jnp.result_type(float)).astype(float)  # as booked
        self._model = _OutcomeModel(log, self._outcomes, seed)

    def _weighted_scores(self, method: str, chances: Chances, weights: np.ndarray) -> np.ndarray:
        if method == "ipw":
            return ipw_scores(weights, self._outcomes)
        if method == "snipw" and weights.any():
            played = chances.of_any(np.ones(self._log.spec.n_arms))
            return snipw_scores(weights, self._outcomes, played)
        return doubly_robust_scores(*self._model.means(chances), weights, self._outcomes)

    def _support(self, chances: Chances, weights: np.ndarray) -> tuple[float, str, float, str]:
        """The probability of untried arms and the weights' error, each with its message."""
        own, shares = self._weights, chances.shares[:-1]
        untried, expected = shares * (own.rows == 0), chances.of_any(own.rows > 0)
        usual = typical(weights) or shares @ own.usual / max(expected.mean(), 1e-300)
        gap = abs(weights.mean() - expected.mean()) * own.are_off(weights, expected, usual)
        fault = own.fault("its choices", weights.mean() / max(expected.mean(), 1e-300))
        return untried.sum(), own.never_tried(untried.argmax()), gap, fault

    def __call__(self, method: str, chances: Chances) -> OneRound:
        n, arms, actions = len(chances.places), self._log.arms, chances.shares
        played = float(actions[:-1].sum())
        weights = chances.of(arms) * (arms < self._log.spec.n_arms) * self._weights.values
        untried, why, gap, fault = self._support(chances, weights)
        rows = effective_rows(weights) if played else n
        if weights.any() and not gap:
            agreeing = np.flatnonzero(weights)
            outcomes = np.pad(self._outcomes[agreeing], ((0, 1), (0, 0)))
            shares = weights[agreeing] * (played / weights.sum())
            probabilities = np.append(shares, (1 - played) * (played < 1 - 1e-9))
        else:
            outcomes, probabilities = self._model.means(chances)[0], np.full(n, 1 / n)
        if method == "direct":  # it relies on the model, so a gap in the weights does not count
            residuals, leverage = self._model.errors(chances)
            scores = direct_scores(self._model.means(chances)[0], residuals, leverage)
            gap, rows = 0.0, effective_rows(leverage) if played else n
        else:
            scores = self._weighted_scores(method, chances, weights)
        kept = probabilities > 0
        distribution = outcomes[kept], probabilities[kept]
        support = untried + gap, why if untried >= gap else fault
        return OneRound(scores, *distribution, played, actions.sum(), rows, *support)
