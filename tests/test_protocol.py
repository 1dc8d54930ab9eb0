"""There is one protocol: a user's part can do all that a built-in one can."""

import inspect
import itertools
import re
from dataclasses import replace
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbwk_jax as cb
from cbwk_jax import envs, oracles, policies, types
from cbwk_jax.cli.options import ORACLES, POLICIES
from cbwk_jax.engine.job import checked_job
from cbwk_jax.sweeps.experiment import _means_program, _policy_program
from tests.cases import PLAYERS, run
from tests.helpers import TEXTBOOK, arms, linear_table, one_run, shared_table
from tests.own_parts import PassesOnUpdate
from tests.test_agent import FEATURES, OUTCOMES, agent_of, play
from tests.worlds import World


@cb.component
class OwnQueue(policies.Pacing):
    """AUPD's, for equal budgets."""

    def init(self, problem):
        return jnp.zeros_like(problem.budgets)

    def prices(self, problem, queue):
        return queue / (problem.rate * problem.horizon**0.5)

    def update(self, problem, queue, observation, decision, feedback):
        return jnp.maximum(queue + decision.cost_estimate - problem.rate, 0)


@cb.component
class OwnRidge(types.Oracle):
    learns_apart = True

    def init(self, task, draws):
        return jnp.eye(task.n_features), jnp.zeros((task.n_targets, task.n_features))

    def predict(self, task, state, observation):
        x, (inverse, moments) = observation.features, state
        width = 0.3 * jnp.sqrt((x @ inverse * x).sum(axis=1))
        return types.Estimate.around(moments @ inverse @ x.T, width, task.ranges)

    def update(self, task, state, sample):
        x, (inverse, moments) = sample.weight * sample.features, state
        gain = inverse @ x
        inverse -= jnp.outer(gain, gain) / (1 + x @ gain)
        return inverse, moments + jnp.outer(sample.values, x)


@cb.component
class AroundAuto(types.PolicyWrapper):
    pass


COPIES = {
    "aupd": (policies.compose(OwnRidge(), OwnQueue()), policies.aupd(oracles.ridge(**TEXTBOOK))),
    "auto": (AroundAuto(policies.auto()), policies.auto()),
}
ENV = linear_table()
WORLDS = {
    "prompt": (ENV, {}),
    "late rewards": (envs.delayed(ENV, reward=9), {}),
    "late costs": (envs.delayed(ENV, cost=9), {}),
    "periods": (ENV, {"periods": 3}),
}


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("name", COPIES)
@pytest.mark.thorough(world=["late costs", "periods"])
def test_a_copy_gives_the_built_ins_result(name, world):
    env, rules = WORLDS[world]
    options = {"trace": True, "devices": jax.devices()[:1]} | rules
    own, ours = (cb.run_trials(env, x, 70, [12, 25], 4, **options) for x in COPIES[name])
    assert len(np.unique(ours.trace.action)) > 3
    np.testing.assert_array_equal(own.trace.action, ours.trace.action)
    np.testing.assert_allclose(own.curve.prices, ours.curve.prices, atol=1e-4)


@pytest.mark.parametrize("name", COPIES)
@pytest.mark.thorough(name=["auto"])
def test_a_copy_makes_the_built_ins_choices_in_an_agent_that_starts_from_past_data(name):
    past = FEATURES, np.arange(30) % 4, *np.split(OUTCOMES[range(30), np.arange(30) % 4], [1], 1)
    past = *past[:2], past[2][:, 0], past[3]
    own, ours = (play(agent_of(x, 20, past=past), 70, lag=2) for x in COPIES[name])
    assert own == ours != play(agent_of(COPIES[name][1], 20), 70, lag=2)


def test_a_wrapper_that_passes_on_update_alone_still_learns():
    own, ours = run(ENV, PassesOnUpdate(PLAYERS["paced"])), run(ENV, PLAYERS["paced"])
    np.testing.assert_array_equal(own.trace.action, ours.trace.action)


PROTOCOLS = types.Policy, types.Oracle, types.Environment, policies.Pacing, policies.Selection


