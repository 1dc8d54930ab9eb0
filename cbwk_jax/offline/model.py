"""A model m(x, a) of the log's outcomes: ridge regression for each arm, cross-fitted."""

from __future__ import annotations

import numpy as np

from cbwk_jax.data.logs import Log
from cbwk_jax.offline.chances import Chances

_FOLDS, _PENALTY = 5, 10.0


class Model:
    """A row's predictions come from the other folds. An arm without rows gets the log's mean."""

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
        """`[folds, d, 1 + K]`."""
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
            own, rows = (
                np.flatnonzero(self._log.arms == arm),
                np.flatnonzero(each := chances.of(arm)),
            )
            x, asked = self._design(own, arm), each[rows] @ self._design(rows, arm)
            leverage[own] = x @ np.linalg.solve(self._gram(x), asked)
            residuals[own] = self._outcomes[own] - self.predict(own, arm)
        return residuals, leverage
