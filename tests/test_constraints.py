"""Floors, caps and ratios: in runs, sweeps, tables, agents and logs."""

import argparse
import json
import math
import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot

import cbwk_jax as cb
from cbwk_jax import cli, oracles, policies
from cbwk_jax.sweeps.tuning import best_within
from tests.helpers import arms

SAMPLES = Path(__file__).parent / "samples"
ENV = arms([0.5, 0.75, 1.0], [1, 2, 8], resource_names=["usd"], arm_names=["low", "mid", "top"])
NOISY = arms([0.5, 0.75, 1.0], [1, 2, 8], resource_names=["usd"], noise=[0.2, 0.1])
FLOOR = {"constraints": [cb.at_least("reward", 0.625)], "minimize": "usd"}
BOTH = [cb.at_least("reward", 0.625), cb.at_most("usd", 2.5, per="reward")]


def g(reward, cost):
    return np.stack([0.625 - reward, cost - 2.5 * reward], axis=-1)


def test_violations_count_unplayed_rounds_and_never_stop_a_run(engine):
    trials = cb.run_trials(ENV, policies.fixed(1), 8, [math.inf, 12, 0], constraints=BOTH)
    assert trials.rounds.ravel().tolist() == [8, 6, 0]
    assert trials.violation[:, 0].tolist() == [[0, 1], [0.5, 0.75], [5, 0]]
    assert trials.met.tolist() == [[1, 0], [0, 0], [0, 1]]
    assert trials.curve.violation[2, 0, :, 0].tolist() == [0.625 * t for t in range(1, 9)]


def test_a_bound_that_is_met_exactly_is_met():
    env = arms([0.7], [2.1], resource_names=["usd"])
    bounds = [cb.at_least("reward", 0.7), cb.at_most("usd", 2.1)]
    bounds += [ratio("usd", 3, per="reward") for ratio in (cb.at_least, cb.at_most)]
    trials = cb.run_trials(env, policies.fixed(0), 3559, [math.inf], constraints=bounds)
    assert not trials.curve.violation.any()


@pytest.mark.parametrize("carry_over", [False, True])
@pytest.mark.thorough(carry_over=[True])
@pytest.mark.thorough(engine=["scan"])
def test_numpy_replays_the_queues_the_choices_and_the_violations(engine, carry_over):
    policy = policies.pgd(oracles.exact(), step=0.5, margin=[0, 0.01, 0])
    options = {"periods": 3, "carry_over": carry_over, "trace": True, "minimize": "usd"}
    trials = cb.run_trials(NOISY, policy, 61, [64, math.inf], 3, constraints=BOTH, **options)
    trace, (rewards, costs) = trials.trace, np.array([[0.5, 0.75, 1], [1, 2, 8]])
    for budget, rate in enumerate([64 / 61, math.inf]):
        for trial in range(3):
            queue, targets = np.zeros(3), [rate, -0.01, 0]
            for t, arm in enumerate(trace.action[budget, trial].tolist()):
                if arm >= 0:
                    scores = -costs - 0.5 * np.c_[costs, g(rewards, costs)] @ queue
                    assert scores[arm] > scores.max() - 1e-4
                    seen = (
                        x[budget, trial, t].item() for x in (trace.reward_seen, trace.cost_seen)
                    )
                    queue = np.maximum(queue + np.r_[costs[arm], g(*seen)] - targets, 0)
                np.testing.assert_allclose(trace.queue[budget, trial, t], queue, atol=1e-4)
    each = g(np.asarray(trace.reward_seen, float), np.asarray(trace.cost_seen[..., 0], float))
    sums = np.array([each[:, :, a:b].sum(axis=2) for a, b in pairwise([0, 20, 40, 61])])
    expected = sums.cumsum(axis=0).clip(0).max(axis=0) if carry_over else sums.clip(0).sum(axis=0)
    np.testing.assert_allclose(trials.violation, expected, atol=1e-4)
    assert expected.any() and ((trace.action < 0).any() or carry_over) and trace.queue[..., 1].any()

    assert {"violation_matches_outcomes", "queue_recursion"} <= {*cb.invariants.check(trials)}
    with pytest.raises(cb.invariants.InvariantError, match="violation_matches_outcomes"):
        cb.invariants.check(replace(trials, violation=trials.violation + 0.01))
    wrong = replace(trace, queue=trace.queue.at[1, 0, 5, 1].add(0.01))
    with pytest.raises(cb.invariants.InvariantError, match="round 5"):
        cb.invariants.check(replace(trials, trace=wrong))