def hooks(protocol):
    own = {name for name in vars(protocol) if not name.startswith("_")}
    return own | {"spec"} if protocol is types.Environment else own


def test_the_manual_names_every_hook():
    text = (Path(__file__).parents[1] / "docs/reference/protocols.md").read_text()
    named = set(re.findall(r"`(\w+)", text))
    assert {name for protocol in PROTOCOLS for name in hooks(protocol)} - named == set()


def opaque_class(protocol):
    """It shows the protocol's hooks of a part, and neither its class nor anything else."""

    def passing_on(name):
        if inspect.isfunction(getattr(protocol, name, None)):
            return lambda self, *args: getattr(self.part, name)(*args)
        return property(lambda self: getattr(self.part, name))

    members = {name: passing_on(name) for name in hooks(protocol) - {"forget", "react"}}
    return cb.component(
        type("Opaque", (protocol,), members | {"__annotations__": {"part": object}})
    )


OPAQUE = {protocol: opaque_class(protocol) for protocol in PROTOCOLS}


def opaque(part):
    """With the oracles and rules inside it made opaque too."""
    inner = tuple(PROTOCOLS[1:])
    hidden = jax.tree.map(
        lambda x: (
            OPAQUE[next(p for p in inner if isinstance(x, p))](x) if isinstance(x, inner) else x
        ),
        part,
        is_leaf=lambda x: isinstance(x, inner),
    )
    return OPAQUE[types.Policy](hidden) if isinstance(part, types.Policy) else hidden


BUSY = World("given", starts=(0, 20), masked=True, reward_delay=4, cost_delay=range(3)).env
MASKED = World(by_round=True, masked=True).env
LEARNERS = [
    x.learner.oracle
    for name, x in PLAYERS.items()
    if name in (*ORACLES, "self_normalised", "prior")
]
HIDDEN = {
    name: (BUSY if name == "aupd" else WORLDS["late rewards"][0], getattr(policies, name)(oracle))
    for name, oracle in zip(
        (x for x in POLICIES if x != "auto"), itertools.cycle(LEARNERS), strict=False
    )
}
HIDDEN |= {
    name: (WORLDS["late rewards"][0], PLAYERS[name]) for name in ("auto", "fixed", "in_unit_ranges")
}
HIDDEN |= {
    "shared": (envs.delayed(shared_table(), reward=3), policies.paced(oracles.ridge(memory=9))),
    "forecast": (MASKED, policies.resolving(oracles.exact(), forecast=MASKED)),
    "best_mix": (MASKED, policies.best_mix(MASKED)),
}


@pytest.mark.parametrize("name", HIDDEN)
@pytest.mark.thorough(name=set(HIDDEN) - {"aupd", "auto", "fixed", "best_mix"})
def test_built_in_parts_use_no_other_hook(name):
    """Hiding all else leaves the trace of a run as it is, so nothing has to be compiled."""
    env, policy = HIDDEN[name]
    job = checked_job(env, 60, [9], 1, 0, 0, periods=2)
    hidden = replace(job, env=opaque(env))

    def traces(job, policy):
        return _policy_program(job, policy, "skip"), name == "aupd" and _means_program(job, "fluid")

    assert traces(hidden, opaque(policy)) == traces(job, policy)


@cb.component
class Shifts(types.Environment):
    """Arm 0 is available in context 1 alone, which comes from round 6 on."""

    spec = types.Spec(np.array([[0.0, 2], [0, 1]]), 2, 0, restricts_arms=True)

    def context(self, instance, draws):
        return (draws.round >= 6) * (draws.uniform("context") < 0.5).astype(int)

    def features(self, instance, context):
        return jnp.zeros((2, 0))

    def mean(self, instance, context, arm):
        return jnp.stack([2.0 - arm, 0.1])

    def available_arms(self, instance, context):
        return jnp.stack([context == 1, True])

    def demand_by_round(self, instance, draws, start, end):
        weights = jnp.where(jnp.arange(start, end)[:, None] < 6, jnp.array([1.0, 0]), 0.5)
        return [types.Demand(start, end, self, instance, jnp.arange(2), weights)]


