"""The court-appearance study of Chzhen et al. 2023: two spending budgets and eight on fairness."""

from __future__ import annotations

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import take
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.types import Environment, Spec, State, component

_THETA = (-1.0, 1.0, 1.0, 2.0, 2.0)
_ARMS = ("control", "voucher", "ride")
_GAPS = tuple(itertools.product(("ride", "voucher"), (0, 1), (1, -1)))
_RESOURCES = ("rides", "vouchers", *(f"{a} gap, group {h}, {s:+}" for a, h, s in _GAPS))
_LOG2_POINTS = 13


def _costs(group: int, arm: str) -> list[float]:
    gaps = [sign * (arm == helped) * (2 * (group == h) - 1) for helped, h, sign in _GAPS]
    return [arm == "ride", arm == "voucher", *gaps]


@component
class Rideshare(Environment):
    """A context is (age, proximity, poverty, group)."""

    spec: Spec
    costs: Array
    people: Array

    def context(self, instance: State, draws: Draws) -> Array:
        person = draws.uniform("context", (4,))
        return jnp.where(jnp.arange(4) == 3, jnp.round(person), person)

    def features(self, instance: State, context: Array) -> Array:
        age, near, poor, group = context
        first = 1 - group
        # Each arm keeps age, and its own two features.
        kept = jnp.array([[1.0, 0, 0, 0, 0], [1, 1, 1, 0, 0], [1, 0, 0, 1, 1]])
        return kept * jnp.stack([age, near, near * first, poor, poor * first])

    def mean(self, instance: State, context: Array, arm: Array) -> Array:
        reward = jax.nn.sigmoid(take(self.features(instance, context), arm) @ jnp.array(_THETA))
        return jnp.concatenate([reward[None], take(self.costs, context[3].astype(jnp.int32), arm)])

    def noise(self, draws: Draws) -> Array:
        return draws.uniform("noise")

    def observe(self, mean: Array, arm: Array, noise: Array) -> Array:
        return jnp.where(jnp.arange(len(mean)) == 0, noise < mean[0], mean)

    def support(self, instance: State) -> tuple[Array, Array]:
        return self.people, jnp.full(len(self.people), 1 / len(self.people))


@factory
def rideshare() -> Environment:
    """Help people appear in court with nothing, a voucher or a ride, fairly across two groups.

    Reward is Bernoulli and logistic in the five features. The ten costs are known and
    noiseless, so give a policy `cost_oracle=exact()`. They are rides, vouchers, and then each
    kind of help's gap between the groups, with both signs. The study's budgets per round are
    0.05, 0.2 and eight times a tolerance, under `stop="never"`.

    Contexts are continuous; the fluid value integrates over 16,384 Sobol points.
    """
    from scipy.stats import qmc

    points = qmc.Sobol(3, scramble=False).random_base2(_LOG2_POINTS) + 0.5 ** (_LOG2_POINTS + 1)
    people = np.vstack([np.pad(points, ((0, 0), (0, 1)), constant_values=g) for g in (0, 1)])
    ranges = checks.array("ranges", [(0, 1)] * 3 + [(-1, 1)] * len(_GAPS))
    spec = Spec(ranges, len(_ARMS), len(_THETA), False, _ARMS, _RESOURCES)
    costs = [[_costs(group, arm) for arm in _ARMS] for group in (0, 1)]
    return Rideshare(spec, jnp.asarray(costs, float), jnp.asarray(people, float))
