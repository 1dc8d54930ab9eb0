"""Environments: each draws an instance per trial, then a context and an outcome per round."""

from cbwk_jax.envs._auctions import auctions
from cbwk_jax.envs._deferral import deferral
from cbwk_jax.envs._delayed import delayed
from cbwk_jax.envs._frame import encoder, from_frame
from cbwk_jax.envs._linear import linear
from cbwk_jax.envs._market import market
from cbwk_jax.envs._phases import phases
from cbwk_jax.envs._pricing import pricing
from cbwk_jax.envs._ranking import ranking
from cbwk_jax.envs._rideshare import rideshare
from cbwk_jax.envs._table import table

__all__ = [
    "auctions",
    "deferral",
    "delayed",
    "encoder",
    "from_frame",
    "linear",
    "market",
    "phases",
    "pricing",
    "ranking",
    "rideshare",
    "table",
]