def test_a_users_world_restricts_arms_and_changes_its_demand():
    trials = cb.run_trials(Shifts(), policies.greedy(oracles.exact()), 10, [9], 400, trace=True)
    assert "arm_available" in cb.invariants.check(trials)
    assert cb.fluid_value(Shifts(), 10, [9]).item() == pytest.approx(6 + 4 * 1.5, rel=1e-4)
    assert trials.reward.mean() == pytest.approx(12, abs=0.2)
    unmarked = cb.component(
        type("Unmarked", (Shifts,), {"spec": types.Spec(np.ones((2, 2)), 2, 0)})
    )
    with pytest.raises(ValueError, match="only counts if its spec has restricts_arms"):
        cb.run_trials(unmarked(), policies.fixed(0), 10, [9])


@cb.component
class Counts(types.Oracle):
    """Its mean is the weight of its examples."""

    def init(self, task, draws):
        return jnp.zeros(())

    def predict(self, task, state, observation):
        return types.Estimate(*[jnp.full((task.n_targets, task.n_arms), state)] * 3)

    def update(self, task, state, sample):
        return state + sample.weight

    def forget(self, task, state, kept, round):
        return kept * state


def test_a_users_oracle_forgets_in_every_round_whichever_arm_is_played():
    policy = policies.uniform(oracles.forgetting(Counts(), memory=4))
    trace = one_run(cb.run_trials(arms([0.1, 0.2], [0, 0]), policy, 20, [9], trace=True))
    t = np.arange(20)
    weights = (
        (trace.action[:, None] == trace.action) * (t[:, None] > t) * 0.75 ** (t[:, None] - t - 1)
    )
    np.testing.assert_allclose(trace.reward_estimate, weights.sum(axis=1), rtol=1e-5)


@cb.component
class Planning(OwnQueue):
    """Its state is what it was last given to plan with."""

    def init(self, problem):
        return jnp.zeros(3)

    def prices(self, problem, state):
        return jnp.zeros(1)

    def update(self, problem, state, *round):
        return state

    def replan(self, problem, state, budget):
        return jnp.stack([budget.remaining[0], budget.change[0], problem.rounds_left(budget.round)])

    def recorded(self, problem, state):
        return {"plan": state, "left": state[0]}


PLANNING, STEADY = policies.compose(oracles.arm_mean(), Planning()), arms([1], [0.5])


def test_a_users_rule_plans_again_in_each_period_and_records_it(engine):
    trials = cb.run_trials(STEADY, PLANNING, 9, [6], periods=3, carry_over=True, trace=True)
    plans = np.repeat([[0, 0, 0], [2.5, 1, 3], [3, 1, 3]], 3, axis=0)
    np.testing.assert_array_equal(trials.trace.recorded["plan"][0, 0], plans)
    np.testing.assert_array_equal(trials.curve.recorded["left"][0, 0], plans[:, 0])


def test_an_agent_tells_a_users_rule_of_a_refill_through_a_wrapper():
    agent = cb.Agent(types.PolicyWrapper(PLANNING), STEADY.spec, 9, 6)
    agent.learn(agent.act().id, 1, 0.5)
    agent.refill(8, horizon=4)
    agent.act()
    np.testing.assert_allclose(agent._rounds.compiled.agent.state.pace, [8, 3, 4])


def test_a_study_keeps_the_mean_of_what_is_recorded(tmp_path):
    both, rules = (
        {"plans": PLANNING, "fixed": policies.fixed(0)},
        {"periods": 3, "carry_over": True},
    )
    cb.study({"e": STEADY}, both, [9], {"b": 6}, 2, out=tmp_path, regret=False, **rules)
    results = cb.load(tmp_path).squeeze().sel(round=5)
    np.testing.assert_array_equal(results.recorded_plan, [[2.5, 1, 3], [np.nan] * 3])
    np.testing.assert_array_equal(results.recorded_left_std, [0, np.nan])


