"""Policies that neither learn nor pace: their forms, the estimators, and the rule of stopping."""

import numpy as np
import pandas as pd
import pytest

import cbwk_jax as cb
from cbwk_jax import oracles, policies
from cbwk_jax.cli import dispatch
from tests.test_evaluate import CHANCES_OF_B, COSTS, FIXED, PACED, REWARDS, ByKind, N, T, drawn_log

SCORES = ["ipw", "snipw", "direct", "doubly_robust"]
LOG = drawn_log()
CHANCES = np.array([[0.75, 0.25], [0.1, 0.9]])  # of a and b, by kind


def covers(table, truth):
    return ((table.reward_low < truth) & (truth < table.reward_high)).all()


def uniform_log(rewards, costs, n, seed=0):
    random = np.random.default_rng(seed)
    arm = random.integers(len(costs), size=n)
    return pd.DataFrame(
        {
            "arm": np.array(list("abc"))[arm],
            "probability": 1 / len(costs),
            "reward": 1.0 * (random.random(n) < np.array(rewards)[arm]),
            "cost": np.array(costs)[arm],
        }
    )


def test_the_estimators_match_their_formulas():
    found = cb.evaluate(LOG, {"": CHANCES[LOG.kind]}, method=SCORES, features="kind")
    weights = CHANCES[LOG.kind, (LOG.arm == "b") * 1] / LOG.probability
    ipw, snipw = (weights * LOG.reward).mean(), np.average(LOG.reward, weights=weights)
    cells = LOG.pivot_table("reward", "kind", "arm").to_numpy()
    direct = (CHANCES * cells).sum(axis=1)[LOG.kind].mean()
    assert found.method.tolist() == SCORES and "budget" not in found
    np.testing.assert_allclose(found.reward[:2], [ipw, snipw], 1e-9)
    np.testing.assert_allclose(found.reward[2:], direct, 4e-3)  # the folds and the penalty
    np.testing.assert_allclose(found.spent[0], (weights * LOG.cost).mean(), 1e-6)
    errors = (weights * LOG.reward).sem(), (weights * (LOG.reward - snipw)).sem() / weights.mean()
    np.testing.assert_allclose((found.reward_high - found.reward)[:2] / 1.96, errors, 0.01)
    assert covers(found, (CHANCES * REWARDS).sum() / 2)
    total = cb.evaluate(LOG, {"": CHANCES[LOG.kind]}, 1000, method="ipw")
    assert total.reward[0] == pytest.approx(1000 * ipw)


def test_the_direct_interval_allows_for_a_wrong_model():
    """Without the feature, the model takes `b` to be as good everywhere as where it was played."""
    found = cb.evaluate(LOG, FIXED, method="direct")
    assert found.reward[0] == pytest.approx(0.74, abs=0.02) and covers(found, 0.5)
    blind = cb.evaluate(drawn_log(0, np.array([0.0, 0.8])), FIXED, method="direct")
    assert blind.reward[0] == pytest.approx(0.9, abs=0.02) and "leaves out" in blind.note[0]


def test_every_form_of_one_policy_gives_the_same_answer(tmp_path):
    log = LOG.set_axis(np.random.default_rng(0).permutation(N) + 7).assign(size=LOG.kind * 1.5)
    log["size"], log["is_new"] = log.kind * 1.5, log.kind == 1
    by_kind = pd.DataFrame(CHANCES, columns=["a", "b"]).rename_axis("kind")
    each = pd.DataFrame(CHANCES[log.kind], log.index, ["a", "b"])
    by_kind.reset_index().to_csv(tmp_path / "by kind.csv", sep=";", decimal=",", index=False)
    each.to_parquet(tmp_path / "each.parquet", index=False)
    forms = {
        "array": CHANCES[log.kind],
        "by name": lambda row: {"b": CHANCES[row["kind"], 1], "a": CHANCES[row.kind, 0]},
        "as a list": lambda row: CHANCES[int(row["size"] > 1 and row["is_new"] is not False)],
        "joined": by_kind.reset_index()[["b", "kind", "a"]][::-1],
        "joined by its index": by_kind,
        "by position": each.reset_index(drop=True)[["b", "a"]],
        "unnamed": pd.DataFrame(CHANCES[log.kind]),
        "file": tmp_path / "by kind.csv",
        "file of rows": str(tmp_path / "each.parquet"),
        "rounded": CHANCES[log.kind] * 0.99,
    }
    found = cb.evaluate(log, forms | {"by label": each.sort_index()}, method="ipw").reward
    log.to_csv(tmp_path / "log.csv", sep=";", decimal=",", index=False)
    from_file = cb.evaluate(tmp_path / "log.csv", forms, method="ipw").reward
    np.testing.assert_allclose([*found, *from_file], found[0], 1e-9)


