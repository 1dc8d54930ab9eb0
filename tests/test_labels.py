"""Labelled input is read by name, and a row as its file was."""

import numpy as np
import pandas as pd
import pytest

import cbwk_jax as cb
from cbwk_jax import envs, policies

NAMES = {"arm_names": ["huge", "tiny"], "resource_names": ["usd", "ms"]}
ENV = envs.table(None, [[0.9, 0.5]], [[[1, 10], [0.5, 20]]], **NAMES)
SWAPPED = {"ms": 300, "usd": 5}


@pytest.mark.parametrize("form", [dict, pd.Series])
def test_an_agent_reads_by_name(form):
    greatest = pd.DataFrame({"ms": {"tiny": 20, "huge": 10}, "usd": {"tiny": 0.5, "huge": 1}})
    greatest = greatest.T.to_dict() if form is dict else greatest
    agent = cb.Agent(policies.fixed(0), ENV.spec, 9, form(SWAPPED), greatest_cost=greatest)
    for available in [{"tiny": True, "huge": False}, {"huge": False}]:
        assert (choice := agent.act(available=form(available))).arm == 1
    agent.learn(choice.id, 1, form({"ms": 15, "usd": 0.25}))
    assert (agent.spent, agent.held, agent.remaining) == ([0.25, 15], [0.5, 20], [4.25, 265])
    agent.refill(form({"ms": 2, "usd": 1}))
    assert agent.remaining == [1, 2]
    for call in [
        lambda: agent.act(available=form({"Tiny": True})),
        lambda: agent.refill(form({"usd": 1})),
        lambda: agent.learn(0, cost=form({"usd": 1, "s": 2})),
    ]:
        with pytest.raises(ValueError, match=r"must name (each|some) of \['(huge|usd)"):
            call()


@pytest.mark.parametrize(
    ("budgets", "wanted"),
    [
        (SWAPPED, [[5, 300]]),
        (pd.Series(SWAPPED), [[5, 300]]),
        ([SWAPPED, pd.Series({"ms": 1, "usd": 2})], [[5, 300], [2, 1]]),
        ({"ms": 300, "usd": [5, 2]}, [[5, 300], [2, 300]]),
        (pd.DataFrame({"ms": [300, 1], "usd": [5, 2]}), [[5, 300], [2, 1]]),
        (pd.Series([5, 2]), [[5, 5], [2, 2]]),
        (pd.Series([5, 2], [7, 9]), [[5, 5], [2, 2]]),
    ],
)
def test_the_simulator_reads_budgets_by_name(budgets, wanted):
    assert cb.run_trials(ENV, policies.fixed(0), 9, budgets).budgets.tolist() == wanted


def test_so_do_sweeps_studies_and_tables():
    one, options = {"fixed": policies.fixed(0)}, {"regret": False, "progress": False}
    assert cb.sweep(ENV, one, 9, SWAPPED, 1, **options).rounds.item() == 5
    assert cb.study({"e": ENV}, one, [9], {"b": SWAPPED}, 1, **options).rounds.item() == 5
    with pytest.raises(ValueError, match="must name each of"):
        cb.run_trials(ENV, policies.fixed(0), 9, pd.Series({"MS": 300, "USD": 5}))
    rewards, ranges = pd.DataFrame({"tiny": [0.5], "huge": [0.9]}), {"ms": (0, 50), "usd": (0, 2)}
    env = envs.table(None, rewards, [[[1, 10], [0.5, 20]]], cost_range=ranges, **NAMES)
    np.testing.assert_array_equal(env.outcomes, ENV.outcomes)
    assert env.spec.ranges[1:].tolist() == [[0, 2], [0, 50]]


@pytest.mark.parametrize(
    ("cells", "forms"),
    [
        (["true", "false"], [[True, "TRUE", 1, " true"], [False, np.False_, "False"]]),
        (
            ["04/03/2026", "25/03/2026", "03/04/2026"],
            [["2026-03-04", "4.3.2026"], [], ["2026-04-03"]],
        ),
        (["03/04/2026", "03/25/2026"], [["2026-03-04", pd.Timestamp(2026, 3, 4)], []]),
        (["1,5", "2,25", "7"], [[1.5], [2.25, " 2,25"], []]),
        ([" code", "chat "], [["code"], ["chat"]]),
    ],
    ids=["truths", "day first", "month first", "decimal comma", "spaces"],
)
def test_the_encoder_reads_a_row_as_it_read_the_file(cells, forms, tmp_path):
    lines = ["arm;probability;reward;cost;X", *(f"a;1;1;1;{cell}" for cell in cells)]
    (path := tmp_path / "log.csv").write_text("\n".join(lines))
    log = cb.read_log(path, features="x")
    encoder = type(log.encoder).from_json(log.encoder.as_json())
    assert len(np.unique(log.features, axis=0)) == len(cells)
    for cell, others, features in zip(cells, forms, log.features, strict=True):
        for row in [{"X": cell}, *({"x": value} for value in others)]:
            np.testing.assert_allclose(encoder(row), features, atol=1e-6)


def test_a_column_of_booleans_takes_their_names_and_dates_may_mix_their_forms():
    rows = {"arm": "a", "probability": 1, "reward": 1, "cost": 1, "new": [True, False, True]}
    frame = pd.DataFrame(rows | {"day": ["04/03/2026", "25/03/2026", "2026-03-04"]})
    log = cb.read_log(frame, features=["new", "day"])
    np.testing.assert_array_equal(log.features[0], log.features[2])
    np.testing.assert_allclose(log.encoder({"new": "false", "day": "25/03/2026"}), log.features[1])


def test_a_tables_frames_are_paired_by_their_rows_labels():
    features, rewards = (
        pd.DataFrame({"x": [1, 2]}, ["p", "q"]),
        pd.DataFrame({"a": [9, 3]}, ["q", "p"]),
    )
    env = envs.table(features, rewards, np.ones((2, 1, 1)), order="given")
    assert cb.run_trials(env, policies.fixed(0), 1, [9]).reward.item() == 3
