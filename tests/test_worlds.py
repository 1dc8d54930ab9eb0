import json
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import cbwk_jax as cb
from cbwk_jax import envs, oracles, policies
from cbwk_jax.core.periods import period_of
from cbwk_jax.engine.job import bytes_per_trial, checked_job
from cbwk_jax.migrations.agents import described_by_class, with_first_defaults
from cbwk_jax.types import Decision, Policy
from tests.helpers import TEXTBOOK, linear_table, one_run
from tests.worlds import T, World, X, replay

BUDGETS = [[8, 12], [25, 25]]
WORLDS = {
    "given": World(order="given"),
    "by round, in phases": World(by_round=True, starts=(0, 20, 45)),
    "available": World(masked=True),
    "both late": World(reward_delay=7, cost_delay=7, null_arm=True),
    "late apart": World(reward_delay=9, cost_delay=3, rules={"periods": 7}),
    "late at random": World(reward_delay=range(9), cost_delay=[0, 5, 200]),
    "skip": World(rules={"stop": "skip"}),
    "equation 8": World(masked=True, rules={"periods": 7, "carry_over": True, "stop": "paper"}),
    "all": World(
        order="shuffled",
        starts=(0, 25),
        masked=True,
        reward_delay=range(9),
        cost_delay=3,
        rules={"periods": 7, "carry_over": True, "stop": "skip"},
    ),
}
GREEDY = policies.greedy(oracles.exact())


def play(world, policy, n=4, **options):
    options = {"trace": True, "devices": jax.devices()[:1]} | world.rules | options
    return cb.run_trials(world.env, policy, T, BUDGETS, n, **options)


@pytest.mark.parametrize(("name", "engine"), [*((n, "auto") for n in WORLDS), ("all", "scan")])
@pytest.mark.thorough(engine=["scan"])
def test_aupd_agrees_with_float64(name, engine):
    world, memory = WORLDS[name], 20 if name == "all" else None
    policy = policies.aupd(oracles.ridge(memory=memory, **TEXTBOOK), units="raw")
    trials = play(world, policy, engine=engine)
    assert "queue_recursion" in cb.invariants.check(trials)
    assert trials.rounds.min() > 5 and trials.rounds[0].max() < T
    for budget, trial in np.ndindex(2, 4):
        trace = one_run(trials, budget, trial)
        expected = replay(world, BUDGETS[budget], trace, trial, memory)
        for field in expected.keys() - {"remaining"}:
            np.testing.assert_allclose(getattr(trace, field), expected[field], 0, 1e-4, True, field)


@cb.component
class Spy(Policy):
    """Has only `update`. It reports what it has heard and what it is told remains."""

    def init(self, problem, draws):
        return jnp.zeros(())

    def decide(self, problem, state, observation, draws):
        arm = 0 if observation.available is None else observation.available.argmax()
        return Decision(arm, state, jnp.full(2, 0.25), observation.remaining[1])

    def update(self, problem, state, observation, decision, feedback):
        return state + (1 + observation.round) * (feedback.reward + feedback.cost[0])


@cb.component
class SpyingRule(policies.Pacing):
    def init(self, problem):
        return jnp.zeros(2)

    def prices(self, problem, state):
        return 0 * state

    def recorded(self, problem, state):
        return {"told": state}

    def update(self, problem, state, observation, decision, feedback):
        return state + jnp.stack([feedback.reward, problem.horizon - observation.round])


@pytest.mark.parametrize("name", ["late apart", "all"])
def test_a_users_policy_hears_once_both_parts_arrive_and_sees_estimates_held(name):
    for seed in range(5):
        world = replace(WORLDS[name], seed=seed)
        trials, carries = play(world, Spy()), world.rules.get("carry_over", False)
        assert cb.invariants.check(trials)
        for trial in range(4):
            trace, (_, reward_due, cost_due) = one_run(trials, 1, trial), world.luck(trial)
            t, paid = np.arange(T)[:, None], trace.action >= 0
            news = (1 + t.T) * (trace.reward_seen + trace.cost_seen[:, 0]) * paid
            heard = (news * (np.maximum(reward_due, cost_due) < t)).sum(axis=1)
            np.testing.assert_allclose(trace.reward_estimate[paid], heard[paid], atol=1e-3)
            counted = (t > t.T) & (carries | (world.period == world.period[t]))
            held = np.where((cost_due < t) | ~paid, trace.cost_seen[:, 1], 0.25)
            known = (counted * held).sum(axis=1)
            left = 25 / 7 * (world.period + 1) ** carries - known
            np.testing.assert_allclose(trace.probability[paid], left[paid], atol=1e-4)