def test_a_function_may_give_a_label_an_index_or_nothing():
    log = LOG.assign(coupon=LOG.arm.map({"a": 1, "b": 5}))
    named = {
        "label": lambda row: "b" if row.kind else None,
        "index": lambda r: 1 if r.kind else None,
    }
    found = cb.evaluate(log, named | {"part": ByKind()}, T, features="kind", null_arm=True)
    numbered = cb.evaluate(
        log, {"": lambda r: 5 if r.kind else None}, T, arm="coupon", features="kind"
    )
    np.testing.assert_allclose([*found.reward, *numbered.reward], found.reward[0])
    assert covers(found, T * 0.45)
    with pytest.raises(ValueError, match="0 is not one of the log's arms.*row 0 of the log"):
        cb.evaluate(log, {"": lambda row: 0}, arm="coupon")


def test_a_random_policy_counts_with_its_probabilities():
    chosen = {"part": policies.uniform(oracles.arm_mean()), "mix": {"a": 0.5, "b": 0.5}}
    found = cb.evaluate(LOG, chosen, method="ipw").reward
    np.testing.assert_allclose(found, (0.5 * LOG.reward / LOG.probability).mean(), 1e-6)


@pytest.mark.parametrize(
    ("policy", "error", "message"),
    [
        (lambda row: row["reward"], KeyError, "never sees the logged arm"),
        (lambda row: {"a": 0.5}, ValueError, "for row 0 .* the sum is 0.5"),
        (lambda row: "c", ValueError, "'c' is not one of the log's arms"),
        ({"a": 1.5, "b": -0.5}, ValueError, "the least is -0.5"),
        (np.full((N, 2), np.nan), ValueError, "the sum is nan"),
        (np.full((9, 2), 0.5), ValueError, "a row for each of the log's 6,000, got 9"),
        (np.full((N, 4), 0.25), ValueError, r"for each of the arms \['a', 'b'\]"),
        (pd.DataFrame({"kind": [0], "a": 1}), ValueError, "no row for {'kind': '1'}"),
        (pd.DataFrame({"kind": [0, 1, 1.0], "a": 1}), ValueError, "several rows for"),
        (pd.DataFrame({"sort": [0, 1], "a": 1}), ValueError, "'sort' is neither"),
        (pd.DataFrame({"a": [1] * 9}), ValueError, "9 rows do not match the log's 6,000"),
        (3, TypeError, "a function of a row, or a table"),
    ],
)
def test_a_bad_policy_names_its_cause(policy, error, message):
    with pytest.raises(error, match=message):
        cb.evaluate(LOG, {"it": policy})


def test_a_table_is_refused_where_its_rows_could_go_by_position_or_by_label():
    with pytest.raises(ValueError, match="the same numbers in another order"):
        cb.evaluate(LOG[::-1], {"it": pd.DataFrame(CHANCES[LOG.kind], columns=["a", "b"])})