@cb.component
class SeesSlack(cb.types.Policy):
    """It plays the middle arm, and records the slack that it was last shown."""

    takes_constraints = True

    def init(self, problem, draws):
        return jnp.zeros(2)

    def decide(self, problem, state, observation, draws):
        return cb.types.Decision(jnp.int32(1), jnp.ones(()), jnp.full(1, 3.0), jnp.ones(()))

    def advance(self, problem, state, observation, decision, feedback):
        return observation.slack, None

    def learn(self, problem, state, sample):
        return state

    def recorded(self, problem, state):
        return {"slack": state}


def test_slack_holds_estimates_until_late_outcomes_arrive():
    late = cb.envs.delayed(ENV, reward=2, cost=1)
    trials = cb.run_trials(late, SeesSlack(), 6, [99], constraints=BOTH, trace=True)
    rewards, costs = np.array([[0, 1, 2, 3, 3.75, 4.5], [0, 3, 5, 7, 9, 11]])
    expected = np.c_[rewards - 0.625 * np.arange(6), 2.5 * rewards - costs]
    np.testing.assert_allclose(trials.trace.recorded["slack"][0, 0], expected)


@cb.component
class Relative(policies.Pacing):
    """A user's rule that knows nothing of constraints, and divides by its budgets."""

    def init(self, problem):
        return jnp.zeros_like(problem.budgets)

    def prices(self, problem, state):
        return state / problem.rate

    def update(self, problem, state, observation, decision, feedback):
        target = observation.remaining / problem.rounds_left(observation.round)
        return jnp.maximum(state + 0.2 * (feedback.cost - target) / problem.rate, 0)


TAKERS = {
    "auto": (policies.auto(), 1.2),
    "aupd": (policies.aupd(oracles.exact()), 1.2),
    "pgd": (policies.pgd(oracles.bayes()), 1.2),
    "lagrange_cbwlc": (policies.lagrange_cbwlc(oracles.exact()), 1.5),
    "resolving": (policies.resolving(oracles.exact(), window=4), 1.1),
    "own": (policies.compose(oracles.exact(), Relative()), 1.1),
    "best_mix": (policies.best_mix(NOISY), 1.02),
}


@pytest.mark.parametrize("name", TAKERS)
@pytest.mark.thorough(name=["pgd", "best_mix", "resolving", "own"])
def test_policies_come_near_the_floor_and_the_least_cost(name):
    """Half of the rounds on each of the first two arms meets the floor, for 1.5 a round."""
    policy, most = TAKERS[name]
    trials = cb.run_trials(NOISY, policy, 2000, [math.inf], 32, **FLOOR)
    assert trials.violation.mean() < 2000 * 0.005 and trials.spent.mean() < 2000 * 1.5 * most
    assert name != "auto" or trials.met >= 0.95


def test_a_first_outcome_on_the_bound_does_not_send_autos_price_up():
    """The right price is at most (8 − 2)/(1 − 0.75). Some trials begin with the middle arm."""
    floor = {"constraints": [cb.at_least("reward", 0.75)], "minimize": "usd"}
    quiet = arms([0.5, 0.75, 1.0], [1, 2, 8], resource_names=["usd"], noise=[0, 0.1])
    trials = cb.run_trials(quiet, policies.auto(), 2000, [math.inf], 32, **floor)
    assert trials.curve.prices[0, :, 0, 1].max() < 10 * 24 and trials.met == 1


@pytest.mark.thorough
def test_auto_meets_the_routing_floors_for_less_than_the_tuned_queue_rule(shared):
    columns = {"context": "prompt", "arm": "model", "reward": "quality", "costs": "cost_usd"}
    frame = pd.read_csv(shared / "llm-routing.csv")
    env = cb.envs.from_frame(frame, **columns, features=["task"], order="shuffled")
    for floor, dollars in [(0.85, 0.274), (0.88, 0.393), (0.9, 0.472)]:
        stated = {"constraints": [cb.at_least("reward", floor)], "minimize": "cost_usd"}
        trials = cb.run_trials(env, policies.auto(), 3559, [math.inf], 64, **stated)
        assert trials.met >= 0.95 and trials.spent.mean() < dollars * 3.559


