"""Floors, intervals, and logs or horizons that are very large."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cbwk_jax as cb
from cbwk_jax.cli import dispatch
from tests.test_evaluate_rules import uniform_log

A, FLOOR = {"a": {"a": 1}}, [cb.at_least("reward", 0.5)]


def coins(**wins):
    """Each arm has 1000 rows, of which so many pay 1."""
    rows = [(arm, 1.0 * (i < n)) for i in range(1000) for arm, n in wins.items()]
    return pd.DataFrame(rows, columns=["arm", "reward"]).assign(cost=1, probability=1 / len(wins))


@pytest.mark.parametrize("method", ["ipw", "doubly_robust", "replay", "bootstrap"])
def test_a_floor_is_judged_by_each_period_of_each_run(method):
    sums = stats.binom(50, 0.53)
    table = cb.evaluate(coins(a=530), A, 500, [1e6], periods=10, constraints=FLOOR, method=method)
    assert table.violation.item() == pytest.approx(
        10 * sums.expect(lambda x: (25 - x).clip(0)), 0.25
    )
    assert table.met.item() == pytest.approx(sums.sf(24) ** 10, abs=0.045)


def test_with_carry_over_the_worst_end_of_a_period_counts():
    sums = np.random.default_rng(0).binomial(50, 0.53, (9999, 10)).cumsum(axis=1)
    worst = (25 * np.arange(1, 11) - sums).max(axis=1).clip(0)
    table = cb.evaluate(coins(a=530), A, 500, [1e6], periods=10, carry_over=True, constraints=FLOOR)
    assert table.violation.item() == pytest.approx(worst.mean(), 0.2)
    assert table.met.item() == pytest.approx((worst == 0).mean(), abs=0.07)


def test_the_command_ranks_an_arm_that_often_misses_last(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("cbwk_jax.cli.evaluate._SHOWN_ARMS", 1)
    log = coins(a=530, b=900)
    log.assign(cost=1 + (log.arm == "b")).to_csv(path := tmp_path / "log.csv", index=False)
    flags = "--horizon 500 --budgets 1e6 --periods 10 --at-least reward 0.5 --minimize cost"
    dispatch(["evaluate", str(path), *flags.split(), "--policies"])
    assert "always b" in (printed := capsys.readouterr().out) and "always a" not in printed


@pytest.mark.parametrize("method", ["doubly_robust", "replay", "bootstrap"])
def test_an_interval_is_as_wide_whatever_is_added_to_all_rewards(method):
    log = uniform_log([0.5, 0.5], [1, 1], 600)
    tables = [
        cb.evaluate(log.assign(reward=log.reward + x), A, 50, method=method) for x in (0, 1000)
    ]
    plain, raised = ((table.reward_high - table.reward_low).item() for table in tables)
    assert raised == pytest.approx(plain, 0.01)


@pytest.mark.parametrize("method", ["ipw", "doubly_robust", "bootstrap"])
def test_an_interval_keeps_within_what_is_possible(method):
    log = uniform_log([0.5, 0.5], [1, 1], 1440).assign(arm="b", probability=0.998)
    log.loc[:1, ["arm", "probability", "reward"]] = [["a", 0.002, 1.0], ["a", 0.002, 0.0]]
    table = cb.evaluate(log, A, 100, method=method)
    assert table.reward_low.item() == 0 and table.reward_high.item() == 100


@pytest.mark.parametrize("rule", [{"a1": 1}, lambda row: "a1", cb.policies.fixed("a1")])
@pytest.mark.thorough
def test_memory_follows_the_rows_and_not_the_arms(rule):
    n, random = 8000, np.random.default_rng(0)
    rows = {"arm": [f"a{i % 400}" for i in range(n)], "reward": 1.0, "cost": random.random(n)}
    log = cb.read_log(pd.DataFrame(rows).assign(probability=1 / 400))
    tracemalloc.start()
    table = cb.evaluate(log, {"rule": rule}, 10, [99], method="ipw")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert table.reward.item() == pytest.approx(10) and peak < 8 * 400 * n / 2


@pytest.mark.parametrize("stop", ["fallback", "strict"])
def test_a_billion_rounds_are_not_drawn_one_by_one(stop):
    log = coins(a=530).assign(cost=np.tile([1, 3], 500))
    table = cb.evaluate(log, A, 10**9, [10**9], stop=stop, constraints=FLOOR, method="snipw")
    found = table[["rounds", "reward", "violation", "met"]].iloc[0]
    np.testing.assert_allclose(found, [5e8, 0.53 * 5e8, 0.47 * 5e8, 0], 1e-3)


def test_a_billion_rounds_at_the_edge_of_a_budget_are_refused(monkeypatch):
    monkeypatch.setattr("cbwk_jax.offline.drawn_runs._FIRST_CHUNKS", 20)
    log = coins(a=900, b=0)
    with pytest.warns(UserWarning, match="ask about a shorter horizon"):
        cb.evaluate(log.assign(cost=np.where(log.arm == "a", 1, -1)), A, 10**9, [5])
