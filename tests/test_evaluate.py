import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import cbwk_jax as cb
from cbwk_jax import envs, oracles, policies
from cbwk_jax.cli import dispatch
from cbwk_jax.types import Decision, Policy

# Two kinds of context. The logger favours `b` where it is best, so plain averages mislead.
REWARDS, COSTS = np.array([[0.5, 0.1], [0.3, 0.9]]), np.array([[0.1, 0.2], [0.1, 1.0]])
CHANCES_OF_B, N, T = np.array([0.2, 0.8]), 6000, 40
FIXED, PACED = {"b": policies.fixed("b")}, policies.paced(oracles.ridge(prior=[1, 0]))


def drawn_log(seed=0, chances_of_b=CHANCES_OF_B):
    random = np.random.default_rng(seed)
    kind = random.integers(2, size=N)
    arm = (random.random(N) < chances_of_b[kind]).astype(int)
    return pd.DataFrame(
        {
            "kind": kind,
            "arm": np.array(["a", "b"])[arm],
            "probability": np.where(arm, chances_of_b[kind], 1 - chances_of_b[kind]),
            "reward": (random.random(N) < REWARDS[kind, arm]).astype(float),
            "cost": COSTS[kind, arm],
        }
    )


@cb.component
class ByKind(Policy):
    """It plays `b` in the second kind of context, and else passes."""

    def init(self, problem, draws):
        return jnp.zeros(())

    def decide(self, problem, state, observation, draws):
        return Decision(jnp.where(observation.features[0, 1] > state, 1, 2), 0.0, jnp.zeros(1), 1.0)

    def update(self, problem, state, observation, decision, feedback):
        return state


def always_b(budget):
    """By recursion on what is left, in fifths."""
    value = np.zeros(int(5 * budget) + 1)
    for _ in range(T):
        after = [
            np.append([0] * cost, reward + value)[: len(value)]
            for reward, cost in [(0.1, 1), (0.9, 5)]
        ]
        value = np.mean(after, axis=0)
    return value[-1]


@pytest.mark.parametrize("method", ["replay", "doubly_robust"])
def test_the_intervals_cover_values_worked_by_hand(method):
    chosen, budgets = FIXED | {"by kind": ByKind()}, [3.1, 50]
    truth = np.array([always_b(3.1), T * 0.5, 3 * 0.9, T * 0.45])
    options = {"method": method, "features": "kind", "null_arm": True, "stop": "strict"}
    tables = [cb.evaluate(drawn_log(i), chosen, T, budgets, seed=i, **options) for i in range(8)]
    mean, low, high = (
        np.array([x[f"reward{end}"] for x in tables]) for end in ("", "_low", "_high")
    )
    assert ((low < truth) & (truth < high)).mean() >= 0.875 and (high - low < 0.25 * truth).all()
    np.testing.assert_allclose(mean.mean(axis=0), truth, rtol=0.02)
    np.testing.assert_allclose(tables[0].spent[1:], [T * 0.6, 3, T * 0.5], rtol=0.05)


@pytest.mark.parametrize("method", ["replay", "bootstrap"])
def test_runs_on_the_log_earn_what_a_policy_that_learns_does(method):
    log = cb.read_log(drawn_log(), features="kind", null_arm=True)
    features = [log.encoder({"kind": kind}) for kind in range(2)]
    env = envs.table(features, REWARDS, COSTS[..., None], noise=["bernoulli", 0], null_arm=True)
    truth = cb.run_trials(env, PACED, T, [12], 2000)
    options = {"method": method, "stop": "strict", "features": "kind", "null_arm": True}
    found = pd.concat(
        cb.evaluate(drawn_log(i), {"": PACED}, T, [12], seed=i, **options) for i in range(8)
    )
    assert found.reward.mean() == pytest.approx(float(truth.reward.mean()), rel=0.025)
    assert found.spent.mean() == pytest.approx(float(truth.spent.mean()), rel=0.025)


def test_the_model_narrows_the_doubly_robust_interval():
    log = drawn_log()
    log["reward"] = log.kind.astype(float)
    blind, sighted = (
        cb.evaluate(log, FIXED, T, [50], method="doubly_robust", features=x).iloc[0]
        for x in ([], "kind")
    )
    assert sighted.reward == pytest.approx(T * log.kind.mean(), rel=3e-3)
    assert sighted.reward_high - sighted.reward < 0.7 * (blind.reward_high - blind.reward)


