"""Searching a space with `tune`, on problems whose best point is known."""

import json
import math
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot

import cbwk_jax as cb
from cbwk_jax import oracles, policies
from cbwk_jax.runners.choice import Runner
from cbwk_jax.sweeps import tuning
from experiments.quality import airline

# Arm i earns i/40, and costs the square of that.
LEVELS = np.arange(41) / 40
ENV = cb.envs.table(None, LEVELS[None], LEVELS[None, :, None] ** 2)
QUIET = {"progress": False}


@cb.component
class Plays(cb.types.Policy):
    """It earns this `reward` in each round, on average. A NaN flags the trial."""

    reward: float

    takes_constraints = True

    def init(self, problem, draws):
        return None

    def decide(self, problem, state, seen, draws):
        arm = jnp.clip(40 * self.reward + draws.uniform("arm"), 0, 40).astype(int)
        return cb.types.Decision(arm, self.reward, jnp.zeros(1), 1.0)

    def update(self, *round):
        return None


def hill(x, scale):
    """Its top is at x = 2 and scale = 0.01, and it is NaN beyond x = 3."""
    height = 1 - ((x - 2) / 5) ** 2 - (jnp.log(scale / 0.01) / 8) ** 2
    return Plays(jnp.where(x > 3, jnp.nan, height))


HILL = cb.tune(cb.space(hill, x=(-4, 4), scale=cb.log_range(1e-3, 10)))


def test_it_climbs_past_members_that_fail_and_compiles_once(engine, compilations, capsys):
    fit = HILL.fit(ENV, 50, 99, engine=engine)
    assert fit.choice["x"] == pytest.approx(2, abs=0.3) and 0.006 < fit.choice["scale"] < 0.016
    assert fit.policy.reward == hill(**fit.choice).reward and not fit.on_edge
    history = fit.history
    assert history.index[-1] == 2048 and history.flagged.sum() > 0
    assert history.reward.iloc[0] < 0.8 * 50 < 0.95 * 50 < history.reward.iloc[-1]
    assert "tuning" in capsys.readouterr().err
    with compilations() as seen:
        HILL.fit(ENV, 50, 98, seed=1, engine=engine, **QUIET)
    assert len(seen) == 1  # `make`, in the first generation
    line = cb.plots.learning_curve(fit).lines[0]
    assert line.get_xydata().tolist() == history.reward.reset_index().values.tolist()
    pyplot.close("all")


def network(weights, level):
    distance = ((weights["w"] - np.array([[1, -1], [0.5, 0]])) ** 2).sum() + weights["b"][0] ** 2
    return Plays(level - distance / 8)


def test_a_sweep_stores_trained_weights_and_resumes_without_training(tmp_path, monkeypatch, on_cpu):
    first = {"w": np.zeros((2, 2)), "b": [np.float32(1)]}
    tuned, job = cb.tune(cb.space(network, weights=first, level=(0, 0.9))), (50, [99])
    with pytest.warns(match="chose the edge"):
        results = cb.sweep(
            ENV, {"net": tuned, "one": policies.fixed(1)}, *job, out=tmp_path, **QUIET
        )
    fit, trained = tuned.fit(ENV, 50, 99, **QUIET), json.loads(results.trained[0, 0].item())
    assert trained["weights.w"] == fit.choice["weights"]["w"].tolist() and fit.on_edge == ["level"]
    np.testing.assert_allclose(trained["weights.w"], [[1, -1], [0.5, 0]], atol=0.1)
    assert results.level[0, 0] == fit.choice["level"] > 0.89
    monkeypatch.setattr(tuning, "choices", None)
    with pytest.warns(match="chose the edge"):
        more = cb.sweep(
            ENV, {"net": tuned, "one": policies.fixed(1)}, *job, 3, out=tmp_path, **QUIET
        )
    np.testing.assert_array_equal(more.reward[0], cb.run_trials(ENV, fit.policy, *job, 3).reward)
    wider = cb.tune(cb.space(network, weights=first, level=(0, 1)))
    with pytest.raises(ValueError, match="different experiment"):
        cb.sweep(ENV, {"net": wider, "one": policies.fixed(1)}, *job, out=tmp_path)


