"""`check_component` names what is wrong with a user's part."""

import jax
import jax.numpy as jnp
import pytest

import cbwk_jax as cb
from cbwk_jax.types import Decision, Environment, Estimate, Oracle, Policy, Spec


@cb.component
class Counting(cb.policies.Pacing):
    step: float = 1.0

    def init(self, problem):
        return {"n": jnp.zeros(2)}

    def prices(self, problem, state):
        return state["n"]

    def update(self, problem, state, observation, decision, feedback):
        return {"n": state["n"] + self.step}


@cb.component
class Flat(Oracle):
    def init(self, task, draws):
        return None

    def predict(self, task, state, observation):
        return Estimate(*[jnp.zeros((task.n_targets, task.n_arms))] * 3)

    def update(self, task, state, sample):
        return None


@cb.component
class First(Policy):
    def init(self, problem, draws):
        return None

    def decide(self, problem, state, observation, draws):
        return Decision(0, 0.0, jnp.zeros(2), 1.0)

    def update(self, *round):
        return None


@cb.component
class World(Environment):
    @property
    def spec(self):
        return Spec(jnp.array([[0.0, 1]] * 3), 5, 4, True)

    def context(self, instance, draws):
        return None

    def features(self, instance, context):
        return jnp.ones((5, 4))

    def mean(self, instance, context, arm):
        return jnp.ones(3)


def with_method(cls, name, method):
    return cb.component(type("Mine", (cls,), {name: method}))()


@pytest.mark.parametrize(
    ("cls", "name", "method", "message"),
    [
        (
            Counting,
            "prices",
            lambda *_: 1.0,
            r"At the start, Mine.prices: .* \[resources\].* shape \(\) but expected \(2",
        ),
        (
            Counting,
            "update",
            lambda *_: None,
            "In round 0, Mine.update: its result must be a state like",
        ),
        (
            Counting,
            "update",
            lambda *_: {"n": jnp.zeros(3)},
            r"must keep its shapes.*'n'.*\(2,\) != \(3,\)",
        ),
        (Counting, "update", lambda *_: {"n": jnp.zeros(2, int)}, "must keep its dtypes.*int32"),
        (Counting, "replan", lambda *_: None, "In a new plan, Mine.replan: .* a state like"),
        (Counting, "recorded", lambda *_: 1.0, "Mine.recorded: .* of type dict"),
        (
            Counting,
            "prices",
            lambda _, p, s: jnp.sqrt(jnp.array([9, 2.5]) - s["n"]),
            r"In round 2, Mine.prices: its result\[1\] is NaN",
        ),
        (
            Counting,
            "prices",
            lambda self, p, s: s["n"] if self.step > 0 else None,
            "Traced, .* Mine.prices: it raised TracerBool",
        ),
        (
            Flat,
            "predict",
            lambda *_: Estimate(*[jnp.zeros((5, 3))] * 3),
            r"its mean must have the shape \[targets, arms\].*\(5, 3\) but expected \(3, 5\)",
        ),
        (
            First,
            "decide",
            lambda *_: Decision(6, 0.0, jnp.zeros(2), 1.0),
            "Mine.decide: its arm must be .* 0 to 5, got 6",
        ),
        (cb.policies.Selection, "choose", lambda *_: 0, "Mine.choose: its result must be a pair"),
        (World, "features", lambda *_: jnp.ones(4), r"Mine.features: .* \(5, 4\)"),
        (World, "support", lambda *_: (jnp.arange(2), jnp.ones(2)), "must sum to 1, got 2"),
    ],
)
def test_a_fault_names_the_round_and_the_method(cls, name, method, message):
    with pytest.raises(ValueError, match=message):
        cb.check_component(with_method(cls, name, method), env=World())


def test_a_valid_part_passes_and_hears_which_engine_takes_it(capsys):
    for part in (Counting(), Flat(), First(), World()):
        said = cb.check_component(part, env=World(), rounds=2)
        assert said == f"{type(part).__name__} passed 2 rounds, and the kernel takes it"
    assert capsys.readouterr().out.startswith("Counting: playing 2 rounds eagerly\nCounting: tr")

    def noisy(self, problem, state):
        jax.debug.print("{}", state["n"])
        return state["n"]

    assert "slower scan: " in cb.check_component(
        with_method(Counting, "prices", noisy), env=World()
    )
    with pytest.raises(TypeError, match="part must be like an instance"):
        cb.check_component(Counting, env=World())


@cb.component
class Coins(World):
    """One of ten contexts sets the chance of every outcome."""

    def context(self, instance, draws):
        return draws.integers("context", 10)

    def mean(self, instance, context, arm):
        return jnp.full(3, (context + 0.5) / 10)

    def noise(self, draws):
        return draws.uniform("noise", (3,))

    def observe(self, mean, arm, noise):
        return (noise < mean).astype(float)

    def support(self, instance):
        return jnp.arange(10), jnp.full(10, 0.1)


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("observe", lambda _, mean, arm, noise: mean + 0.1 * noise, "observe: arm 0's reward av"),
        ("observe", lambda _, mean, arm, noise: (mean + noise - 0.5).clip(0, 1), "observe: "),
        ("support", lambda *_: (jnp.arange(5), jnp.full(5, 0.2)), "support: .* averages 0.25 "),
        ("support", lambda *_: (jnp.array([4, 5]), jnp.full(2, 0.5)), "support: .* deviation"),
        ("mean", lambda _, i, context, arm: jnp.full(3, context / 8), "is 1.125, outside spec.r"),
    ],
)
def test_a_world_whose_draws_contradict_what_it_states_is_refused(name, method, message):
    with pytest.raises(ValueError, match=f"In trial 0, Mine.*{message}"):
        cb.check_component(with_method(Coins, name, method), rounds=1)


@pytest.mark.thorough(name=["rideshare", "pricing", "linear"])
@pytest.mark.parametrize("name", ["coins", "rideshare", "pricing", "linear"])
def test_a_world_whose_draws_agree_passes(name):
    assert "passed" in cb.check_component(getattr(cb.envs, name, Coins)(), rounds=1)


@cb.component
class StartsFromAQueue(Counting):
    def queue_law(self, problem):
        return cb.types.QueueLaw(jnp.ones(2), problem.rate, jnp.zeros(2))


def test_a_queue_laws_start_must_be_a_round():
    with pytest.raises(ValueError, match="start is the round from which it holds"):
        cb.check_component(StartsFromAQueue(), progress=False)
