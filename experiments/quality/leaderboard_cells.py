"""The leaderboard's instances. A cell is one of them at one budget."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

import cbwk_jax as cb
from cbwk_jax.types import Environment, component
from experiments.recording import (
    MSLR,
    ROUTING,
)

HORIZON = 4000
BUDGETS = (HORIZON**0.5, HORIZON**0.75, 0.3 * HORIZON)
NOISES = ("Gaussian", "Bernoulli", "heavy-tailed")
CONTEXTS = ("none", "linear", "non-linear")
SCALE = 0.1  # of the Gaussian and the heavy-tailed noise
UNIT = {"reward_range": (0, 1), "cost_range": (0, 1)}


@dataclass(frozen=True)
class Instance:
    name: str
    env: Environment
    noise: str = "applied"
    contexts: str = "applied"
    budgets: tuple[float, ...] = BUDGETS
    # Costs that no feature predicts are left to each arm's mean, as in the AUPD paper.
    costs_by_arm: bool = False


@component
class Like(Environment):
    """Another world, for subclasses to change a part of."""

    world: Environment

    @property
    def spec(self) -> cb.types.Spec:
        return self.world.spec

    def instance(self, draws: Any) -> Any:
        return self.world.instance(draws)

    def context(self, instance: Any, draws: Any) -> Any:
        return self.world.context(instance, draws)

    def features(self, instance: Any, context: Any) -> Any:
        return self.world.features(instance, context)

    def mean(self, instance: Any, context: Any, arm: Any) -> Any:
        return self.world.mean(instance, context, arm)

    def support(self, instance: Any) -> Any:
        return self.world.support(instance)

    def noise(self, draws: Any) -> Any:
        return self.world.noise(draws)

    def observe(self, mean: Any, arm: Any, noise: Any) -> Any:
        return self.world.observe(mean, arm, noise)


@component
class HeavyTailed(Like):
    """Student's noise, with 3 degrees of freedom."""

    def noise(self, draws: Any) -> Any:
        normal = draws.normal("noise", (4, 1 + self.spec.n_resources))
        return normal[0] / jnp.sqrt((normal[1:] ** 2).sum(axis=0))  # its variance is 1

    def observe(self, mean: Any, arm: Any, noise: Any) -> Any:
        return mean + SCALE * noise


@component
class FreshArms(Like):
    """Each trial draws its arms' means. Costs rise with rewards, but loosely."""

    def instance(self, draws: Any) -> Any:
        drawn = draws.uniform("arms", (self.spec.n_arms, 1 + self.spec.n_resources))
        rewards = 0.1 + 0.85 * drawn[:, :1]
        return jnp.hstack([rewards, 0.02 + 0.95 * ((rewards + drawn[:, 1:]) / 2) ** 2])

    def mean(self, instance: Any, context: Any, arm: Any) -> Any:
        return instance[arm]


def without_contexts(random: Any, k: int, **options: Any) -> Environment:
    """3 to 12 arms."""
    a = random.randint(3, 13)
    return FreshArms(cb.envs.table(None, np.ones((1, a)), np.ones((1, a, k)), **options))


def linear(random: Any, k: int, **options: Any) -> Environment:
    """5 to 20 arms and 4 to 16 features, with fresh coefficients in each trial."""
    a, d, seed = random.randint([5, 4, 0], [21, 17, 2**31])
    return cb.envs.linear(n_arms=a, n_features=d, n_resources=k, seed=seed, **options)


def non_linear(random: Any, k: int, **options: Any) -> Environment:
    """3 to 8 arms share 2 to 6 traits. Each mean is a sigmoid of a quadratic in them."""
    a, d = random.randint([3, 2], [9, 7])
    traits = random.uniform(-1, 1, (1000, d))
    slopes, bends = random.normal(size=(2, d, a * (1 + k))) * (3 / d) ** 0.5
    logits = (traits @ slopes + 0.7 * ((traits @ bends) ** 2 - 1)).reshape(1000, a, 1 + k)
    means = 1 / (1 + np.exp(-0.8 * logits - random.normal(0, 0.7, (a, 1 + k))))
    features = np.column_stack([np.ones(1000), traits]) / (1 + d) ** 0.5
    return cb.envs.table(features, means[..., 0], means[..., 1:], **UNIT, **options)


def generated_instances(seed: int) -> list[Instance]:
    """Every noise and kind of context, with and without a null arm, and 1 to 3 resources."""
    makers = dict(zip(CONTEXTS, (without_contexts, linear, non_linear), strict=True))
    instances = []
    for i, (noise, contexts, null_arm) in enumerate(
        itertools.product(NOISES, CONTEXTS, (True, False))
    ):
        random = np.random.RandomState([seed, i])
        scale = "bernoulli" if noise == "Bernoulli" else SCALE
        env = makers[contexts](random, random.randint(1, 4), noise=scale, null_arm=null_arm)
        sizes = f"A={env.spec.n_arms}{'+null' * null_arm} K={env.spec.n_resources}"
        env = HeavyTailed(env) if noise == "heavy-tailed" else env
        instances.append(Instance(f"{noise}, {contexts}, {sizes}", env, noise, contexts))
    return instances


def routing(path: Path, **options: Any) -> Environment:
    columns = {"context": "prompt", "arm": "model", "reward": "quality", "costs": "cost_usd"}
    features = {"features": ["task", "prompt_chars", "prompt_digits"], "shared_context": True}
    return cb.envs.from_frame(pd.read_csv(path), **(columns | features | options))


def applied_instances(seed: int, data: Path) -> list[Instance]:
    # One unit of budget is the mean price of a call.
    dollars = tuple(np.multiply(BUDGETS, pd.read_csv(data / ROUTING).cost_usd.mean()))
    return [
        Instance("pricing", cb.envs.pricing(seed=seed)),
        Instance("deferral", cb.envs.deferral(seed=seed)),
        Instance("routing", routing(data / ROUTING), budgets=dollars),
        Instance("MSLR", cb.envs.ranking(cb.data.read_ranking(data / MSLR)), costs_by_arm=True),
    ]