def test_it_trains_on_trials_that_no_sweep_reports(monkeypatch, on_cpu):
    def noting(runner, job, n, play=Runner.play):
        played.extend(range(int(job.first_trial), int(job.first_trial) + n))
        return play(runner, job, n)

    played = []
    monkeypatch.setattr(Runner, "play", noting)
    HILL.fit(ENV, 50, 99, **QUIET)
    assert min(played) == 2**31 and len(set(played)) == len(played)


def test_it_stops_just_inside_a_constraint(on_cpu):
    tuned = cb.tune(cb.space(Plays, reward=(0, 1)))
    goal = {"constraints": [cb.at_least("reward", 0.61)], "minimize": "resource 0"}
    fit = tuned.fit(ENV, 50, math.inf, **goal, **QUIET)
    assert cb.run_trials(ENV, fit.policy, 50, [math.inf], 400, **goal).met.item() >= 0.95
    assert fit.choice["reward"] < 0.63 and {*fit.history} == {"spent", "met", "flagged"}


def test_ranks_put_the_constraints_first_and_failures_last():
    gains = np.array([[1, 1], [3, 3], [np.nan, 9], [9, 9], [8, 8], [1, 1]])
    violations = np.array([[0, 0], [0, 0], [0, 0], [0, 2], [0, 1], [0, 0]])[..., None]
    assert tuning.ranks(gains, violations, 0.95).tolist() == [1, 0, 4, 3, 2, 1]


def test_a_grid_fits_too_and_a_hopeless_space_is_an_error():
    fit = cb.tune(cb.grid(hill, x=[0, 2, 4], scale=[0.01])).fit(ENV, 50, 99)
    assert fit.choice == {"x": 2, "scale": 0.01} and fit.history.index.tolist() == [48]
    with pytest.raises(ValueError, match="went non-finite"):
        cb.tune(cb.space(partial(hill, scale=1), x=(4, 5)), n_trials=256).fit(ENV, 50, 99, **QUIET)


def queue_rule(v_scale=1.0, trees=2):
    return policies.aupd(oracles.boosted_trees(n_trees=int(trees)), v_scale=v_scale)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cb.space(queue_rule, v_scale=(0, 1)), "reaches v_scale=0, which is refused"),
        (lambda: cb.space(queue_rule, v_scale=1.0), "v_scale needs a range"),
        (lambda: cb.space(queue_rule, v_scale=(2, 1)), "from low to high"),
        (lambda: cb.space(queue_rule, v_scale="high"), "v_scale must be a number"),
        (lambda: cb.space(queue_rule, trees=(1, 9)), "cannot set a shape"),
        (lambda: cb.space(queue_rule), "needs a parameter"),
        (lambda: cb.space(lambda x: x, x=(0, 1)), "make's result must be like a policy"),
        (lambda: cb.log_range(0, 1), "above 0"),
        (lambda: cb.tune(HILL.grid, n_trials=128), "from 256"),
        (lambda: cb.sweep(ENV, {"a": HILL.grid}, 9, [9]), r"tune\(space\)"),
        (lambda: HILL.fit(ENV, 9, [9, 9]), "one number for each of 1"),
    ],
)
def test_bad_spaces_are_refused_before_any_work(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.thorough
def test_a_study_searches_in_a_market_and_an_agent_takes_the_policy(on_cpu):
    """The rival always bids 4, so the best multiplier bids 5 on the values of 10 alone."""
    rival = cb.Bidder(policies.linear_bid(1), math.inf)
    env = cb.envs.market([[10, 4], [6, 4]], [rival], bids=range(21), rule="first_price")
    tuned = cb.tune(cb.space(policies.linear_bid, multiplier=(0, 1)))
    results = cb.study({"market": env}, {"bid": tuned}, [100], {"B": 200}, 4, periods=2, **QUIET)
    assert 0.5 <= results.multiplier.item() < 0.6
    agent = cb.Agent(tuned.fit(env, 100, 200, periods=2, **QUIET).policy, env.spec, 100, 200)
    assert agent.act([10]).arm == 5


@pytest.mark.thorough
def test_a_trained_rule_passes_the_published_one_for_airline_seats(shared, on_cpu):
    env, horizon, seats = airline.network(shared / "airline" / "rm_200_4_1.2_8.0.txt")
    policy = airline.trained_rule(env, horizon, seats, 0)
    assert cb.run_trials(env, policy, horizon, [seats], 20_000, stop="skip").reward.mean() > 31_200