def test_a_budget_of_zero_leaves_the_free_arms_and_an_infinite_one_is_no_limit():
    env = arms([0.25, 0.6, 1.0], [0, 0.5, 1], noise=[0.1, 0])
    trials = cb.run_trials(env, policies.auto(), 200, [0, math.inf], 4, stop="skip", trace=True)
    assert not trials.spent[0].any() and (trials.reward[0] > 0.25 * 190).all()
    assert (trials.reward[1] > 190).all() and "within_budget" in cb.invariants.check(trials)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"policy": policies.paced(oracles.ridge())}, "policy cannot take constraints. auto,"),
        ({"policy": policies.square_cbwk(oracles.ridge())}, "cannot take constraints"),
        ({"policy": policies.resolving(oracles.exact(), forecast=ENV)}, "cannot take"),
        ({"constraints": [cb.at_least("quality", 1)]}, "one of reward, usd, got 'quality'"),
        ({"constraints": [BOTH[0], cb.at_least("reward", 0.7)]}, "keep the tighter one"),
        ({"constraints": {"reward": 0.9}}, "must be a list like"),
        ({"constraints": []}, "minimize needs a constraint"),
        ({"minimize": "reward"}, "minimize must be one of usd"),
        ({"budgets": [math.nan]}, "must be finite"),
        ({"budgets": [1e-60]}, "must be 0 or above 0 in float32"),
    ],
)
def test_what_cannot_be_played_is_refused(change, message):
    given = {"env": ENV, "policy": policies.auto(), "horizon": 9, "budgets": [9]} | FLOOR
    with pytest.raises((ValueError, TypeError), match=message):
        cb.run_trials(**given | change)


# ---- Sweeps and their tables

FIXED = {name: policies.fixed(name) for name in ("low", "mid", "top")}


def sweep(out=None, n_trials=2, given=FIXED, **changes):
    options = FLOOR | {"out": out, "progress": False} | changes
    return cb.sweep(ENV, given, 8, [16, math.inf], n_trials, **options)


def test_a_sweep_holds_violations_and_the_regret_of_a_minimized_cost(tmp_path):
    results = sweep(tmp_path)
    ample = results.sel(budget=math.inf, trial=0, constraint="reward >= 0.625")
    assert ample.violation.values.tolist() == [1, 0, 0] and ample.met.values.tolist() == [0, 1, 1]
    np.testing.assert_allclose(ample.regret, [8 - 12, 16 - 12, 64 - 12], rtol=1e-5)
    np.testing.assert_allclose(ample.curve_regret[0], -0.5 * np.arange(1, 9), rtol=1e-5)
    np.testing.assert_allclose(ample.curve_violation[0], 0.125 * np.arange(1, 9))
    xr.testing.assert_identical(cb.load(tmp_path), results)
    results.to_netcdf(tmp_path / ".r.nc")
    for change in ({"constraints": [cb.at_least("reward", 0.7)]}, {"minimize": None}):
        with pytest.raises(ValueError, match="holds a different experiment: (constraints|minim)"):
            sweep(tmp_path, **change)
    with pytest.raises(ValueError, match="at budget 16: the most attainable is 0.75"):
        sweep(tmp_path / "other", constraints=[cb.at_least("reward", 0.8)])
    assert not (tmp_path / "other").exists()


def test_the_stored_sample_of_format_5_opens_and_extends(tmp_path, on_cpu):
    folder = shutil.copytree(SAMPLES / "format-5", tmp_path / "copy")
    stored = cb.load(folder)
    assert stored.violation[:, 0, 0, 0].values.tolist() == [1, 0, 3] and stored.minimize == "usd"
    extended = sweep(folder, 3)
    xr.testing.assert_equal(extended.regret[..., :2], stored.regret)
    assert (extended.violation.sel(trial=2) == stored.violation.sel(trial=0)).all()


