import platform
from dataclasses import replace
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbwk_jax as cb
from cbwk_jax.runners import devices
from cbwk_jax.runners.host import in_threads
from cbwk_jax.types import Decision, Estimate
from tests.helpers import TEXTBOOK, linear_arrays, linear_table, one_context, one_run, ridge_bounds

AUPD = cb.policies.aupd(cb.oracles.ridge(**TEXTBOOK))
GREEDY = cb.policies.greedy(cb.oracles.exact())


@pytest.mark.parametrize("null_arm", [False, True])
@pytest.mark.parametrize("budgets", [[60, 60], [40, 90], [110, 55]])
def test_algorithm_1_in_float64_agrees_round_by_round(budgets, null_arm):
    horizon, v_scale, (features, rewards, _) = 300, 0.5, linear_arrays()
    policy = cb.policies.aupd(cb.oracles.ridge(beta=0.2, reg=0.5, **TEXTBOOK), v_scale=v_scale)
    trials = cb.run_trials(
        linear_table(null_arm=null_arm), policy, horizon, [budgets], 3, trace=True
    )
    b, gain = min(budgets) / horizon, min(budgets) / np.array(budgets)
    for trial in range(3):
        trace, queue, earned = one_run(trials, 0, trial), np.zeros(2), 0.0
        for t, (upper, lower) in enumerate(ridge_bounds(features, trace, 0.2, 0.5, null_arm)):
            scores, arm = v_scale * b * horizon**0.5 * upper - lower * gain @ queue, trace.action[t]
            assert arm == scores.argmax() or scores.max() - scores[arm] < 1e-5
            queue = np.maximum(queue + gain * lower[arm] - b, 0)
            np.testing.assert_allclose(trace.queue[t], queue, atol=1e-4)
            np.testing.assert_allclose(trace.cost_estimate[t], lower[arm], atol=1e-5)
            earned += np.append(rewards[trace.context[t]], 0)[arm]
        assert trials.rounds[0, trial] == t + 1 > 50 and trace.queue.max() > 0.5
        np.testing.assert_allclose(trials.reward[0, trial], earned, rtol=1e-6)
        spent = trace.cost_seen.astype(float).cumsum(0)
        np.testing.assert_allclose(
            trials.curve.spent[0, trial], spent[trials.curve.round - 1], rtol=1e-6, atol=1e-7
        )
        np.testing.assert_array_equal(
            trials.pulls[0, trial], np.bincount(trace.action[: t + 1], minlength=4 + null_arm)
        )


@pytest.mark.parametrize(
    ("stop", "rounds"), [("strict", [0, 2, 3, 10]), ("paper", [1, 3, 3, 10]), ("never", [10] * 4)]
)
def test_stopping_rules_by_hand(stop, rounds, engine):
    trials = cb.run_trials(one_context([0.5], [2.0]), GREEDY, 10, [1, 5, 6, 99], stop=stop)
    assert trials.rounds[:, 0].tolist() == rounds
    assert trials.reward[:, 0].tolist() == [0.5 * n for n in rounds]
    assert trials.spent[:, 0, 0].tolist() == [2.0 * n for n in rounds]


@pytest.mark.thorough(engine=["scan"])
def test_the_paper_stops_on_mean_costs_and_strict_on_observed_ones(engine):
    env = one_context([1.0], [1.0], noise=1.0)
    paper = cb.run_trials(env, GREEDY, 50, [20], 6, stop="paper")
    assert (paper.rounds == 20).all() and paper.spent.std() > 1
    never = cb.run_trials(env, GREEDY, 50, [20], 6, stop="never", trace=True)
    first_overdraft = (never.trace.cost_seen[..., 0].cumsum(2) > 20).argmax(2)
    np.testing.assert_array_equal(cb.run_trials(env, GREEDY, 50, [20], 6).rounds, first_overdraft)


def test_ten_dimes_fit_a_dollar():
    assert cb.run_trials(one_context([1.0], [0.1]), GREEDY, 20, [1]).rounds == 10


@pytest.mark.thorough(engine=["scan"])
def test_the_ledger_holds_over_a_million_rounds(engine):
    trials = cb.run_trials(one_context([0.1], [0.3], noise=0.1), GREEDY, 10**6, [1e6], trace=True)
    np.testing.assert_allclose(trials.reward, 1e5, rtol=1e-7)
    np.testing.assert_allclose(
        trials.spent, np.sum(np.asarray(trials.trace.cost_seen, float)), rtol=1e-7
    )


@pytest.mark.parametrize("horizon", [1, 7, 100, 101, 1234])
def test_curves_are_even_and_end_at_the_horizon(horizon):
    curve = cb.run_trials(one_context([0.5], [1.0]), GREEDY, horizon, [500]).curve
    assert curve.round[-1] == horizon and len(curve.round) == min(horizon, 100)
    assert np.ptp(np.diff(curve.round, prepend=0)) <= 1
    np.testing.assert_array_equal(curve.reward[0, 0], 0.5 * np.minimum(curve.round, 500))


