"""The books of one trial or one period, and the stopping rules."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from cbwk_jax._arrays import Sum, any_of, select
from cbwk_jax._periods import period_of, released
from cbwk_jax.types import Problem, component

STOPS = ("strict", "paper", "never", "skip")


@component
class Ledger:
    """`sums` holds mean reward, then observed costs, then (equation 8 only) mean costs."""

    sums: Sum
    rounds: Array
    live: Array
    finite: Array

    @staticmethod
    def open(n_resources: int, stop: str, live: Array) -> Ledger:
        zeros = jnp.zeros(1 + n_resources * (2 if stop == "paper" else 1))
        return Ledger(Sum(zeros, zeros), jnp.int32(0), live, jnp.bool_(True))

    @property
    def reward(self) -> Array:
        return self.sums.value[0]

    def spent(self, n_resources: int) -> Array:
        return self.sums.value[1 : 1 + n_resources]


def overdraws(spent_with_round: Array, budgets: Array) -> Array:
    """The strict rule: this round's observed cost would take some resource past its budget."""
    return any_of(spent_with_round > budgets)


def exhausted(mean_spent: Array, budgets: Array) -> Array:
    """Σ c(x, a) ≥ B for some resource (AUPD, eq. 8)."""
    return any_of(mean_spent >= budgets)


def settle(
    ledger: Ledger,
    mean: Array,
    seen: Array,
    sound: Array,
    budgets: Array,
    stop: str,
    idle: Array | None = None,
) -> Ledger:
    """Book one round, if the trial is live, its numbers are `sound` and the rule lets it pay.

    An `idle` round changes nothing.
    """
    k = len(budgets)
    entries = [mean[:1], seen[1:], *([mean[1:]] if stop == "paper" else [])]
    sums = ledger.sums.plus(jnp.concatenate(entries))
    sound = sound & ~any_of(~jnp.isfinite(sums.value))
    paid = live = ledger.live & sound
    if stop in ("strict", "skip"):
        paid &= ~overdraws(sums.value[1:], budgets)
    if stop != "skip":
        live = paid & ~exhausted(sums.value[1 + k :], budgets) if stop == "paper" else paid
    settled = Ledger(
        select(paid, sums, ledger.sums),
        ledger.rounds + paid,
        live,
        ledger.finite & (sound | ~ledger.live),
    )
    return settled if idle is None else select(idle, ledger, settled)


def allowance(problem: Problem, t: Array) -> Array:
    """The budgets that this round's ledger is held to: B/P, or with carry-over (i + 1)B/P."""
    if problem.periods is None:
        return problem.budgets
    number = period_of(t, problem.horizon, problem.periods)[0]
    return released(problem.budgets, number + 1 if problem.carry_over else 1, problem.periods)


def cleared(spent: Sum, problem: Problem, begins: Array) -> Sum:
    """Spending counts from the period's start, unless what is left carries over."""
    zeros = jnp.zeros_like(spent.value)
    return spent if problem.carry_over else select(begins, Sum(zeros, zeros), spent)


def reopened(period: Ledger, problem: Problem, t: Array, begins: Array, stop: str) -> Ledger:
    """The ledger of round t's period. Under equation 8, a debt can use all of a new one."""
    sums, k = cleared(period.sums, problem, begins), len(problem.budgets)
    if stop == "paper":
        begins &= ~exhausted(sums.value[1 + k :], allowance(problem, t))
    return replace(period, sums=sums, live=period.live | begins)