def test_a_log_without_costs_needs_no_budgets_and_no_horizon():
    chosen = FIXED | {"learner": PACED}
    found = cb.evaluate(LOG.drop(columns="cost"), chosen, features="kind", null_arm=True)
    assert found.method.tolist() == ["doubly_robust", "bootstrap"] and "spent" not in found
    best = REWARDS.max(axis=1).mean()
    assert found.reward.tolist() == pytest.approx([0.5, best], abs=0.025)
    assert not found.note[0] and "first run of 1,9" in found.note[1]
    log = cb.read_log(LOG, costs=None)
    assert not log.has_costs and not log.outcomes[:, 1].any()
    with pytest.raises(ValueError, match="budgets need costs"):
        cb.evaluate(log, FIXED, T, [9])
    with pytest.raises(ValueError, match="budgets need a horizon"):
        cb.evaluate(LOG, FIXED, budgets=[9])
    with pytest.raises(ValueError, match="0 columns named 'usd'"):
        cb.read_log(LOG, costs="usd")
    with pytest.raises(ValueError, match="0 columns named 'cost'"):  # an agent would spend freely
        cb.read_log(LOG.rename(columns={"cost": "usd"}))


@pytest.mark.parametrize("method", [None, *SCORES[:3], "replay", "bootstrap"])
def test_a_rule_goes_on_with_the_free_arm(method):
    """100 e-mails fit, though in float32 0.1 is a little more, and 400 customers get none."""
    log = uniform_log([0.6, 0.3, 0.5], [0.1, 0, 0.1], 30_000)
    found, strict = (
        cb.evaluate(log, {"men": lambda row: "a"}, 500, [10], method=method, stop=stop)
        for stop in ("fallback", "strict")
    )
    assert covers(found, 60 + 120) and found.reward[0] == pytest.approx(180, rel=0.04)
    assert found.loc[0, ["rounds", "spent"]].tolist() == pytest.approx([500, 10])
    assert covers(strict, 60) and strict.rounds[0] == pytest.approx(100)


def served(policy, log, seed, horizon, budget, **options):
    """A real agent's mean rewards, its answered rounds and what it spent."""
    agent, earned = cb.Agent(policy, log.spec, horizon, budget, seed, **options), []
    random, features = np.random.default_rng(seed), [log.encoder({"kind": x}) for x in range(2)]
    for kind in random.integers(2, size=horizon):
        if (arm := (choice := agent.act(features[kind])).arm) is not None:
            reward, cost = (REWARDS[kind, arm], COSTS[kind, arm]) if arm < 2 else (0, 0)
            agent.learn(choice.id, 1.0 * (random.random() < reward), cost)
            earned.append(reward)
    return sum(earned), len(earned), agent.spent[0]


@pytest.mark.thorough(options=[{"carry_over": True, "greatest_cost": 1.5}])
@pytest.mark.parametrize("options", [{}, {"carry_over": True, "greatest_cost": 1.5}])
@pytest.mark.parametrize("null_arm", [False, True])
def test_periods_go_as_in_a_real_agent(options, null_arm):
    """Without the null arm `b` gives way to `a`. `ByKind` insists on `b`, and is refused."""
    log = cb.read_log(drawn_log(1), features="kind", null_arm=null_arm)
    policy, options = ByKind() if null_arm else FIXED["b"], options | {"periods": 400}
    truth = served(policy, log, 0, 8100, 1700, **options)
    found = cb.evaluate(log, {"": policy}, 8100, [1700], **options)
    np.testing.assert_allclose(found.loc[0, ["reward", "rounds", "spent"]].tolist(), truth, 0.04)
    options["periods"] = 4
    short = cb.evaluate(log, {"": policy}, 81, [17], method=["replay", "snipw"], **options)
    for name in ("reward", "rounds", "spent"):
        assert short[name][0] == pytest.approx(short[name][1], rel=0.05)


def test_what_a_period_leaves_is_carried_over_or_lost():
    """A period has 2.5 for `a`, which costs 1: two plays each, or five in every two periods."""
    log = uniform_log([1, 0], [1, 9], 2000)
    for stop in ("fallback", "strict"):
        for carry_over, plays in [(False, 20), (True, 25)]:
            options = {"periods": 10, "carry_over": carry_over, "stop": stop}
            found = cb.evaluate(log, {"": {"a": 1}}, 100, [25], method="snipw", **options)
            assert found.loc[0, ["reward", "rounds", "spent"]].tolist() == pytest.approx(
                [plays] * 3
            )