@pytest.mark.parametrize(
    ("base", "names"),
    [(types.Policy, ["update", "learn"]), (types.Policy, ["advance"]), (AroundAuto, ["update"])],
)
def test_a_method_that_would_never_be_called_is_refused(base, names):
    with pytest.raises(TypeError, match="either with update.* or with both advance"):
        type("Mine", (base,), dict.fromkeys(names, lambda *_: None))


@pytest.mark.parametrize("rules", [{}, {"stop": "skip", "periods": 3}], ids=str)
def test_stepping_by_hand_gives_the_trace_of_run_trials(rules):
    policy, game = PLAYERS["aupd"], cb.simulator(ENV, 70, [8, 12], **rules)

    def by_hand(trial):
        def one_round(carry, _):
            observation, state, own = carry
            decision = policy.decide(game.problem, own, observation, state.draws)
            after, state, reward, done, row = game.step(state, decision.arm)
            feedback = types.Feedback(reward, row.cost_seen)
            updated = policy.update(game.problem, own, observation, decision, feedback)
            own = jax.tree.map(lambda a, b: jnp.where(row.action >= 0, a, b), updated, own)
            return (after, state, own), (row.action, reward, done)

        observation, state = game.reset(0, trial)
        first = observation, state, policy.init(game.problem, state.inputs.draws)
        (_, state, _), rows = jax.lax.scan(one_round, first, length=75)
        return state.reward, state.spent, *rows

    reward, spent, actions, seen, done = jax.jit(jax.vmap(by_hand))(jnp.arange(4))
    trials = jax.tree.map(np.asarray, run(ENV, policy, **rules))
    np.testing.assert_array_equal(actions[:, :70], trials.trace.action[0])
    theirs = trials.reward[0], trials.spent[0], trials.trace.reward_seen[0]
    chex.assert_trees_all_close((reward, spent, seen[:, :70]), theirs, atol=1e-5)
    assert (actions[:, 70:] == -1).all() and done[:, 69:].all() and not done[:, 0].any()


def test_an_adversary_picks_the_next_context_and_a_bad_arm_is_flagged():
    game = cb.simulator(envs.table(None, [[1.0], [2.0], [3.0]], np.ones((3, 1, 1))), 9, 99)
    state, rewards = game.reset()[1], []
    for row in (2, 0, 1, 1):
        observation, state, reward, *_ = game.step(state, 0, next_context=row)
        rewards.append(reward.item())
    assert rewards[1:] == [3, 1, 2] and observation.row == 1
    _, state, reward, done, _ = game.step(state, 1)
    assert done and np.isnan([reward, state.reward]).all()
    with pytest.raises(ValueError, match="cannot play a delayed env"):
        cb.simulator(WORLDS["late costs"][0], 9, 9)


@cb.component
class Insistent(types.Policy):
    """It plays arm 0, and adds up the refusals and their costs."""

    def init(self, problem, draws):
        return jnp.zeros(2)

    def decide(self, problem, state, observation, draws):
        return types.Decision(0, 0.0, jnp.zeros(1), 1.0)

    def advance(self, problem, state, observation, decision, feedback):
        refusal = feedback.refusal
        return state + (jnp.append(refusal.occurred, refusal.cost) if refusal else 0), None

    def learn(self, problem, state, sample):
        return state

    def recorded(self, problem, state):
        return {"refused": state}


@pytest.mark.parametrize(("stop", "delay", "refusals"), [("skip", 0, 3), ("strict", 2, 1)])
def test_a_policy_hears_what_a_refused_round_would_have_cost(stop, delay, refusals):
    """A period of five rounds pays for two. Under the strict stop, one refusal ends it."""
    env = envs.delayed(envs.table(None, [[1.0]], [[[4.0]]]), cost=delay)
    policy = policies.in_unit_ranges(Insistent())
    trials = cb.run_trials(env, policy, 10, [20], stop=stop, periods=2, trace=True)
    assert trials.trace.recorded["refused"][0, 0, 5].tolist() == [refusals, refusals]