def test_a_pacing_rule_sees_one_period_and_hears_the_error_of_a_late_reward():
    world = replace(WORLDS["late apart"], rules={"periods": 7, "stop": "never"})
    trace = one_run(play(world, policies.compose(oracles.arm_mean(), SpyingRule())))
    left = np.array(world.edges)[world.period + 1] - np.arange(T)
    errors = np.pad(trace.reward_seen - trace.reward_estimate, (world.reward_delay + 1, 0))[:T]
    told = np.column_stack([trace.reward_estimate + errors, left]).cumsum(axis=0)
    assert abs(errors).sum() > 1
    np.testing.assert_allclose(trace.recorded["told"], told, atol=1e-4)


def test_a_built_in_rule_is_charged_an_estimate_and_later_its_error():
    late = envs.delayed(linear_table(), cost=5)
    proportional = policies.pid(oracles.ridge(), kp=1, ki=0)
    trace = one_run(cb.run_trials(late, proportional, T, [1], stop="never", trace=True))
    errors = np.pad(trace.cost_seen - trace.cost_estimate, ((5, 0), (0, 0)))[:T]
    ahead = (trace.cost_estimate + errors - 1 / T).cumsum(axis=0)
    assert abs(errors).sum() > 1
    np.testing.assert_allclose(trace.queue, ahead.clip(0), atol=1e-4)


EVERY_KIND = {
    "auto": lambda env: policies.auto(memory=20),
    "resolving": lambda env: policies.resolving(oracles.arm_mean(), window=8),
    "forecast": lambda env: policies.in_unit_ranges(
        policies.resolving(oracles.exact(), forecast=env)
    ),
    "two_stage": lambda env: policies.square_cbwk(oracles.arm_mean(), two_stage=2, gamma=0),
    "warmup": lambda env: policies.compose(
        oracles.ridge(prior=[1, 0, 0]), **{k: getattr(LAGRANGE, k) for k in PARTS}, warmup=20
    ),
    "paced": lambda env: policies.paced(oracles.logistic(first_refit=16, growth=9)),
    "fixed": lambda env: policies.fixed(1),
    "best_mix": policies.best_mix,
}
LAGRANGE, PARTS = policies.lagrange_cbwlc(oracles.exact()), ("pacing", "selection")


@pytest.mark.parametrize("name", EVERY_KIND)
@pytest.mark.thorough(name=set(EVERY_KIND) - {"auto", "fixed"})
def test_every_kind_of_policy_keeps_to_the_rules_and_below_the_benchmarks(name):
    for seed in range(3):
        world = replace(WORLDS["all"], noise=0.0, seed=seed)
        trials = play(world, EVERY_KIND[name](world.env), 32)
        assert {"arm_available", "within_budget"} <= {*cb.invariants.check(trials)}
        context, action = np.asarray(trials.trace.context), np.asarray(trials.trace.action)
        assert world.masks[world.phase, context, action][action >= 0].all()
        hindsight = cb.hindsight_value(world.env, T, BUDGETS, 32, **world.rules)
        assert (0.3 * hindsight < trials.reward).all() and (
            trials.reward < 1.00001 * hindsight
        ).all()