def only_a(log):
    return log.assign(arm="a", probability=1.0)


@pytest.mark.parametrize(
    ("method", "edit", "policy", "horizon", "note"),
    [
        ("replay", None, FIXED["b"], 1201, "accepts about 1,200 rows.*needs 1,201"),
        ("bootstrap", None, PACED, 10**7, "too long to replay"),
        ("replay", only_a, FIXED["b"], T, "never tried 'b'"),
        ("replay", only_a, PACED, T, "never tried 'b'"),
        ("doubly_robust", only_a, FIXED["b"], T, "never tried 'b'.*explore="),
        ("direct", only_a, FIXED["b"], T, "never tried 'b'"),
        ("doubly_robust", None, PACED, T, "learns or paces"),
        *[
            (
                method,
                lambda _: drawn_log(0, np.array([0.0, 0.8])),
                FIXED["b"],
                T,
                r"average 0\.[45]\d and not 1",
            )
            for method in ("replay", "doubly_robust")
        ],
    ],
)
def test_it_says_when_the_log_cannot_answer(method, edit, policy, horizon, note):
    log = edit(drawn_log()) if edit else drawn_log()
    options = {"method": method, "features": "kind", "arms": ["a", "b"], "null_arm": True}
    with pytest.warns(match=note):
        table = cb.evaluate(log, {"it": policy}, horizon, [0.6 * horizon], **options)
    assert table.loc[0, "reward":"rows"].isna().all() and table.note.str.contains(note).all()


def test_an_outcome_that_never_showed_is_not_ruled_out():
    log = drawn_log()
    log["reward"] = (log.arm == "a").astype(float)
    options = {"method": ["replay", "snipw"], "features": "kind", "null_arm": True}
    found = cb.evaluate(log, FIXED, T, [50], **options)
    assert found.reward.tolist() == [0, 0] and found.rows[0] == 1200
    assert found.rows[1] == pytest.approx(N / np.mean(1 / CHANCES_OF_B), rel=0.05)
    np.testing.assert_allclose(found.reward_high, 3 * T / found.rows, 1e-3)


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        (("probability", 0), {}, "'probability', row 5: '0.0' is not a probability"),
        (("probability", 25), {}, "row 5: '25.0' is not a probability"),
        (("cost", np.nan), {}, "'cost', row 5: the cell is empty"),
        (("arm", "(null)"), {}, "row 5: .* must earn and cost 0"),
        (("arm", "c"), {"arms": ["a", "b"]}, "'c' is not one of the arms"),
        (("arm", "a"), {"probability": "p"}, "log has 0 columns named 'p'"),
        (("arm", "a"), {"method": "ips"}, "method must be one of"),
    ],
)
def test_a_bad_log_names_its_cause(cell, options, message):
    log = drawn_log()
    log.loc[5, cell[0]] = cell[1]
    with pytest.raises(ValueError, match=message):
        cb.evaluate(log, FIXED, T, [9], **options)


def test_arms_are_sorted_and_a_policy_with_another_order_is_refused():
    log = drawn_log()
    assert cb.read_log(log.assign(arm=log.arm.map({"a": 10, "b": 2}))).spec.arm_names == ("2", "10")
    with pytest.raises(ValueError, match="give the label as text"):
        cb.evaluate(log.assign(arm=2 * log.kind), {"gap": policies.fixed(1)}, T, [9])
    env = envs.table(None, REWARDS, COSTS[..., None], arm_names=["b", "a"])
    with pytest.raises(ValueError, match="pass arms="):
        cb.evaluate(log, {"mix": policies.best_mix(env)}, T, [9])


