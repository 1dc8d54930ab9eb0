"""The rows' importance weights 1/p, and the tests of the log that they allow.

E[1(a)/p] = 1 for each arm a, if the rows are a fair sample, p is right, and the logger could pick a
in every context. If the logger ruled an arm out in some contexts, only that arm's mean falls. A
mean above 1 can come only from lost rows or wrong probabilities.
"""

from __future__ import annotations

import numpy as np

from cbwk_jax.core.labels import arm_labels
from cbwk_jax.data.logs.log import Log

_MOST_ERRORS = 4.0  # the standard errors by which the weights may miss their expected mean
_ROUNDING_ERRORS = 3.0  # the standard errors beyond which rounding is corrected
_DECIMALS = (2, 3, 4, 5)  # to which probabilities may have been rounded
_LEAST_SLACK = 1e-3
_EXPLORE = "To judge other policies, a logger must choose at random: give an Agent explore=0.05"


def effective_rows(weights: np.ndarray) -> float:
    """Kish's effective sample size, (Σw)²/Σw²."""
    return float(weights.sum() ** 2 / max(weights @ weights, 1e-300))


def typical(weights: np.ndarray) -> float:
    """The size-biased mean weight, Σw²/Σw."""
    return float(weights @ weights / max(weights.sum(), 1e-300))


def _z_score(weights: np.ndarray, expected: np.ndarray, usual: float, slack: float) -> float:
    """The standard errors by which the weights' mean differs from `expected`, beyond the `slack`.

    With few nonzero weights the sample variance is too low, so their `usual` size sets a floor.
    """
    gaps, mean = weights - expected, expected.mean()
    variance = max(gaps.var(), usual * mean - (expected**2).mean(), 1e-300)
    excess = max(abs(gaps.mean()) - slack - _LEAST_SLACK * mean, 0.0)
    return float(np.sign(gaps.mean()) * excess / np.sqrt(variance / len(gaps)))


def _unrounded(log: Log) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities, and the greatest relative error that rounding may have given each.

    If the logger was uniform they are made exact: among three arms, 0.33 becomes a third.
    """
    given = log.probabilities
    is_round = (np.allclose(given, given.round(d), 1e-7, 0) for d in _DECIMALS)
    half = next((0.5 * 10.0**-d for d, is_so in zip(_DECIMALS, is_round, strict=True) if is_so), 0)
    arms = log.spec.n_arms if log.available is None else log.available.sum(axis=1)
    n_actions = arms + (log.arms == log.spec.n_arms).any()
    even = np.broadcast_to(1 / np.maximum(n_actions, 1), len(given))
    if (abs(given - even) <= half + 1e-9).all():
        return even, np.zeros(len(given))
    return given, half / given * (given < 1)


class Weights:
    """One log's weights, and the results of testing them.

    Attributes:
        values: Each row's weight, `[n]`.
        own: For each arm, the indices of its rows.
        rows: For each arm, the effective number of its rows.
        usual: For each arm, its `typical` weight.
        faults: For each arm, why the log cannot evaluate it in every context, or "".
        bias: Why the log cannot evaluate any policy, or "".
    """

    def __init__(self, log: Log) -> None:
        self._log, (probabilities, self._slack) = log, _unrounded(log)
        self.values = (log.sampling.exposures if log.sampling else 1.0) / probabilities
        self.own = [
            np.flatnonzero((log.arms == arm) & (self.values > 0)) for arm in range(log.spec.n_arms)
        ]
        self.rows = np.array([effective_rows(self.values[own]) for own in self.own])
        self.usual = np.array([typical(self.values[own]) for own in self.own])
        every, names = np.arange(log.spec.n_arms), arm_labels(log.spec)
        errors, means = np.transpose([self._test(every == arm) for arm in every])
        self.faults = [
            self.never_tried(int(arm)) if not len(self.own[arm])
            else self.fault(repr(names[arm]), means[arm]) if errors[arm] < -_MOST_ERRORS
            else ""
            for arm in every
        ]  # fmt: skip
        self.bias = self._bias(errors, means)
        for arm in every.tolist():
            self._undo_rounding(arm)

    def _test(self, arms: np.ndarray, slack: bool = True) -> tuple[float, float]:
        """The z-score of the summed weights of these arms, and their mean, which should be 1."""
        log = self._log
        weights = self.values * np.append(arms, False)[log.arms]
        offered = arms.sum() if log.available is None else log.available[:, arms].sum(axis=1)
        expected = np.broadcast_to(offered, len(weights)).astype(float)
        allowed = slack * weights @ self._slack / len(weights)
        errors = _z_score(weights, expected, typical(weights), allowed)
        return errors, weights.sum() / max(expected.sum(), 1)

    def _bias(self, errors: np.ndarray, means: np.ndarray) -> str:
        """Also test the arms pooled, since one arm's lost rows raise the others' means slightly."""
        if self._log.sampling and self._log.sampling.fault:
            return self._log.sampling.fault
        others = np.array([not fault for fault in self.faults])
        worst, (together, mean) = errors.argmax(), self._test(others)
        if max(errors[worst], together) <= _MOST_ERRORS:
            return ""
        which = f"{others.sum()} of its arms"
        if errors[worst] > _MOST_ERRORS:
            which, mean = repr(arm_labels(self._log.spec)[worst]), means[worst]
        return (
            f"the weights 1/p of {which} average {mean:.2f} and not 1, so rows are missing or the "
            "probabilities are wrong. That may bias every estimate"
        )

    def _undo_rounding(self, arm: int) -> None:
        """Rescale an arm's weights if they are clearly off, by no more than rounding explains.

        One factor is right only if the arm has one probability. With several, rounding may have
        moved each differently, so a log that fails the usual test of bias is refused.
        """
        own = self.own[arm]
        if not self._slack[own].any() or self.faults[arm]:
            return
        errors, mean = self._test(np.arange(len(self.own)) == arm, slack=False)
        if abs(errors) > _MOST_ERRORS and np.ptp(self._log.probabilities[own]):
            self.bias = self.bias or (
                f"the weights 1/p of {arm_labels(self._log.spec)[arm]!r} average {mean:.3f} and "
                "not 1, so its probabilities are wrong or were rounded too far. Log more decimals"
            )
        elif abs(errors) > _ROUNDING_ERRORS:
            self.values[own] /= mean

    def are_off(self, weights: np.ndarray, expected: np.ndarray, usual: float) -> bool:
        """Whether a policy's weights π/p miss their expected mean by more than chance allows."""
        slack = weights @ self._slack / len(weights)
        return abs(_z_score(weights, expected, usual, slack)) > _MOST_ERRORS

    def _advised(self, fault: str) -> str:
        is_due = self._log.sampling or (self._log.probabilities == 1).all()
        return f"{fault}. {_EXPLORE}" if is_due else fault

    def never_tried(self, arm: int) -> str:
        return self._advised(f"the log never tried {arm_labels(self._log.spec)[arm]!r}")

    def fault(self, what: str, mean: float) -> str:
        return self._advised(
            f"the weights 1/p of {what} average {mean:.2f} and not 1, so the logger ruled it out "
            "in some contexts or its probabilities are wrong"
        )
