"""Posted prices with limited stock."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import take
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.envs._pool import Table, block_per_arm, in_blocks, pool_generator
from cbwk_jax.envs._table import table
from cbwk_jax.types import Environment, component


@component
class Pricing(Table):
    prices: Array

    def noise(self, draws: Draws) -> Array:
        return draws.uniform("noise")

    def observe(self, mean: Array, arm: Array, noise: Array) -> Array:
        sold = noise < mean[1]
        return jnp.where(sold, jnp.stack([take(self.prices, arm), jnp.ones(())]), 0.0)


@factory
def pricing(
    *,
    prices: Any = (0.2, 0.4, 0.6, 0.8, 1.0),
    n_traits: int = 3,
    spread: float = 0.1,
    n_contexts: int = 1000,
    null_arm: bool = True,
    seed: int = 0,
) -> Environment:
    """Offer each customer one price. A sale earns that price and uses one item of the stock.

    A customer's valuation is logistic, around a weighted mean of traits drawn from U[0, 1]
    times the top price. Each arm has its own block of features: 1 and the centred traits.

    Args:
        prices: The arms.
        n_traits: Per customer.
        spread: The valuation's logistic scale, as a share of the top price.
        n_contexts: Customers in the pool.
        null_arm: Allow making no offer.
        seed: Draws the pool and the traits' weights.
    """
    offers = checks.array("prices", prices, above=0)
    if offers.ndim != 1 or not offers.size:
        raise ValueError(f"prices must be a list of numbers, got {prices!r}")
    d = checks.count("n_traits", n_traits)
    random = pool_generator(n_contexts, len(offers) ** 2 * (d + 1), seed)
    traits = random.uniform(size=(n_contexts, d))
    worth = traits @ random.dirichlet(np.ones(d))
    gap = (worth[:, None] - offers / offers.max()) / checks.number("spread", spread, above=0)
    chance = (1 + np.tanh(gap / 2)) / 2
    means = table(
        block_per_arm(2 * traits - 1, len(offers)),
        offers * chance,
        chance[..., None],
        null_arm=null_arm,
        reward_range=(0, offers.max()),
        cost_range=(0, 1),
        arm_names=[f"price {offer:g}" for offer in offers],
        resource_names=["stock"],
    )
    return Pricing(**vars(in_blocks(means)), prices=offers)
