"""The other bidders in a market. Each plays the engine's own round, in two halves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import cast_like
from cbwk_jax.core.draws import Draws
from cbwk_jax.engine import round as rounds
from cbwk_jax.engine.job import check_policy, with_constraints
from cbwk_jax.engine.round import TrialState
from cbwk_jax.engine.segments import between_rounds, schedule
from cbwk_jax.engine.steps import blank_round, build_observation, decide
from cbwk_jax.types import Constraint, Decision, Observation, Policy, Problem, Spec, component

_OWN_IN_A_SPEC = "ranges", "scaling", "constraints"


@component
class Bidder:
    """A rival in `envs.market`.

    Attributes:
        policy: Any policy that can play `envs.auctions` without seeing the true means.
        budget: For the whole horizon, as in `run_trials`. It may be 0 or `math.inf`.
        constraints: The rival's own, from `at_least` and `at_most`.
    """

    policy: Policy
    budget: Any
    constraints: Sequence[Constraint] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.budget, Real):  # so that a stored sweep takes 200 and 200.0 as the same
            object.__setattr__(self, "budget", float(self.budget))


@component
class Seat:
    """A checked `Bidder`. `own` holds the fields in which its spec differs from the market's."""

    policy: Policy
    budgets: Array
    own: dict[str, Any]

    @staticmethod
    def of(name: str, bidder: Any, spec: Spec) -> Seat:
        checks.kind(name, bidder, Bidder, "Bidder(policies.paced_bid(), budget=1000)")
        checks.kind(f"{name}'s policy", bidder.policy, Policy, "policies.paced_bid()")
        if bidder.policy.sees_means:
            raise ValueError(f"{name} sees true means, which depend on bids that are not yet made")
        if (budget := checks.amounts(f"{name}'s budget", bidder.budget)).shape not in ((), (1,)):
            raise ValueError(f"{name}'s budget must be one number, got shape {list(budget.shape)}")
        spec = with_constraints(spec, bidder.constraints, None)
        return Seat(bidder.policy, budget.reshape(1), {x: getattr(spec, x) for x in _OWN_IN_A_SPEC})

    def in_run(self, spec: Spec, run: Problem) -> Rival:
        """The seat in a market with this spec, under the run's rules, periods and delays."""
        spec = replace(spec, delays=run.spec.delays, **self.own)
        return Rival(self.policy, replace(run, spec=spec).given(self.budgets))


@jax.jit  # for its cache of shapes; it is never run
def _one_round(policy: Policy, problem: Problem) -> None:
    draws = Draws.for_trial(0, 0)
    blank_round(policy, problem, policy.init(problem, draws), draws, True)


@dataclass(frozen=True)
class Rival:
    """One rival in one trial. Its methods take and give its own `TrialState` and draws."""

    policy: Policy
    problem: Problem

    def check(self, name: str) -> None:
        try:
            check_policy("its policy", self.policy, self.problem)
            _one_round.eval_shape(self.policy, self.problem)
        except (AssertionError, TypeError, ValueError) as error:
            raise ValueError(f"{name} cannot bid: {error}") from error

    def begin(self, draws: Draws) -> TrialState:
        trial = rounds.begin(self.policy, self.problem, draws, self.problem.stop, jnp.bool_(True))
        return replace(trial, pulls=trial.pulls[:0])  # a count for each bid would be costly

    def _observe(
        self, trial: TrialState, t: Array, row: Array, value: Array
    ) -> tuple[TrialState, Observation]:
        problem = self.problem
        trial = rounds.in_its_period(problem, trial, t, problem.stop)
        left, slack = rounds.remaining(problem, trial, t), rounds.slack(problem, trial, t)
        shown = self.policy, problem.spec, value[None], t, left
        return trial, build_observation(*shown, row=row, slack=slack)

    def bid(
        self, trial: TrialState, draws: Draws, row: Array, value: Array
    ) -> tuple[Decision, Array]:
        """The first half of a round: the decision, and the arm that it bids, or −1 for none."""
        t, n_arms = draws.round.astype(jnp.int32), self.problem.spec.n_arms
        trial, observation = self._observe(trial, t, row, value)
        decision = decide(self.policy, self.problem, trial.state, observation, draws)
        decision = rounds.within_budget(self.problem, trial, t, decision)
        bids = (trial.period or trial.ledger).live & (decision.arm < n_arms)
        return decision, jnp.where(bids, decision.arm, -1)

    def settle(
        self,
        trial: TrialState,
        draws: Draws,
        row: Array,
        value: Array,
        decision: Decision,
        outcome: Array,
        revealed: Array,
    ) -> TrialState:
        """The second half: book the `outcome`, and do any refit or new plan that is then due."""
        policy, problem, t = self.policy, self.problem, draws.round.astype(jnp.int32)
        trial, observation = self._observe(trial, t, row, value)
        told = observation, decision, outcome, outcome, draws, problem.stop, revealed
        after = cast_like(rounds.absorb(policy, problem, trial, *told)[0], trial)
        if not (pauses := schedule(policy, problem).pauses):
            return after
        pause = partial(between_rounds, policy, problem, trial=after, t=t + 1, stop=problem.stop)
        is_due = jnp.isin(t + 1, jnp.asarray(pauses))
        state = lax.cond(is_due, lambda x: cast_like(pause(x), x), lambda x: x, after.state)
        return replace(after, state=state)