@pytest.mark.thorough(engine=["scan"])
def test_skipping_stopped_blocks_changes_nothing(engine):
    fast, whole = (
        cb.run_trials(linear_table(), AUPD, 300, [3, 4], 5, trace=t) for t in (False, True)
    )
    assert fast.rounds.max() < 200
    chex.assert_trees_all_close(fast, replace(whole, trace=None), rtol=1e-5, atol=1e-6)


@pytest.mark.thorough(engine=["scan"])
def test_a_large_batch_agrees_with_numpy(engine):
    # jax 0.10.2 got products with a shared matrix wrong in large batches only.
    features, n = linear_arrays()[0], 20_000
    trials = cb.run_trials(linear_table(null_arm=False), AUPD, 2, [9], n, trace=True)
    trace = jax.tree.map(lambda x: np.asarray(x[0]), trials.trace)
    first, second = (features[trace.context[:, t], trace.action[:, t]] for t in (0, 1))
    inverse = np.linalg.inv(np.eye(3) + first[:, :, None] * first[:, None])
    mean = np.einsum("ni,nij,nj->n", second, inverse, first) * trace.reward_seen[:, 0]
    width = 0.3 * np.einsum("ni,nij,nj->n", second, inverse, second) ** 0.5
    np.testing.assert_allclose(trace.reward_estimate[:, 1], (mean + width).clip(0, 1), atol=1e-5)