def test_a_mix_goes_on_in_proportion_among_the_arms_that_fit_every_budget():
    """The tokens pay for one play of `a`. Then `b` and `c` share the rounds as 3 to 1."""
    log = uniform_log([0, 1, 0], [0.01] * 3, 3000).assign(tokens=lambda x: 5.0 * (x.arm == "a"))
    mix, costs = {"": {"a": 0.6, "b": 0.3, "c": 0.1}}, ["cost", "tokens"]
    found = cb.evaluate(log, mix, 101, {"tokens": 7, "cost": 9}, costs=costs).iloc[0]
    assert (found.reward, found["spent tokens"]) == pytest.approx((75, 5), rel=0.02)


def test_a_rule_keeps_to_the_available_arms():
    log = LOG.assign(**{"on.a": True, "on.b": LOG.kind == 1})
    log = log.assign(
        arm=log.arm.where(log["on.b"], "a"), probability=log.probability.where(log["on.b"], 1)
    )
    log["reward"] = REWARDS[log.kind, (log.arm == "b") * 1]
    chosen = FIXED | {"function": lambda row: "b"}
    found = cb.evaluate(log, chosen, method="snipw", available="on.{arm}")
    assert found.reward.tolist() == pytest.approx([0.7, 0.7], abs=0.01)


def test_thin_evidence_gives_a_wide_interval():
    tables = [
        cb.evaluate(uniform_log([0.05, 0.5], [1, 1], 60, seed), {"": {"a": 1}}, method=SCORES)
        for seed in range(40)
    ]
    found = pd.concat(tables)
    assert found.reward.notna().all() and (found.reward_high - found.reward).max() < 0.4
    assert ((found.reward_low < 0.05) & (found.reward_high > 0.05)).mean() > 0.95
    rare = LOG.assign(probability=LOG.probability.mask(LOG.index == LOG.arm.eq("b").idxmax(), 1e-5))
    assert covers(cb.evaluate(rare, FIXED, T, [50]), T * 0.5)
    short = cb.evaluate(LOG, FIXED, 900, [900], method="replay", features="kind", null_arm=True)
    assert covers(short, 450) and short.reward_high[0] < 700


def test_where_the_budget_may_just_last_the_interval_allows_for_both():
    found = cb.evaluate(drawn_log(1), FIXED, 10**4, [6000, 7000], stop="strict")
    edge, ample = found.reward_high - found.reward
    assert covers(found, 5000) and 1.5 * ample < edge < 3 * ample


def test_a_small_share_of_an_untried_arm_widens_the_interval():
    chosen = {"known": {"a": 1}, "some": {"a": 0.97, "c": 0.03}}
    found = cb.evaluate(LOG, chosen, method="ipw", arms=list("abc"))
    assert np.diff(found.reward_high - found.reward)[0] == pytest.approx(0.03, abs=0.002)


def test_a_logger_that_ruled_one_arm_out_still_speaks_for_the_others():
    log = drawn_log(0, np.array([0.0, CHANCES_OF_B[1]]))
    chosen = {"a": {"a": 1}, "where it was tried": lambda row: "b" if row.kind else "a"}
    assert covers(cb.evaluate(log, chosen), np.array([0.4, 0.7]))


@pytest.mark.parametrize("method", [*SCORES, "replay"])
def test_a_sign_of_bias_holds_for_every_policy(method):
    log = uniform_log([0.1, 0.5, 0.9], [1, 1, 1], 30_000)
    log = log[(log.reward > 0) | (np.random.default_rng(1).random(len(log)) < 0.1)]
    with pytest.warns(match="for 'a', 'b', 'c': the weights 1/p of 'c' average 1.6") as said:
        found = cb.evaluate(log, {arm: {arm: 1} for arm in "abc"}, 100, [100], method=method)
    assert found.reward.isna().all() and len(said) == 1


def test_rows_that_one_of_many_arms_lacks_show_in_the_others_together():
    random = np.random.default_rng(0)
    log = pd.DataFrame({"arm": random.integers(100, size=40_000), "probability": 0.01, "reward": 1})
    with pytest.warns(match="of 99 of its arms average 1.01"):
        assert np.isnan(
            cb.evaluate(log[(log.arm > 0) | (log.index < 2000)], {"": {1: 1}}).reward[0]
        )


