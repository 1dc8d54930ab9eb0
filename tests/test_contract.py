"""What every policy, oracle and environment must do."""

import re

import chex
import jax
import numpy as np
import pytest

import cbwk_jax as cb
from cbwk_jax import oracles, policies
from cbwk_jax.cli.doctor import in_float64
from tests.cases import NAMES, PLAYERS, case, run
from tests.helpers import linear_table, one_run
from tests.test_release import assert_pinned_totals, released_case

# Between them these have each kind of part, and each kind of refit.
UNLIKE = {"aupd", "paced", "lagrange_cbwlc", "thompson", "resolving", "auto"}
UNLIKE |= {"boosted_trees", "finite_class", "ranking"}


@pytest.mark.parametrize("name", PLAYERS)
@pytest.mark.thorough(name=["thompson", "resolving", "neural", "two_stage", "finite_class"])
def test_shapes_finiteness_no_recompiling_jit_and_vmap(name, compilations, request):
    policy = PLAYERS[name]
    env = linear_table()
    trials = run(env, policy)
    chex.assert_shape([trials.reward, trials.rounds, trials.finite], (2, 4))
    chex.assert_shape(
        [trials.curve.prices, trials.trace.queue, trials.trace.cost_estimate], (2, 4, 70, 2)
    )
    chex.assert_tree_all_finite(trials)
    assert cb.invariants.check(trials) and trials.reward.min() > 0

    other = jax.tree.map(lambda x: np.asarray(0.9 * x, x.dtype), policy)
    with compilations() as seen:
        second = run(env, other, seed=1)
    assert not seen

    both = jax.tree.map(lambda *leaves: np.stack(leaves), policy, other)
    batched = jax.jit(jax.vmap(lambda policy, seed: run(env, policy, seed).reward))
    chex.assert_shape(batched.eval_shape(both, np.arange(2)), (2, 2, 4))
    if name not in UNLIKE and not request.config.option.thorough:
        return  # a batch of parameters is another kernel, and the others cover what it adds
    rewards = batched(both, np.arange(2))
    # Rounding may flip a near tie, so most runs must agree, and not all.
    assert np.isclose(rewards, [trials.reward, second.reward], rtol=1e-4).mean() >= 0.75


def assert_paths_part_only_at_near_ties(ours, theirs):
    np.testing.assert_array_equal(ours.trace.context, theirs.trace.context)
    for place in np.ndindex(ours.reward.shape):
        a, b = one_run(ours, *place), one_run(theirs, *place)
        t = np.append(a.action != b.action, True).argmax()
        chex.assert_trees_all_close(*jax.tree.map(lambda x: x[:t], (a, b)), rtol=1e-3, atol=1e-4)  # noqa: B023
        np.testing.assert_allclose(a.cost_seen[:t], b.cost_seen[:t], rtol=1e-6, atol=1e-6)
        if t < ours.horizon:
            prices = np.asarray(ours.curve.prices)[place][t - 1]
            scores = [x.reward_estimate[t] - prices @ x.cost_estimate[t] for x in (a, b)]
            np.testing.assert_allclose(*scores, atol=1e-4)


def assert_replays_in_float64(env, policy, trials):
    errors = in_float64.errors(env, policy, trials, budget=1, trial=2)
    assert trials.rounds[1, 2] > 20 and all(error <= 1 for error in errors.values()), errors


# Each has a default that has changed. Other tests compile the rest in today's form.
CHANGED = {"aupd", "pgd_adaptive", "square_cbwk", "lagrange_cbwlc", "thompson", "arm_mean"}


@pytest.mark.thorough(name=set(PLAYERS) - CHANGED - {"auto", "fixed", "best_mix"})
@pytest.mark.parametrize("name", NAMES)
def test_the_textbook_forms_give_the_releases_numbers(name, optimised):
    trials = run(*released_case(name), engine="kernel")
    assert cb.invariants.check(trials)
    assert_pinned_totals(name, trials)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.thorough(name=set(NAMES) - {"aupd", "auto"})
def test_the_engines_agree_with_each_other_and_float64(name):
    env, policy = case(name)
    kernel = run(env, policy, engine="kernel")
    scan = run(env, policy, engine="scan")
    assert (kernel.engine, scan.engine) == ("kernel", "scan")
    assert cb.invariants.check(scan)
    assert_paths_part_only_at_near_ties(kernel, scan)
    assert_replays_in_float64(env, policy, kernel)


@pytest.mark.parametrize(
    "name", ["paced", "two_stage", "neural", "boosted_trees", "regression_bounds"]
)
@pytest.mark.thorough(name=["two_stage", "neural", "boosted_trees", "regression_bounds"])
def test_it_lowers_for_cuda_without_tf32_or_callbacks(name, as_gpu):
    env, policy = case(name)
    text = jax.export.export(jax.jit(run), platforms=["cuda"])(env, policy, 0).mlir_module()
    assert "stablehlo.while" in text and not re.search(r"custom_call @\S*(callback|ptx)", text)
    assert all("HIGHEST" in line for line in re.findall(r"stablehlo\.dot_general.*", text))


@pytest.mark.parametrize(
    "name", ["ridge", "logistic", "neural", "boosted_trees", "regression_bounds"]
)
def test_an_oracle_that_cannot_serve_says_why_before_compiling(name, compilations):
    env = cb.envs.table(np.ones((1, 2, 0)), [[1, 2]], [[[1], [1]]])
    with compilations() as seen, pytest.raises(ValueError, match=f"{name} needs features"):
        cb.run_trials(env, policies.aupd(getattr(oracles, name)()), 10, [5])
    assert not seen
    assert cb.run_trials(env, policies.greedy(oracles.arm_mean()), 10, [5]).pulls.tolist() == [
        [[1, 4]]
    ]