def test_a_policy_that_ignores_the_floor_is_never_the_best():
    results = sweep()
    assert cb.summary(results).met.tolist() == [0, 0, 1, 1, 0, 1]
    assert cb.summary(results, latex=True).splitlines()[2:7] == [
        r"policy & $B$ = 16 & $B$ = $\infty$ \\",
        r"\hline",
        r"low & $8.00000 \pm 0.00000$ (met 0\%) & $8.00000 \pm 0.00000$ (met 0\%) \\",
        r"mid & {\boldmath$16.0000 \pm 0.0000$} & {\boldmath$16.0000 \pm 0.0000$} \\",
        r"top & $16.0000 \pm 0.0000$ (met 0\%) & $64.0000 \pm 0.0000$ \\",
    ]
    assert cb.compare(results, "mid").difference.tolist() == [-8, -8, 0, 48]
    bold = [line for line in cb.compare(results, "mid", latex=True).splitlines() if "bold" in line]
    assert len(bold) == 1 and bold[0].startswith("mid &")
    for plot in (cb.plots.violation, cb.plots.regret, cb.plots.spending):
        names = [x.get_text() for x in plot(results, budget=math.inf).get_legend().texts]
        assert names == ["low (misses constraints)", "mid", "top (misses constraints at B = 16)"]
    pyplot.close("all")


@pytest.mark.filterwarnings("ignore:tune chose the edge")
def test_tune_keeps_to_constraints_and_to_budgets_that_do_not_stop_the_run():
    tuned = {"a": cb.tune(cb.grid(lambda i: policies.fixed(i), i=[0, 1, 2]), n_trials=2)}
    assert sweep(given=tuned).choice.values.tolist() == [["i=1", "i=1"]]
    soft = sweep(given=tuned, constraints=None, minimize=None, stop="never", regret=False)
    assert soft.choice.values.tolist() == [["i=1", "i=2"]]
    none_meets = np.array([[[3.0]], [[1.0]], [[np.nan]]])
    assert best_within(np.array([[9.0], [1.0], [np.nan]]), none_meets) == 1


@pytest.mark.filterwarnings("ignore:.* slopes are NaN")
@pytest.mark.thorough
def test_growth_gives_the_slope_of_violations():
    results = cb.study({"e": ENV}, FIXED, [8, 16], {"ample": math.inf}, 2, progress=False, **FLOOR)
    table = cb.growth(results)
    np.testing.assert_allclose(table.violation_slope, [1, np.nan, np.nan])
    np.testing.assert_allclose(table.slope, [np.nan, 1, 1], rtol=1e-4)
    assert table.met.tolist() == [0, 1, 1]
    assert r"e & low & -- (met 0\%) \\" in cb.growth(results, latex=True)


# ---- Agents and logs


def agent_with(policy, **options):
    return cb.Agent(policy, ENV.spec, 200, math.inf, **FLOOR | options)


def serve(agent, n):
    arms = []
    for _ in range(n):
        arms.append((choice := agent.act()).arm)
        agent.learn(choice.id, [0.5, 0.75, 1][choice.arm], [1, 2, 8][choice.arm])
    return arms


def test_an_agent_plays_as_the_simulator_does_and_carries_on_from_a_file_or_a_store(tmp_path):
    policy = policies.compose(oracles.arm_mean(), Relative())
    trials = cb.run_trials(ENV, policy, 200, [math.inf], trace=True, **FLOOR)
    first = serve(agent := agent_with(policy), 70)
    agent.save(tmp_path / "a")
    second = serve(cb.Agent.load(tmp_path / "a", policy, store=tmp_path / "a.db"), 70)
    third = serve(agent := agent_with(policy, store=tmp_path / "a.db"), 60)
    assert first + second + third == trials.trace.action[0, 0].tolist()
    status = json.loads(json.dumps(agent.status(), allow_nan=False))
    (own,) = status["constraints"].values()
    assert own["value"] == pytest.approx(trials.reward.item() / 200)
    assert own["violation"] == pytest.approx(trials.violation.item())
    assert status["remaining"] == {"usd": None} and agent.remaining == [math.inf]
    with pytest.raises(ValueError, match="has constraints="):
        agent_with(policy, store=tmp_path / "a.db", constraints=[cb.at_least("reward", 0.7)])


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_an_agent_counts_late_silent_and_cancelled_choices_in_their_own_period(
    is_forgotten, tmp_path, monkeypatch
):
    """A worker that has just opened a store has no closed choice in its memory."""
    options = {"constraints": BOTH, "expire_after": 3, "default_reward": 0.25}
    if is_forgotten:
        monkeypatch.setattr("cbwk_jax.agent.choices.REMEMBERED", 0)
        options["store"] = tmp_path / "a.db"
    agent = agent_with(SeesSlack(), **options)

    def values():
        return [x["value"] for x in agent.status()["constraints"].values()]

    silent, heard, cancelled = (agent.act().id for _ in range(3))
    assert values() == [1, 3]
    agent.learn(heard, 0.5, 2)
    agent.learn(silent, cost=1)
    agent.cancel(cancelled)
    assert values() == [(1 + 0.5) / 2, (1 + 2) / 1.5]
    late = agent.act().id
    assert values() == [(0.25 + 0.5 + 1) / 3, (1 + 2 + 3) / 1.75]
    agent.learn(silent, 0.75)
    assert values() == [(0.75 + 0.5 + 1) / 3, (1 + 2 + 3) / 2.25]
    *_, last = (agent.act().id for _ in range(3))
    assert values()[0] == (0.75 + 0.5 + 0.25 + 3) / 6
    agent.cancel(late)
    agent.learn(late, 0.5)
    assert values()[0] == (0.75 + 0.5 + 3) / 5
    agent.refill()
    agent.act()
    agent.learn(last, 0, 1)
    assert values() == [1, 3] and agent.remaining == [math.inf]