def test_an_unavailable_arm_flags_the_trial_and_a_round_without_arms_is_skipped():
    @cb.component
    class Blind(Spy):
        def decide(self, problem, state, observation, draws):
            return Decision(jnp.int32(0), state, jnp.zeros(1), jnp.ones(()))

    def run(last):
        rewards, mask = [[1, 2], [np.nan, 1e9], [4, 8]], [[1, 1], [0, 0], [last, 1]]
        env = envs.table(None, rewards, np.ones((3, 2, 1)), order="given", available=mask)
        assert env.spec.ranges[0, 1] == 8
        return cb.run_trials(env, Blind(), 3, [9], trace=True)

    assert run(1).trace.action.tolist() == [[[0, -1, 0]]] and run(1).reward.item() == 5
    assert not run(0).finite.item()
    with pytest.raises(cb.invariants.InvariantError, match="finite"):
        cb.invariants.check(run(0))


@pytest.mark.parametrize(
    ("rules", "paid"),
    [
        ({"stop": "skip"}, "1101100"),
        ({"periods": 2}, "1101100"),
        ({"periods": 3, "stop": "skip"}, "1001011"),
        ({"periods": 3, "carry_over": True}, "1000111"),
    ],
)
def test_stopping_rules_by_hand(rules, paid):
    """With 3 periods, each has 2 to spend and they start in rounds 0, 2 and 4."""
    costs = np.reshape([1, 2, 4, 0, 3, 1, 1], (7, 1, 1))
    trials = cb.run_trials(
        envs.table(None, np.ones((7, 1)), costs, order="given"), GREEDY, 7, [6], trace=True, **rules
    )
    assert "".join(str(a + 1) for a in trials.trace.action.ravel().tolist()) == paid
    assert cb.invariants.check(trials)


def test_whole_budgets_split_exactly(engine):
    env = envs.table(None, [[1.0]], [[[1.0]]])
    budgets = 41 * np.arange(1, 9)  # 1/41 rounds down in float32
    trials = cb.run_trials(env, GREEDY, 9 * 41, budgets, periods=41)
    np.testing.assert_array_equal(trials.rounds[:, 0], budgets)


@pytest.mark.parametrize(("horizon", "periods"), [(10, 10), (70, 30), (2**31 - 1, 10**6)])
def test_period_i_starts_at_the_floor(horizon, periods):
    starts = np.arange(periods + 1) * horizon // periods
    rounds = np.concatenate([starts[:-1], starts[1:] - 1]).astype(np.int32)
    found = jax.jit(period_of, static_argnums=(1, 2))(rounds, horizon, periods)
    np.testing.assert_array_equal(found, np.tile([range(periods), starts[:-1], starts[1:]], 2))


def test_the_invariants_catch_an_overdrawn_period_a_gap_and_an_unavailable_arm():
    trials = play(WORLDS["all"], Spy())
    hidden = replace(trials.trace, available=~trials.trace.available)
    for fault, broken in {
        "within_budget": replace(trials, carry_over=None),
        "nothing_after_stop": replace(trials, stop="strict"),
        "arm_available": replace(trials, trace=hidden),
    }.items():
        with pytest.raises(cb.invariants.InvariantError, match=fault):
            cb.invariants.check(broken)


def contexts(env, n_trials, horizon):
    def one(trial, t):
        return env.row(env.context(None, cb.Draws.for_trial(0, trial).at(t)))

    every = jax.vmap(jax.vmap(one, (None, 0)), (0, None))
    return np.asarray(jax.jit(every)(jnp.arange(n_trials), jnp.arange(horizon)))


def test_orders_and_demand():
    np.testing.assert_array_equal(contexts(WORLDS["given"].env, 2, T), [range(T)] * 2)
    rows = contexts(WORLDS["all"].env, 50, X)
    assert (np.sort(rows) == range(X)).all() and len(np.unique(rows, axis=0)) == 50
    few = envs.table(None, np.ones((5, 1)), np.ones((5, 1, 1)), order="shuffled")
    counts = np.unique(contexts(few, 12_000, 5), axis=0, return_counts=True)[1]
    assert len(counts) == 120 and stats.chisquare(counts).pvalue > 0.001

    world = WORLDS["by round, in phases"]
    shares = np.eye(X)[contexts(world.env, 2000, T)].mean(axis=0)
    assert abs(shares - world.weights).max() < 0.045 and not shares[world.weights < 1e-12].any()


