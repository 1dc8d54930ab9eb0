from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cbwk_jax as cb
from cbwk_jax.invariants import InvariantError, check
from tests.helpers import arms, linear_table

QUEUE_POLICIES = ["aupd", "pgd", "mirror_descent", "pgd_adaptive", "paced"]
STOPS = ["strict", "paper", "never"]
# Every pair of policy and K, of policy and rule, and of K and rule; each case compiles once.
CASES = [(p, k, STOPS[(i + k) % 3]) for i, p in enumerate(QUEUE_POLICIES) for k in range(1, 6)]


@pytest.mark.parametrize(("name", "k", "stop"), CASES)
@settings(max_examples=15)
@given(
    seed=st.integers(0, 9999),
    noise=st.sampled_from([0, 0.1, 1]),
    signed=st.booleans(),
    beta=st.sampled_from([0, 0.3, 2]),
)
@pytest.mark.thorough(k=[3, 4, 5])
def test_invariants_hold_on_random_instances(name, k, stop, seed, noise, signed, beta):
    random = np.random.default_rng(seed)
    unit = 10.0 ** random.integers(-3, 4, k)
    costs = (random.uniform(size=(8, 3, k)) - 0.3 * signed) * unit
    env = cb.envs.table(
        random.normal(size=(8, 3, 2)),
        random.uniform(size=(8, 3)),
        costs,
        noise=noise * np.append(1, unit),
        null_arm=k % 2,
    )
    policy = getattr(cb.policies, name)(cb.oracles.ridge(beta=beta))
    budgets = random.uniform(0.2, 1, (3, k)) * [[1], [20], [100]] * unit
    trials = cb.run_trials(
        env, policy, 120, budgets, 2, seed, stop=stop, trace=True, devices=jax.devices()[:1]
    )
    assert ("queue_recursion" in check(trials)) == (name in QUEUE_POLICIES[:3])


def sound(stop="strict"):
    policy = cb.policies.aupd(cb.oracles.ridge())
    trials = cb.run_trials(
        linear_table(null_arm=False), policy, 100, [9, 25], 3, first_trial=10, stop=stop, trace=True
    )
    assert 30 < trials.rounds[1, 2] < 90 and trials.trace.queue[1, 2, 20, 0] > 0.5
    return jax.tree.map(np.array, trials)


@pytest.mark.parametrize(
    ("invariant", "field", "round", "change"),
    [
        ("queue_non_negative", "queue", 20, -99),
        ("queue_non_negative", "queue", 20, np.nan),
        ("nothing_after_stop", "queue", 95, 1e-3),
        ("nothing_after_stop", "action", 95, 1),
        ("nothing_after_stop", "cost_seen", 95, 0.1),
        ("within_budget", "cost_seen", 20, 25),
        ("ledger_matches_costs", "cost_seen", 20, -0.01),
        ("queue_covers_overspend", "cost_estimate", 20, 50),
        ("drift_bound", "queue", 20, 0.01),
        ("queue_recursion", "queue", 20, -0.001),
    ],
)
def test_each_invariant_catches_its_fault_and_says_where(invariant, field, round, change):
    trials = sound()
    if invariant == "queue_recursion":
        trials.trace.queue[1, 2, 21:, 0] -= 0.001  # a leak that lasts breaks the recursion alone
    getattr(trials.trace, field)[1, 2].reshape(100, -1)[round, 0] += change
    with pytest.raises(
        InvariantError,
        match=rf"{invariant} fails at budget 25/25 \(index 1\), trial 12, round {round}",
    ):
        check(trials)


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_stopping_late_or_early_under_the_papers_rule_is_caught(factor):
    trials = sound("paper")
    assert "stops_at_budget" in check(trials)
    with pytest.raises(InvariantError, match="stops_at_budget"):
        check(replace(trials, budgets=trials.budgets * factor))


def test_a_users_policy_is_held_to_what_it_promises():
    @cb.component
    class ChargesObservedCost(type(cb.policies.aupd(cb.oracles.exact()).pacing)):
        def update(self, problem, state, observation, decision, feedback):
            return jnp.maximum(state + feedback.cost - problem.rate, 0)

    policy = cb.policies.compose(cb.oracles.ridge(), ChargesObservedCost(1.0))
    trials = cb.run_trials(linear_table(), policy, 100, [20], trace=True)
    with pytest.raises(InvariantError, match="queue|drift"):
        check(trials)
    assert "queue_non_negative" in check(replace(trials, queue_law=None))


def test_a_flagged_trial_fails_and_no_trace_says_how_to_get_one():
    trials = sound()
    trials.finite[0, 1] = False
    with pytest.raises(InvariantError, match="finite fails at budget 9/9 .*trial 11"):
        check(trials)
    with pytest.raises(ValueError, match="trace=True"):
        check(replace(trials, trace=None))


def test_a_long_float64_run_passes():
    with jax.enable_x64(True):
        env = arms([0.3, 0.9], [0.1, 0.7], noise=0.1)
        trials = cb.run_trials(env, cb.policies.auto(), 5000, [1500], 8, trace=True)
        assert "ledger_matches_costs" in check(trials)
