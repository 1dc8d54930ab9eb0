"""Simulated runs of a policy that neither learns nor paces, with outcomes drawn from the log.

A *phase* is a stretch in which the same arms are affordable. Its rounds are independent, so NumPy
draws many at once, or their sum as one normal variable. The ledger would book them one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cbwk_jax.engine.ledger import overdraws
from cbwk_jax.offline.estimates import Question, UnanswerableError, payable, spendable
from cbwk_jax.offline.scores import OneRound

Mask = tuple[bool, ...]  # the affordable arms
RoundOf = Callable[[Mask], OneRound]
_DRAWN_ROUNDS, _FEWEST_RUNS, _MOST_RUNS = 200_000, 200, 10_000
_CHUNK = 2**16
_SHORTEST_JUMP, _JUMP_MARGIN = 10_000, 6  # rounds, and standard deviations
_FIRST_CHUNKS, _MOST_CHUNKS = 3_000, 300_000


@dataclass
class Phase:
    """For each run, the number of rounds `paid` for, and their total cost's deviation, `noise`."""

    round: OneRound
    paid: np.ndarray
    noise: np.ndarray
    cutoffs: np.ndarray


def _extremes(round: OneRound) -> np.ndarray:
    """`[2, K]`: the least and the greatest cost of a round, widened to include 0."""
    costs = round.outcomes[:, 1:]
    return np.stack([costs.min(axis=0, initial=0), costs.max(axis=0, initial=0)])