def test_memory_grows_with_the_delay_and_not_the_horizon():
    def size(delay, horizon):
        env = envs.delayed(linear_table(), reward=delay, cost=range(delay + 1))
        return bytes_per_trial(
            checked_job(env, horizon, [1], 1, 0, 0), policies.paced(oracles.ridge())
        )

    assert size(100, 1000) == size(100, 10**8) < size(1000, 10**8) / 5
    assert size(10**6, 100) == size(100, 100)


def test_auto_paces_each_period_and_is_not_thrown_by_late_costs():
    env = envs.table(None, [[0.5, 0.8, 0.9]], [[[0.001], [0.01], [1.0]]], noise=["bernoulli", 0])
    late = envs.delayed(env, reward=50, cost=50)
    trials = cb.run_trials(late, policies.auto(), 3000, [120], 64, periods=3, trace=True)
    assert cb.invariants.check(trials) and trials.rounds.mean() > 2950
    assert (np.reshape(trials.trace.cost_seen, (64, 3, -1)).sum(axis=2).mean(axis=0) > 34).all()
    assert trials.reward.mean() > 0.96 * cb.fluid_value(late, 3000, [120], periods=3).item()


def test_stored_descriptions_hold():
    env = WORLDS["all"].env
    parts = {"env": env, "auto": policies.auto(memory=20), "ridge": oracles.ridge(memory=20)}
    parts["forecast"] = policies.resolving(oracles.exact(), forecast=linear_table())
    pinned = json.loads((Path(__file__).parent / "samples" / "worlds.json").read_text())
    assert described_by_class(with_first_defaults(parts)) == pinned


def table(x=3, a=2, **options):
    return envs.table(None, np.ones((x, a)), np.ones((x, a, 1)), **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: table(order="sorted"), "order must be one of"),
        (lambda: table(order="given", weights=[1, 1, 1]), "weights cannot go with"),
        (lambda: table(weights=[[1, 1, 1], [0, 0, 0]]), r"weights\[1\] must not all be 0"),
        (lambda: table(available=np.ones((2, 3))), r"available must have shape \[3, 2\]"),
        (lambda: table(available=np.full((3, 2), 0.5)), "must be True or False"),
        (lambda: table(available=np.zeros((3, 2))), "must allow some arm"),
        (lambda: cb.run_trials(table(order="shuffled"), GREEDY, 4, [1]), "at most the table's 3"),
        (lambda: cb.fluid_value(table(weights=np.ones((2, 3))), 3, [1]), "cover 2 rounds"),
        (lambda: cb.run_trials(table(), GREEDY, 4, [1], periods=5), "periods must be from 1 to 4"),
        (lambda: envs.phases([table(), table()], [1, 2]), "starts must be 2 rising"),
        (lambda: envs.phases([table(), table()], [0, 0]), "starts must be 2 rising"),
        (lambda: envs.phases([table(), table(a=3)], [0, 2]), "must agree in arms"),
        (lambda: envs.phases([table(), table(x=4)], [0, 2]), "must agree in rows"),
        (lambda: envs.phases([table(arm_names=n) for n in ("ab", "ba")], [0, 2]), "arm_names"),
        (lambda: envs.phases([table(), envs.delayed(table(), cost=1)], [0, 2]), "in delays"),
        (lambda: envs.delayed(table(), reward=-1), "reward must be from 0 to 1000000"),
        (lambda: envs.delayed(table(), cost=[1, 2.5]), "a whole number of rounds"),
        (lambda: envs.delayed(table(), cost=(5, 9)), "a span or two delays"),
        (lambda: envs.delayed(table(), cost=range(10**12)), "must list from 1 to"),
        (lambda: envs.delayed(envs.delayed(table(), cost=1), reward=1), "already has delays"),
        (lambda: policies.auto(memory=0), "memory must be at least 2"),
        (
            lambda: cb.run_trials(envs.linear(n_features=9), policies.auto(memory=2), 9, [1]),
            "too short for 9 features",
        ),
        (
            lambda: cb.run_trials(
                table(), policies.resolving(GREEDY.learner.oracle, forecast=table(a=3)), 9, [1]
            ),
            "the forecast has",
        ),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()
