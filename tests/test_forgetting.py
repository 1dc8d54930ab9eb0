import numpy as np
import pytest

import cbwk_jax as cb
from cbwk_jax import envs, oracles, policies
from tests.helpers import TEXTBOOK, teach


@pytest.mark.thorough
def test_ridge_holds_to_float64_for_a_million_rounds_with_a_direction_that_has_no_data():
    n, memory, random = 10**6, 200, np.random.default_rng(0)
    x = np.column_stack([random.dirichlet(np.ones(3), n), np.zeros(n)])
    y = x @ [0.2, 0.5, 0.8, 0] + 0.1 * np.sin(np.arange(n) / 1000)
    found = teach(oracles.ridge(memory=memory, **TEXTBOOK), x, y, np.eye(4), ranges=(-9, 9))
    weights = (1 - 1 / memory) ** np.arange(n)[::-1]
    covariance = np.linalg.inv(np.eye(4) + (x.T * weights) @ x)
    np.testing.assert_allclose(found.mean[0], covariance @ (x.T * weights) @ y, atol=1e-3)
    widths = (found.upper - found.mean)[0] / (0.3 * 18)
    np.testing.assert_allclose(widths, np.diag(covariance) ** 0.5, rtol=0.01)


@pytest.mark.thorough
def test_bayes_follows_a_change_and_its_doubt_neither_vanishes_nor_passes_the_prior():
    n, random = 50_000, np.random.default_rng(0)
    x = np.column_stack([random.uniform(-1, 1, n), np.zeros(n)])
    y = 0.5 + np.where(np.arange(n) < n - 2000, 0.3, -0.3) * x[:, 0] + random.normal(0, 0.1, n)
    found = teach(oracles.bayes(memory=200), x, y, [[1.0, 0], [0, 1.0]])
    np.testing.assert_allclose(found.mean[0], [0.2, 0.5], atol=0.04)
    # 200 examples give the slope a deviation of 0.1·√(3/200); the unseen one keeps its prior's.
    assert 0.012 < found.deviation[0, 0] < 0.02
    assert found.deviation[0, 1] == pytest.approx(0.17, 0.02)


@pytest.mark.thorough
def test_auto_with_a_memory_returns_to_an_arm_that_it_had_given_up():
    def coins(rewards):
        return envs.table(None, [rewards], np.full((1, 3, 1), 0.3), noise=["bernoulli", 0])

    env = envs.phases([coins([0.8, 0.5, 0.2]), coins([0.2, 0.5, 0.8])], [0, 2000])
    earned = cb.run_trials(env, policies.auto(memory=400), 4000, [1300], 16).reward.mean()
    assert earned > 0.94 * 3200


def test_a_given_oracle_forgets_too_but_keeps_a_memory_of_its_own():
    learner = policies.auto(
        oracle=oracles.ridge(prior=1), cost_oracle=oracles.bayes(memory=9), memory=50
    ).learner
    assert (learner.oracle.oracle.memory, learner.cost_oracle.memory) == (50, 9)
    assert not hasattr(learner.cost_oracle.oracle, "memory")
    with pytest.raises(ValueError, match="memory cannot go with radius"):
        oracles.ridge(memory=9, radius=oracles.self_normalised(noise=1, norm=1))
