"""The ledger of one trial or one period, and the stopping rules."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import Sum, any_of, select
from cbwk_jax.core.periods import period_of, released
from cbwk_jax.types import Problem, component

STOPS = ("strict", "paper", "never", "skip")


@component
class Ledger:
    """The totals of the paid rounds.

    Attributes:
        sums: The mean reward, the observed costs and, under `stop="paper"`, the mean costs.
        live: False once the run has stopped. `finite` is False if an invalid round stopped it.
        debt: Under `stop="skip"`, the amount by which noisy costs have exceeded the budget.
    """

    sums: Sum
    rounds: Array
    live: Array
    finite: Array
    debt: Array | None = None

    @staticmethod
    def open(n_resources: int, stop: str, live: Array) -> Ledger:
        zeros = jnp.zeros(1 + n_resources * (2 if stop == "paper" else 1))
        debt = zeros[1:] if stop == "skip" else None
        return Ledger(Sum(zeros, zeros), jnp.int32(0), live, jnp.bool_(True), debt)

    @property
    def reward(self) -> Array:
        return self.sums.value[0]

    def spent(self, n_resources: int) -> Array:
        return self.sums.value[1 : 1 + n_resources]


def overdraws(spent_with_round: Array, budgets: Array) -> Array:
    """The strict rule: this round's observed cost would take some resource past its budget."""
    return any_of(spent_with_round > budgets)


def _exhausted(mean_spent: Array, budgets: Array) -> Array:
    """Σ c(x, a) ≥ B for some resource (AUPD, eq. 8)."""
    return any_of(mean_spent >= budgets)


def _stopping(
    ledger: Ledger, mean: Array, seen: Array, budgets: Array, stop: str
) -> tuple[Ledger, Array]:
    k = len(budgets)
    entries = [mean[:1], seen[1:], *([mean[1:]] if stop == "paper" else [])]
    sums = ledger.sums + jnp.concatenate(entries)
    paid = ~overdraws(sums.value[1:], budgets) if stop == "strict" else jnp.bool_(True)
    live = ~_exhausted(sums.value[1 + k :], budgets) if stop == "paper" else paid
    after = Ledger(select(paid, sums, ledger.sums), ledger.rounds + paid, live, ledger.finite)
    return after, jnp.where(paid, seen[1:], 0.0)


def _skipping(ledger: Ledger, mean: Array, seen: Array, budgets: Array) -> tuple[Ledger, Array]:
    """Book a round under `stop="skip"`.

    The round is skipped if its mean cost does not fit. Testing the observed cost instead would let
    a policy keep only the cheap draws. If the mean fits and the observed cost does not, the round
    earns nothing and takes what is left. The excess is a debt, which negative costs repay first. An
    empty resource is charged the mean, which is then at most 0, so free arms can still be played.
    """
    assert ledger.debt is not None
    spent = ledger.sums.value[1:]
    fits = ~overdraws((ledger.sums + mean).value[1:], budgets)
    is_gone = spent >= budgets
    owed = jnp.where(is_gone, mean[1:], seen[1:]) + ledger.debt
    is_short = (ledger.sums + jnp.append(0.0, owed)).value[1:] > budgets
    paid = fits & ~any_of(is_short & ~is_gone)
    taken = jnp.where(is_short, budgets - spent, owed)
    sums = ledger.sums + jnp.append(jnp.where(paid, mean[0], 0.0), taken)
    whole = Sum(jnp.append(0.0, budgets), jnp.zeros_like(sums.error))
    sums, debt = select(jnp.append(False, is_short), whole, sums), owed - taken
    sums, debt = select(fits, (sums, debt), (ledger.sums, ledger.debt))
    after = replace(ledger, sums=sums, rounds=ledger.rounds + paid, debt=debt)
    return after, jnp.where(fits, taken, 0.0)


def settle(
    ledger: Ledger,
    mean: Array,
    seen: Array,
    is_valid: Array,
    budgets: Array,
    stop: str,
    idle: Array | None = None,
) -> tuple[Ledger, Array]:
    """Book one round, if the trial is live and the round `is_valid`. Also return its cost `[K]`.

    An invalid round flags the trial. An `idle` one, which has no available arm, changes nothing.
    """
    if stop == "skip":
        booked, cost = _skipping(ledger, mean, seen, budgets)
    else:
        booked, cost = _stopping(ledger, mean, seen, budgets, stop)
    is_valid = (
        is_valid & ~any_of(~jnp.isfinite(booked.sums.value)) & ~any_of(~jnp.isfinite(mean + seen))
    )
    flagged = replace(ledger, live=jnp.bool_(False), finite=ledger.finite & ~ledger.live)
    after = select(ledger.live & is_valid, (booked, cost), (flagged, jnp.zeros_like(cost)))
    return after if idle is None else select(idle, (ledger, jnp.zeros_like(cost)), after)


def add_to_totals(
    ledger: Ledger, before: Ledger, after: Ledger, mean: Array, cost: Array
) -> Ledger:
    """Add a round to the trial's ledger, given its period's ledger `before` and `after` it."""
    paid = after.rounds > before.rounds
    sums = ledger.sums + jnp.append(jnp.where(paid, mean[0], 0.0), cost)
    is_valid = after.finite & ~any_of(~jnp.isfinite(sums.value))
    live, finite = ledger.live & is_valid, ledger.finite & (is_valid | ~ledger.live)
    return Ledger(select(live, sums, ledger.sums), ledger.rounds + (paid & live), live, finite)


def held_to(ledger: Ledger, budgets: Array) -> Ledger:
    """Cap the spending, since rounding can make the periods' shares sum to more than the budget."""
    value = jnp.minimum(ledger.sums.value, jnp.append(jnp.inf, budgets))
    return replace(ledger, sums=replace(ledger.sums, value=value))


def allowance(problem: Problem, t: Array) -> Array:
    """The budgets that apply in round t: B/P, or with carry-over (i + 1)B/P in period i."""
    if problem.periods is None:
        return problem.limits
    number = period_of(t, problem.horizon, problem.periods)[0]
    return released(problem.limits, number + 1 if problem.carry_over else 1, problem.periods)


def cleared(spent: Sum, problem: Problem, begins: Array) -> Sum:
    """Reset a sum to 0 if a period `begins`, unless budgets carry over."""
    zeros = jnp.zeros_like(spent.value)
    return spent if problem.carry_over else select(begins, Sum(zeros, zeros), spent)


def reopened(period: Ledger, problem: Problem, t: Array, begins: Array, stop: str) -> Ledger:
    """The ledger of round t's period. Under equation 8, earlier overspending can keep it closed."""
    sums, k = cleared(period.sums, problem, begins), len(problem.budgets)
    if period.debt is not None:
        period = replace(period, debt=jnp.where(begins, 0.0, period.debt))
    if stop == "paper":
        begins &= ~_exhausted(sums.value[1 + k :], allowance(problem, t))
    return replace(period, sums=sums, live=period.live | begins)
