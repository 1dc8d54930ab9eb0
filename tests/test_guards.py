"""No wrong number comes from a faulty kernel, from stale code or from a derivative."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cbwk_jax as cb
from cbwk_jax import oracles, policies
from cbwk_jax.kernel.cpu import native
from cbwk_jax.kernel.lowering import primitives
from cbwk_jax.runners.cpu import verification
from cbwk_jax.types import Environment, Estimate, Oracle, Spec
from tests.helpers import arms

pytestmark = pytest.mark.usefixtures("on_cpu")
THREE = cb.envs.table(None, [[1.0]], [[[0.1, 0.1, 0.1]]])


def pacing(prices):
    """A new class each time, so that nothing compiled is shared."""

    @cb.component
    class Own(policies.Pacing):
        def init(self, problem):
            return jnp.zeros_like(problem.budgets)

        def prices(self, problem, state):
            return state

        def update(self, problem, state, observation, decision, feedback):
            return jnp.zeros_like(state) + prices(observation.round)

    return policies.compose(oracles.exact(), Own())


def counted(t):
    count = jax.vmap(lambda n: lax.fori_loop(0, n, lambda i, v: v + 1.0, 0.0))
    return count(t + jnp.array([1, 5, 0]))


def first_prices(policy, **options):
    trials = cb.run_trials(THREE, policy, 9, [9], **options)
    return trials.engine, trials.curve.prices[0, 0, 0].tolist()


def test_a_loop_under_vmap_in_a_pacing_rule(compared_with_jax):
    assert first_prices(pacing(counted)) == ("kernel", [1, 5, 0])


@cb.component
class Halving(Oracle):
    """It counts how often each arm's number of plays can be halved."""

    with_shared_context = "split"

    def init(self, task, draws):
        return jnp.zeros(())

    def predict(self, task, state, observation):
        _, n = lax.while_loop(lambda c: c[0] >= 1, lambda c: (c[0] / 2, c[1] + 1), (state, 0.0))
        return Estimate(*[jnp.full((task.n_targets, task.n_arms), -n)] * 3)

    def update(self, task, state, sample):
        return state + sample.weight


def test_a_loop_in_an_oracle_that_the_engine_maps_over_the_arms():
    trials = cb.run_trials(arms([1] * 5, [0] * 5), policies.greedy(Halving()), 22, [9])
    assert trials.engine == "kernel" and trials.pulls[0, 0].tolist() == [6, 4, 4, 4, 4]


def test_a_miscompiled_round_is_caught_once_and_the_verdict_kept(monkeypatch, compared_with_jax):
    checks, check = [], verification._disputed_share
    monkeypatch.setattr(verification, "_disputed_share", lambda *x: checks.append(1) or check(*x))
    monkeypatch.setitem(primitives.RULES, "sin", primitives.RULES["cos"])
    with pytest.warns(UserWarning, match="differs from JAX in 100%"):
        assert first_prices(pacing(jnp.sin)) == ("scan", [0, 0, 0])
    with pytest.raises(ValueError, match="differs from JAX"):
        jax.jit(lambda seed: first_prices(pacing(jnp.sin), seed=seed, engine="kernel"))(0)
    assert first_prices(policies.fixed(0))[0] == "kernel" and len(checks) == 1


@pytest.mark.parametrize("step", ["lowering", "linking"])
def test_a_compiler_that_fails_sends_auto_to_the_scan(step, monkeypatch):
    def fail(*args, **named):
        raise IndexError("planted")

    if step == "lowering":
        monkeypatch.setitem(primitives.RULES, "cos", fail)
    else:
        monkeypatch.setattr(native, "load", fail)
    policy = pacing(jnp.cos)
    with pytest.warns(UserWarning, match="failed with IndexError"):
        assert first_prices(policy) == ("scan", [1, 1, 1])
    with pytest.raises(ValueError, match="planted"):
        first_prices(policy, engine="kernel")


PRICE, SETTINGS = 1.0, types.SimpleNamespace(reward=1.0)


@jax.jit
def price(t):
    return PRICE


@cb.component
class Reading(Environment):
    spec = Spec(np.array([[0.0, 9], [0, 1]]), 1, 0)

    def context(self, instance, draws):
        return jnp.int32(0)

    def features(self, instance, context):
        return jnp.zeros((1, 0))

    def mean(self, instance, context, arm):
        return jnp.array([SETTINGS.reward, 0.1])

    def support(self, instance):
        return jnp.zeros(1, int), jnp.ones(1)


def test_a_value_that_was_changed_is_played_and_stored(tmp_path, monkeypatch, compilations):
    """One is read through a jitted helper, and the other from an object of a library's."""
    policy = pacing(price)

    def played():
        trials = cb.run_trials(Reading(), policy, 4, [9])
        return trials.curve.prices.max(), trials.reward.item()

    assert played() == (1, 4) and cb.fluid_value(Reading(), 4, [9]) == pytest.approx(4)
    with compilations() as seen:
        assert played() == (1, 4) and not seen
    monkeypatch.setitem(globals(), "PRICE", 2.0)
    cb.sweep(Reading(), {"p": policy}, 4, [9], out=tmp_path, regret=False, progress=False)
    assert cb.load(tmp_path).curve_prices.max() == 2
    monkeypatch.setattr(SETTINGS, "reward", 3.0)
    assert played() == (2, 12) and cb.fluid_value(Reading(), 4, [9]) == pytest.approx(12)


def test_a_new_agent_plays_the_value_that_was_changed():
    settings = types.SimpleNamespace(arm=0)

    @cb.component
    class Chosen(cb.types.Policy):
        def init(self, problem, draws):
            return None

        def decide(self, problem, state, observation, draws):
            return cb.types.Decision(settings.arm, 0.0, jnp.zeros(1), 1.0)

        def update(self, *round):
            return None

    for settings.arm in (0, 1):
        assert cb.Agent(Chosen(), arms([1, 1], [1, 1]).spec, 9, [9]).act().arm == settings.arm


def by_parameter(x):
    return cb.run_trials(THREE, policies.aupd(oracles.exact(), v_scale=x), 9, [9]).reward.sum()


def by_budget(x):
    return cb.run_trials(THREE, policies.fixed(0), 9, x[None]).reward.sum()


def by_closure(x):
    return cb.run_trials(THREE, pacing(lambda t: x), 9, [9]).reward.sum()


@pytest.mark.parametrize("reward", [by_parameter, by_budget, by_closure])
def test_a_derivative_that_would_be_a_silent_zero_raises(reward):
    for derivative in (jax.grad(reward), jax.jacfwd(reward), jax.grad(jax.jit(reward))):
        with pytest.raises(TypeError, match="no derivative .* step function"):
            derivative(jnp.float32(1))


@pytest.mark.thorough
def test_the_engine_named_is_the_one_that_ran():
    def play(reward):
        env = cb.envs.table([[[1.0]]], reward[None, None], [[[1.0]]])
        return cb.run_trials(env, policies.fixed(0), 10, [4], devices=jax.devices()[:1])

    half, jitted = jnp.float32(0.5), jax.jit(play)
    assert jitted(half).engine == "kernel"
    assert jax.export.export(jitted)(half).call(half).engine == "scan"
    assert jax.jvp(jitted, [half], [half])[0].engine == "scan"
