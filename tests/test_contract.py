"""What every policy and every oracle must do."""

import re

import chex
import jax
import numpy as np
import pytest

import cbwk_jax as cb
from cbwk_jax import oracles, policies
from tests.cases import PLAYERS, run
from tests.helpers import linear_table

every_case = pytest.mark.parametrize("policy", PLAYERS.values(), ids=PLAYERS)


@every_case
def test_shapes_finiteness_no_recompiling_jit_and_vmap(policy, compilations):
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
    rewards = jax.jit(jax.vmap(lambda policy, seed: run(env, policy, seed).reward))(
        both, np.arange(2)
    )
    # Rounding may flip a near tie, so most runs must agree, and not all.
    assert np.isclose(rewards, [trials.reward, second.reward], rtol=1e-4).mean() >= 0.75


@every_case
def test_it_lowers_for_cuda_without_tf32_or_callbacks(policy, monkeypatch):
    monkeypatch.setattr("cbwk_jax.engine.devices.on_cpu", lambda devices: False)
    env = linear_table()
    text = jax.export.export(jax.jit(run), platforms=["cuda"])(env, policy, 0).mlir_module()
    assert "stablehlo.while" in text and not re.search(r"custom_call @\w*callback", text)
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
