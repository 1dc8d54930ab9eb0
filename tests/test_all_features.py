"""Worlds that mix every feature. `python -m tests.test_all_features 0 500` checks so many."""

import sys
import warnings

import jax
import numpy as np
import pytest

import cbwk_jax as cb

T, N, X, A = 480, 32, 480, 4
ALIKE = 4  # worlds in a row share their features, and so their compiled code


def drawn_features(seed):
    random = np.random.default_rng([seed // ALIKE, 0])
    options = {
        "world": ["no contexts", "shared", "per arm", "second_price", "first_price"],
        "order": ["random", "random", "shuffled", "given"],
        "phases": [1, 1, 2],
        "reward_delay": [0, 0, 1, 12, range(8)],
        "cost_delay": [0, 0, 1, 5, range(4)],
        "periods": [None, None, 4],
        "carry_over": [False, True],
        "masked": [False, True],
        "null_arm": [False, True],
        "noise": [0.0, 0.1, ["bernoulli", 0.05]],
        "stop": ["strict", "paper", "skip", "never"],
        "goal": ["reward", "reward", "floor", "minimize"],
        "float64": [False, False, False, True],
        "observed": [1, 1, 0.3],
    }
    return {name: each[random.integers(len(each))] for name, each in options.items()}


def drawn_table(random, own, x):
    """Means lie from 0.05 to 0.95, and dearer arms tend to earn more."""
    means = random.uniform(0.05, 0.95, (1, A, 2)).repeat(X, axis=0)
    if own["world"] == "shared":
        means = np.einsum("xd,dam->xam", x[:, 0], random.uniform(0.05, 0.95, (3, A, 2)))
    elif own["world"] == "per arm":
        means = x @ random.uniform(0.05, 0.95, (3, 2))
    return cb.envs.table(
        {"no contexts": None, "shared": x[:, 0], "per arm": x}[own["world"]],
        means[..., 0],
        means.mean(axis=2, keepdims=True),
        available=random.uniform(size=(X, A)) < 0.7 if own["masked"] else None,
        resource_names=["cost"],
        **{name: own[name] for name in ("order", "noise", "null_arm")},
    )


def drawn_world(random, own):
    x = random.dirichlet(np.full(3, 0.5), (X, A))

    def phase():
        if not own["world"].endswith("price"):
            return drawn_table(random, own, x)
        market = random.uniform(size=X), random.integers(1, random.integers(8, 16), X) / 16
        return cb.envs.auctions(
            *market, bids=np.arange(17) / 16, rule=own["world"], order=own["order"]
        )

    env = phase() if own["phases"] == 1 else cb.envs.phases([phase(), phase()], [0, T // 2])
    delays = {"reward": own["reward_delay"], "cost": own["cost_delay"]}
    return cb.envs.delayed(env, observed=own["observed"], **delays)


def assert_not_behind(gains, what):
    """Either policy may end with one round's worth left."""
    assert gains.mean() >= -3 * gains.std(ddof=1) / N**0.5 - 1, f"{what}: {gains.mean():.3g}"


def check(seed):
    own, random = drawn_features(seed), np.random.default_rng([seed, 1])
    with jax.enable_x64(own["float64"]):
        env = drawn_world(random, own)
        # Where nothing stops a run, `uniform` would win by overspending.
        budget = T * (1.0 if own["stop"] == "never" else random.uniform(0.1, 0.6))
        rules = {name: own[name] for name in ("stop", "periods", "carry_over")}

        def played(policy, **goal):
            trials = cb.run_trials(env, policy, T, [budget], N, seed, trace=True, **rules, **goal)
            cb.invariants.check(trials)
            return jax.tree.map(np.asarray, trials)

        uniform = played(cb.policies.uniform(cb.oracles.arm_mean()))
        policy = cb.policies.auto(memory=T / 8 if own["phases"] > 1 else None)
        if own["goal"] == "reward":
            auto = played(policy)
            return assert_not_behind((auto.reward - uniform.reward)[0], "reward")
        by_period = uniform.trace.reward_mean.reshape(N, own["periods"] or 1, -1).mean(axis=(0, 2))
        floor = [cb.at_least("reward", by_period.min() / 2)]
        minimize = "cost" if own["goal"] == "minimize" else None
        auto = played(policy, constraints=floor, minimize=minimize)
        assert auto.met.item() >= 0.75, f"the floor is met in {auto.met.item():.0%}"
        gains = (uniform.spent - auto.spent)[..., 0] if minimize else auto.reward - uniform.reward
        return assert_not_behind(gains[0], own["goal"])


@pytest.mark.parametrize("seed", [8, 57, 94, 192, 496])
@pytest.mark.thorough(seed=[94, 192, 496])
def test_auto_keeps_the_invariants_beats_uniform_and_meets_an_easy_floor(seed):
    check(seed)


if __name__ == "__main__":
    warnings.simplefilter("error")
    for seed in range(*map(int, sys.argv[1:])):
        try:
            check(seed)
        except Exception as error:
            print(seed, type(error).__name__, str(error)[:200], drawn_features(seed), flush=True)
        if seed % 100 == 99:
            jax.clear_caches()