@pytest.mark.thorough(engine=["scan"])
def test_inside_a_users_jit_and_vmap(engine):
    env = linear_table()

    def reward(beta, budget, seed):
        policy = cb.policies.aupd(cb.oracles.ridge(beta=beta, **TEXTBOOK))
        return cb.run_trials(env, policy, 60, jnp.stack([budget]), 4, seed).reward

    points = (np.array([0.0, 0.3, 1.0]), np.array([5.0, 9.0, 20.0]), np.arange(3))
    expected = [reward(*point) for point in zip(*points, strict=True)]
    np.testing.assert_allclose(jax.jit(jax.vmap(reward))(*points), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.vmap(reward)(*points), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(lambda: reward(0.0, 5.0, 0))(), expected[0], rtol=1e-5)
    whole = jax.jit(lambda env, policy: cb.run_trials(env, policy, 60, [9], 4, 1))(env, AUPD)
    np.testing.assert_allclose(whole.reward, expected[1], rtol=1e-5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the options are for x86-64")
@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_xla_knows_our_compiler_options_and_an_unknown_one_is_left_out(kind, monkeypatch):
    ours = devices._FOR_TINY_PRODUCTS if kind == "cpu" else devices._FOR_THE_SAME_BITS
    known = dict(ours)
    monkeypatch.setitem(ours, "xla_since_renamed", True)
    assert devices.compiler_options.__wrapped__(SimpleNamespace(platform=kind)) == known


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.thorough
def test_the_scan_gives_a_lone_cpu_a_thread_for_each_core(monkeypatch):
    def play(seed):
        return cb.run_trials(linear_table(), AUPD, 32, [5], 4, seed, engine="scan").reward

    expected, cpus, shares = play(2), jax.devices()[:1], []
    monkeypatch.setattr(jax, "devices", lambda: cpus)
    monkeypatch.setattr(devices, "usable_cores", lambda: 3)
    monkeypatch.setattr(devices, "in_threads", lambda *x: shares.append(x[2]) or in_threads(*x))
    np.testing.assert_allclose(play(2), expected, rtol=1e-6)
    assert jax.eval_shape(jax.vmap(play), np.arange(2)).shape == (2, 1, 4) and shares == [3]


def test_new_values_compile_nothing(compilations, engine):
    with compilations() as seen:
        cb.run_trials(linear_table(), AUPD, 33, [5], 4)
    assert seen
    with compilations() as seen:
        for i, value in enumerate([1, 0.5, np.float32(2), np.int64(3)]):
            policy = cb.policies.aupd(
                cb.oracles.ridge(beta=value, reg=value, **TEXTBOOK), v_scale=value
            )
            cb.run_trials(
                linear_table(seed=i, noise=value), policy, 33, [value], 4, i, first_trial=i
            )
    assert not seen


def test_components_with_like_fields_never_share_a_program():
    def scaler(factor):
        return cb.component(type("Scaler", (), {"__annotations__": {"x": float}, "k": factor}))

    scale = jax.jit(lambda part: part.x * part.k)
    assert [scale(scaler(k)(1.0)).item() for k in range(100)] == list(range(100))
    uniform = cb.policies.uniform(cb.oracles.exact())
    assert jax.tree.structure(GREEDY) != jax.tree.structure(uniform)


@cb.component
class Faulty(cb.types.Oracle):
    """Its estimates turn NaN in round 3 of odd trials."""

    def init(self, task, draws):
        return draws.trial % 2 == 1

    def predict(self, task, state, observation):
        assert observation.means is None
        values = jnp.where(
            state & (observation.round == 3), jnp.nan, jnp.zeros((task.n_targets, task.n_arms))
        )
        return Estimate(*[values.at[:, 0].set(0.0)] * 3)

    def update(self, task, state, sample):
        return state


@pytest.mark.parametrize("policy", ["aupd", "square_cbwk", "mirror_descent"])
@pytest.mark.parametrize("n_arms", [2, 40])
@pytest.mark.thorough(engine=["scan"], policy=["square_cbwk", "mirror_descent"])
def test_a_nan_flags_its_trial_alone(policy, n_arms, engine):
    env = one_context([1.0] * n_arms, [1.0] * n_arms)
    made = getattr(cb.policies, policy)(Faulty(), cost_oracle=cb.oracles.exact())
    trials = cb.run_trials(env, made, 10, [2, 99], 2)
    assert trials.finite.tolist() == [[True, True], [True, False]]
    assert trials.rounds.tolist() == [[2, 2], [10, 3]]
    assert np.isnan(trials.reward[1, 1]) and np.isnan(trials.curve.reward[1, 1]).all()
    assert cb.summary(trials)[["reward", "rounds", "flagged"]].values.tolist() == [
        [2, 2, 0],
        [10, 10, 1],
    ]


def test_a_users_oracle_with_the_wrong_shape_is_named():
    @cb.component
    class RewardOnly(Faulty):
        def predict(self, task, state, observation):
            return Estimate(*[jnp.zeros((1, task.n_arms))] * 3)

    with pytest.raises(AssertionError, match="RewardOnly.predict"):
        cb.run_trials(linear_table(), cb.policies.aupd(RewardOnly()), 5, [1])


def test_a_nan_hidden_in_a_users_state_is_flagged(engine):
    @cb.component
    class Hiding(cb.types.Policy):
        def init(self, problem, draws):
            return jnp.ones(2)

        def decide(self, problem, state, observation, draws):
            return Decision(state.argmax(), 0.0, jnp.zeros(1), 1.0)

        def update(self, problem, state, observation, decision, feedback):
            return jnp.log(state)

    assert not cb.run_trials(one_context([1.0, 1.0], [1.0, 1.0]), Hiding(), 10, [99]).finite.any()


def test_refits_run_on_schedule_and_for_live_trials_only(on_cpu):
    calls = []

    @cb.component
    class Counting(type(cb.oracles.arm_mean(**TEXTBOOK))):
        def refit_rounds(self, horizon):
            return (3, 17, 150, 999)

        def refit(self, task, state, rounds):
            jax.debug.callback(lambda t: calls.append(int(t)), rounds)
            return state

    policy = cb.policies.greedy(Counting(0.1))
    cb.run_trials(one_context([1.0], [1.0]), policy, 200, [10, 500], devices=jax.devices("cpu")[:1])
    jax.effects_barrier()
    assert sorted(calls) == [3, 3, 17, 150]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"budgets": [5, -1]}, r"budgets\[1\] must be at least 0, got -1"),
        ({"budgets": [np.nan]}, r"budgets\[0\].*nan"),
        ({"budgets": [1e60]}, r"budgets\[0\] must be finite in float32, or inf, got 1e\+60"),
        ({"budgets": [[1, 2, 3]]}, r"budgets.*\[n, 2\].*\[1, 3\]"),
        ({"budgets": []}, "budgets"),
        ({"budgets": ["5"]}, "budgets.*'5'"),
        ({"horizon": 0}, "horizon.*0"),
        ({"horizon": 2.5}, "horizon.*2.5"),
        ({"n_trials": -3}, "n_trials.*-3"),
        ({"seed": 2**40}, "seed.*1099511627776"),
        ({"first_trial": 2**32 - 1}, "first_trial"),
        ({"stop": "soon"}, "stop.*'soon'"),
        ({"engine": "numba"}, "engine.*auto, kernel, scan.*'numba'"),
        ({"devices": []}, "devices"),
        ({"policy": cb.policies.aupd}, "policy must be like"),
        ({"trace": True, "horizon": 10**9, "n_trials": 10**4}, "trace=True.*GB"),
        ({"n_trials": 2 * 10**9, "horizon": 100}, "n_trials.*sweep"),
        ({"policy": cb.policies.aupd(cb.oracles.neural(hidden=(10**6,)))}, "state.*GB"),
        ({"policy": cb.policies.pgd(cb.oracles.exact(), margin=[0, 0, 0])}, r"margin.*\[3\]"),
        ({"policy": cb.policies.aupd(cb.oracles.ridge(prior=[1, 0]))}, r"prior.*3 target.*\[2\]"),
        ({"policy": cb.policies.square_cbwk(cb.oracles.exact(), two_stage=5)}, "two_stage=5"),
    ],
)
def test_bad_arguments_are_named_before_compiling(change, message, compilations):
    arguments = {
        "env": linear_table(),
        "policy": AUPD,
        "horizon": 10,
        "budgets": [5],
        "n_trials": 2,
    }
    with compilations() as seen, pytest.raises((ValueError, TypeError), match=message):
        cb.run_trials(**arguments | change)
    assert not seen


def test_printing_shows_a_summary():
    text = repr(cb.run_trials(one_context([0.5], [2.0]), GREEDY, 10, [5], 3))
    assert "3 trials of 10 rounds" in text and text.split("\n")[2].split()[:2] == ["5.0", "1.0"]