@pytest.mark.thorough
def test_from_a_log_to_an_agent_whose_own_log_can_be_judged(tmp_path):
    log, path, random = (
        cb.read_log(drawn_log(), features="kind"),
        tmp_path / "a.jsonl",
        np.random.default_rng(1),
    )
    greedy = policies.greedy(oracles.ridge())
    agent = cb.Agent(greedy, log.spec, N, 9999, past=log, encoder=log.encoder, explore=0.4)
    agent.save(tmp_path / "agent")
    agent, kinds = cb.Agent.load(tmp_path / "agent", greedy, log=path), random.integers(2, size=N)
    for kind in kinds:
        choice = agent.act({"kind": kind})
        agent.learn(choice.id, cost=COSTS[kind, choice.arm])
        agent.learn(choice.id, reward=REWARDS[kind, choice.arm])
    lines = pd.DataFrame(map(json.loads, path.read_text().splitlines()))
    with pytest.raises(ValueError, match="pass its path"):
        cb.read_log(lines)
    lines = lines[lines.pop("cbwk_event") == "choice"].assign(reward=1, cost=1)
    is_best = (lines.arm == "b") == kinds
    np.testing.assert_allclose(lines.probability, np.where(is_best, 0.8, 0.2), 1e-6)
    assert is_best.mean() == pytest.approx(0.8, abs=0.02)
    columns = {"features": "features", "available": "available.{arm}"}
    found = cb.evaluate(path, FIXED, T, [50], method="doubly_robust", **columns)
    assert found.reward_low[0] < T * 0.5 < found.reward_high[0] < T * 0.53
    own = cb.read_log(path, spec=agent.spec)
    np.testing.assert_array_equal(own.features[:9], [log.encoder({"kind": x}) for x in kinds[:9]])
    assert (
        cb.Agent(greedy, agent.spec, N, 9999, past=own).act(own.features[kinds.argmax()]).arm == 1
    )
    with pytest.raises(ValueError, match="another encoding"):
        cb.Agent(greedy, cb.read_log(lines, **columns).spec, N, 9, past=log)


def test_the_command_reads_each_kind_of_file_alike(tmp_path, capsys):
    log, printed = drawn_log(), []
    log.to_csv(tmp_path / "a.csv", sep=";", decimal=",", index=False)
    log.to_parquet(tmp_path / "a.parquet")
    log.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    flags = [
        "--horizon",
        "40",
        "--budgets",
        "50",
        "--features",
        "kind",
        "--null-arm",
        "--method",
        "doubly_robust",
    ]
    for name in ("a.csv", "a.parquet", "a.jsonl"):
        assert dispatch(["evaluate", str(tmp_path / name), *flags]) == 0
        printed.append(capsys.readouterr().out)
    assert len(set(printed)) == 1 and "always b" in printed[0] and "±" in printed[0]
    command = ["evaluate", str(tmp_path / "a.csv"), *flags, "--out", str(tmp_path / "out.csv")]
    assert dispatch([*command, "--policies", "aupd"]) == 0 and "aupd" not in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "out.csv")
    assert "use replay" in table.note[0] and table.reward[1:].tolist() == pytest.approx(
        [16, 20], 0.05
    )
    assert dispatch(command) == 2 and "must be a new file" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"shared_context": True}, {"per_arm": False}])
def test_the_encoder_gives_each_rows_features(options):
    random, n = np.random.default_rng(0), 6
    frame = pd.DataFrame(
        {
            "size": random.normal(size=n),
            "task": list("xyzxyz"),
            "shard": [3, 4] * 3,
            "day": pd.date_range("2026-01-01", periods=n, unit="ms"),
            "text day": [f"2026-02-{20 + i}" for i in range(n)],
            "wait": pd.to_timedelta(random.random(n).round(3), "s"),
            "vector": list(random.normal(size=(n, 5))),
            "usage": [{"tokens": i * i} for i in range(n)],
            **{
                name: random.random(n)
                for name in ["a", "b", "a|cost", "b|cost", "a|load", "b|load"]
            },
        }
    )
    names = ["size", "task", "day", "text day", "wait", "vector", "usage.tokens"]
    names += [] if options.get("shared_context") else ["{arm}|load"]
    env = envs.from_frame(
        frame, arms=["a", "b"], features=names, categories="shard", components=2, **options
    )
    encoder = envs.encoder(env)
    for encode in (encoder, encoder.from_json(encoder.as_json())):
        rows = [encode(row).ravel() for _, row in frame.iterrows()]
        np.testing.assert_allclose(rows, env.pool, atol=1e-6)
    row = frame.iloc[0].to_dict()
    np.testing.assert_array_equal(encoder(row | {"shard": 3.0}), encoder(row))
    with pytest.warns(match="'task' has a new category"):
        assert (encoder(row | {"task": "new"}) != 0).sum() < (encoder(row) != 0).sum()
    for name, value in {"size": "big", "vector": [1, 2], "day": 7, "task": None}.items():
        with pytest.raises(ValueError, match=f"the row's '{name}' must be"):
            encoder(row | {name: value})
    with pytest.raises(ValueError, match="the row lacks 'size'"):
        encoder({})