def test_the_stored_agent_of_format_7_opens_and_meets_its_floor():
    """It was saved after `serve(agent_with(policies.auto()), 50)`."""
    agent = cb.Agent.load(SAMPLES / "agent-format-7", policies.auto())
    assert agent.rounds == 50 and len(serve(agent, 150)) and agent.spent[0] < 200 * 2
    assert 0.625 <= agent.status()["constraints"]["reward >= 0.625"]["value"] < 0.68


def log():
    arm = np.arange(3000) % 3
    outcomes = {"reward": np.array([0.5, 0.75, 1])[arm], "usd": np.array([1, 2, 8])[arm]}
    return pd.DataFrame(
        {"arm": np.array(["low", "mid", "top"])[arm], "probability": 1 / 3} | outcomes
    )


def test_evaluate_shows_policies_the_constraints_and_reports_violations():
    given = {"low": {"low": 1}, "own": policies.compose(oracles.arm_mean(), Relative())}
    table = cb.evaluate(log(), given, 80, [math.inf, 0], costs="usd", **FLOOR)
    np.testing.assert_allclose(table.violation[[0, 1, 3]], [10, 50, 50], rtol=1e-5)
    assert table.violation[2] < 1 and table.spent[2] < 80 * 1.8 and table.spent[1] == 0
    with pytest.raises(ValueError, match="cannot take constraints"):
        cb.evaluate(log(), {"a": policies.paced(oracles.ridge())}, 80, costs="usd", **FLOOR)


@pytest.mark.thorough
def test_the_commands_take_constraints_as_flags(tmp_path, capsys, monkeypatch):
    log().to_csv(path := tmp_path / "log.csv", index=False)
    flags = "--costs usd --horizon 8 --budgets inf --at-least reward 0.625 --minimize usd"
    cli.dispatch(["evaluate", str(path), *flags.split(), "--policies"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    violations = {line[1]: float(line[-4]) for line in lines if line[0] == "always"}
    assert violations == {"low": 1, "mid": 0, "top": 0}

    monkeypatch.setattr(cli.output, "write_figures", lambda *args, **named: None)
    log()[:3].assign(context=0).to_csv(path, index=False)
    flags += f" --at-most usd 9 reward --policies uniform --trials 2 --out {tmp_path / 'o'}"
    cli.dispatch(["run", str(path), *flags.split()])
    table = pd.read_csv(tmp_path / "o" / "summary.csv").set_index("policy")
    assert table.loc["best_arm", ["spent", "met", "met usd per reward <= 9"]].tolist() == [16, 1, 1]


@pytest.mark.parametrize(
    ("flags", "oracle"),
    [
        ("", oracles.ridge(prior=[1, 0])),
        ("--minimize usd", oracles.bayes()),
        ("--minimize usd --oracle ridge", oracles.ridge(prior=[1, 0])),
        ("--minimize usd --beta 2", oracles.ridge(beta=2.0, prior=[1, 0])),
    ],
)
def test_the_commands_minimize_with_an_oracle_that_tells_cheap_arms_apart(flags, oracle):
    parser = argparse.ArgumentParser()
    cli.options.add_budgets(parser.add_argument, required=False)
    cli.options.add_oracle(parser.add_argument)
    found = cli.options.named_policies(parser.parse_args(flags.split()), ["pgd"], 1)["pgd"]
    assert jax.tree.structure(found) == jax.tree.structure(policies.pgd(oracle))