class DrawnRuns:
    """Many runs at once. `totals` `[runs, 1 + K]` count each round at its phase's mean outcome.

    `earned` and `spent` sum the drawn outcomes. Unless `draws_all` is set, they too use the mean
    once no draw can end a phase.
    """

    def __init__(self, question: Question, round_of: RoundOf, rounds: int, seed: int) -> None:
        n = int(np.clip(_DRAWN_ROUNDS / rounds, _FEWEST_RUNS, _MOST_RUNS))
        k = question.greatest.shape[1]
        self.question, self.round_of, self.random = question, round_of, np.random.RandomState(seed)
        self.totals, self.earned, self.spent = np.zeros((n, 1 + k)), np.zeros(n), np.zeros((n, k))
        self.phases: dict[Mask, Phase] = {}
        self.draws_all, self.n_chunks = False, 0

    def _phase(self, mask: Mask) -> Phase:
        if mask not in self.phases:
            own, zeros = self.round_of(mask), np.zeros_like(self.spent)
            self.phases[mask] = Phase(own, np.zeros(len(zeros)), zeros, own.probabilities.cumsum())
        return self.phases[mask]

    def _has_ended(self, start: np.ndarray, spent: np.ndarray, allowance: np.ndarray) -> np.ndarray:
        """Whether a phase is over once the spending `[..., K]` has gone from `start` to `spent`."""
        if self.question.stop != "fallback":
            booked = spent.T.astype(allowance.dtype)
            return overdraws(booked, allowance.reshape(-1, *[1] * (spent.ndim - 1))).T  # type: ignore[arg-type, return-value]
        before, after = (spendable(allowance - x, allowance).T for x in (start, spent))
        each = zip(np.sort(self.question.greatest.T), before, after, strict=True)
        moved = [g.searchsorted(b, "right") != g.searchsorted(a, "right") for g, b, a in each]
        return np.any(moved, axis=0).T

    def _jump(
        self, round: OneRound, runs: np.ndarray, left: np.ndarray, allowance: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each run, a number of rounds to draw as one normal sum, and that sum.

        The number is 0 unless the phase is almost sure to last for `_SHORTEST_JUMP` rounds.
        """
        if left[runs].max() < _SHORTEST_JUMP:
            return np.zeros(len(runs), int), np.zeros(0)
        centred, start = round.outcomes - round.mean, self.spent[runs, None]
        covariance, rounds = centred.T * round.probabilities @ centred, left[runs].copy()
        while (rounds := rounds * (rounds >= _SHORTEST_JUMP)).any():
            drift = rounds[:, None] * round.mean[1:]
            margin = _JUMP_MARGIN * np.sqrt(rounds[:, None] * covariance.diagonal()[1:])
            ends = np.stack([drift.clip(None, 0) - margin, drift.clip(0) + margin], axis=1)
            ends = np.clip(ends, *(rounds[:, None, None] * x for x in _extremes(round)))
            may_end = self._has_ended(start, start + ends, allowance).any(axis=1) & (rounds > 0)
            if not may_end.any():
                break
            rounds[may_end] //= 2
        if not rounds.any():
            return rounds, np.zeros(0)
        noise = self.random.multivariate_normal(0 * round.mean, covariance, len(runs), "ignore")
        noise *= np.ptp(centred, axis=0) > 0
        return rounds, rounds[:, None] * round.mean + np.sqrt(rounds[:, None]) * noise

    def _play_chunk(
        self, phase: Phase, runs: np.ndarray, left: np.ndarray, allowance: np.ndarray, is_last: bool
    ) -> None:
        """Advance these runs, at most to the end of the phase, and reduce their rounds `left`."""
        outcomes, mean, start = phase.round.outcomes, phase.round.mean, self.spent[runs, None]
        extremes, lost = _extremes(phase.round), np.zeros(len(runs), bool)
        furthest = start + left[runs, None, None] * extremes
        lasts = not self._has_ended(start, furthest, allowance).any()
        if lasts and (is_last or not extremes.any()) and not self.draws_all:
            drawn, sums = left[runs], left[runs, None] * mean
        elif (jump := self._jump(phase.round, runs, left, allowance))[0].any():
            drawn, sums = jump
        else:
            length = min(left[runs].max(), max(_CHUNK // len(runs), 1))
            coins = phase.cutoffs[-1] * self.random.rand(len(runs), length)
            rows, each = outcomes[phase.cutoffs.searchsorted(coins)], np.arange(len(runs))
            running = rows.cumsum(axis=1)
            ends = self._has_ended(start, start + running[..., 1:], allowance)
            drawn = np.minimum(np.where(ends.any(1), ends.argmax(1) + 1, length), left[runs])
            sums, lost = running[each, drawn - 1], ends[each, drawn - 1]
            lost &= self.question.stop == "strict"
            unpaid = lost[:, None] * rows[each, drawn - 1]
            self.totals[runs] -= unpaid
            self.earned[runs] -= unpaid[:, 0]
            self.spent[runs] -= unpaid[:, 1:]
            self.n_chunks += 1
        self.totals[runs] += drawn[:, None] * mean
        self.earned[runs] += sums[:, 0]
        self.spent[runs] += sums[:, 1:]
        phase.noise[runs] += (sums - drawn[:, None] * mean)[:, 1:]
        phase.paid[runs] += drawn - lost
        left[runs] = np.where(lost, 0, left[runs] - drawn)

    def _step(self, left: np.ndarray, allowance: np.ndarray, is_last: bool) -> None:
        """Advance every run that has rounds `left`, grouped by the arms that they can afford."""
        live = np.flatnonzero(left)
        masks = payable(self.question.greatest, spendable(allowance - self.spent[live], allowance))
        masks |= self.question.stop != "fallback"
        while len(live):
            is_alike = (masks == masks[0]).all(axis=1)
            self._play_chunk(self._phase(tuple(masks[0])), live[is_alike], left, allowance, is_last)
            live, masks = live[~is_alike], masks[~is_alike]

    def periods(self, lengths: Sequence[int]) -> Iterator[int]:
        """Play periods of these lengths with carry-over. After each, yield the rounds so far."""
        problem, done, whole = self.question.problem, 0, sum(lengths)
        budgets = np.asarray(problem.limits)
        for number, length in enumerate(lengths, 1):
            share = budgets.astype(float) * number / (problem.periods or 1)
            left, done = np.full(len(self.spent), length), done + length
            while left.any():
                self._step(left, share.astype(budgets.dtype), number == len(lengths))
                progress = (done - left.mean()) / whole
                if self.n_chunks > max(_FIRST_CHUNKS, _MOST_CHUNKS * progress):
                    raise UnanswerableError(
                        f"it stays so near its budgets that all {whole:,} rounds would have to be "
                        "drawn; ask about a shorter horizon"
                    )
            yield done