@pytest.mark.parametrize("chances", [[1 / 3] * 3, [1 / 6, 1 / 3, 1 / 2]])
def test_rounded_probabilities_are_no_sign_of_bias(chances):
    arms = np.random.default_rng(0).choice(3, 300_000, p=chances)
    log = pd.DataFrame({"arm": arms, "probability": np.round(chances, 2)[arms], "reward": 1.0})
    found = cb.evaluate(log, {arm: {arm: 1} for arm in range(2)}, method="ipw")
    assert covers(found, 1) and found.reward.tolist() == pytest.approx([1, 1], abs=0.005)


def test_rounding_that_differs_by_context_is_refused():
    """0.014 is logged as 0.01 where `b` pays, so no one factor repairs the weights of `b`."""
    random = np.random.default_rng(0)
    kind = random.integers(2, size=200_000)
    chance = np.array([0.014, 0.5])[kind]
    is_b = random.random(len(kind)) < chance
    log = pd.DataFrame({"arm": np.where(is_b, "b", "a"), "reward": 1.0 - kind})
    log["probability"] = np.where(is_b, chance, 1 - chance).round(2)
    with pytest.warns(match="of 'b' average 1.* rounded"):
        found = cb.evaluate(log, {"": {"b": 1}}, method=["ipw", "doubly_robust"])
    assert found.reward.isna().all()


@pytest.mark.parametrize("name", ["id", "request_id", "eventId"])
def test_rows_that_repeat_whole_with_their_ids_are_an_error(name, tmp_path):
    log = LOG.assign(**{name: np.arange(N)})
    pd.concat([log, log[5:7]]).to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(ValueError, match=f"row 6002 of the log repeats row 7 whole, its '{name}'"):
        cb.read_log(tmp_path / "log.csv")
    assert len(cb.read_log(LOG.assign(user_id=np.arange(N) % 50)).arms) == N
    assert len(cb.read_log(pd.concat([log, log.assign(cost=2)])).arms) == 2 * N


def test_the_open_bandit_dataset_from_one_command(shared, tmp_path, capsys):
    """Open Bandit Pipeline publishes 0.004553, from its own sample of the probabilities."""
    command = ["evaluate", str(shared / "open-bandit-random.csv.gz"), "--arm", "item_id"]
    command += [
        "--probability",
        "propensity_score",
        "--reward",
        "click",
        "--method",
        "ipw",
        "snipw",
    ]
    command += ["--tables", str(shared / "open-bandit-thompson.csv"), "--out", str(tmp_path / "a")]
    assert dispatch(command) == 0
    _, ipw, snipw, *_ = (printed := capsys.readouterr().out).splitlines()
    assert "0.00457 ±" in ipw and "0.00479 ±" in snipw and "more fixed arms" in printed
    assert pd.read_csv(tmp_path / "a").reward.notna().sum() == 2 * 81


def test_blank_rewards_need_a_meaning(tmp_path):
    LOG.assign(reward=LOG.reward.mask(LOG.reward == 0)).to_csv(path := tmp_path / "log.csv")
    with pytest.raises(ValueError, match="the cell is empty.*If silence means failure"):
        cb.read_log(path)
    np.testing.assert_equal(cb.read_log(path, default_reward=0).outcomes[:, 0], LOG.reward)
    assert len(cb.read_log(path, drop_missing=True).arms) == LOG.reward.sum()


def test_a_function_gets_a_files_numbers_as_numbers_despite_a_stray_word(tmp_path):
    log = LOG.assign(kind=LOG.kind.astype(object).mask(LOG.index == 3, "n/a"), VIP=LOG.kind == 1)
    log.to_csv(tmp_path / "log.csv", index=False)
    rules = {"number": lambda row: int(row.kind == 1), "truth": lambda row: row["vip"] is True}
    found = cb.evaluate(tmp_path / "log.csv", rules, method="snipw")
    assert found.reward.tolist() == pytest.approx([0.7, 0.7], abs=0.02)
