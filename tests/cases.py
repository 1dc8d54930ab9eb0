"""One small job for every built-in factory, shared so that each compiles once."""

import jax
import numpy as np

import cbwk_jax as cb
from cbwk_jax import envs, oracles, policies
from cbwk_jax.cli.options import ORACLES, POLICIES
from tests.helpers import linear_table, shared_table
from tests.worlds import World

SMALL = {
    "neural": {"hidden": (4,), "steps": 3},
    "boosted_trees": {"n_trees": 2, "depth": 2, "n_bins": 4},
}


def first_feature(slope, x):
    return slope * x[0]


PLAYERS = {name: getattr(policies, name)(oracles.ridge()) for name in POLICIES if name != "auto"}
PLAYERS |= {
    name: policies.aupd(getattr(oracles, name)(**SMALL.get(name, {})))
    for name in ORACLES
    if name != "ridge"
}
PLAYERS |= {
    "auto": policies.auto(),
    "fixed": policies.fixed(1),
    "best_mix": policies.best_mix(linear_table()),
    "self_normalised": policies.aupd(
        oracles.ridge(radius=oracles.self_normalised(noise=0.1, norm=1))
    ),
    "prior": policies.aupd(oracles.ridge(prior=[1, 0, 0])),
    "two_stage": policies.square_cbwk(oracles.logistic(), two_stage=2),
    "in_unit_ranges": policies.in_unit_ranges(
        policies.aupd(oracles.arm_mean(), cost_oracle=oracles.logistic())
    ),
    "finite_class": policies.aupd(
        oracles.regression_bounds(oracles.finite_class(first_feature, [0.2, 0.5, 0.9]))
    ),
}
WORLDS = {
    "linear": lambda: envs.linear(n_arms=3, n_features=3, n_contexts=20),
    "pricing": lambda: envs.pricing(prices=[0.3, 0.7], n_traits=1, n_contexts=20),
    "deferral": lambda: envs.deferral(n_topics=1, n_contexts=20),
    "ranking": lambda: envs.ranking(cb.data.ranking_stand_in(n_queries=9, n_arms=3), scale=False),
    "rideshare": envs.rideshare,
    "from_frame": lambda: envs.from_frame(
        cb.data.routing_stand_in(n_prompts=20),
        context="prompt",
        arm="model",
        reward="quality",
        costs="cost_usd",
        noise=0.01,
    ),
    "table": lambda: linear_table(weights=range(30)),
    "shared": lambda: shared_table(noise=["bernoulli", 0.1]),
}
NAMES = [*PLAYERS, *WORLDS]


def case(name):
    if name in PLAYERS:
        return linear_table(), PLAYERS[name]
    if name == "shared":
        return WORLDS[name](), policies.auto()
    oracle = oracles.arm_mean() if name == "ranking" else oracles.ridge()
    return WORLDS[name](), policies.aupd(oracle)


def feature_cases():
    """Jobs with the parts and the rules that `case` leaves out: an env, a policy and options.

    Their horizon is at most 70.
    """
    random, ridge, auto = np.random.default_rng(0), oracles.ridge(), policies.auto()
    market = random.random(70), random.integers(30, size=70)
    wide = envs.linear(n_arms=20, n_features=16, n_contexts=9, null_arm=True)
    busy = World("shuffled", starts=(0, 20), masked=True, reward_delay=4, cost_delay=range(3)).env
    first_price = envs.auctions(*market, bids=range(40), rule="first_price", order="shuffled")
    rivals = [cb.Bidder(policies.paced_bid(), budget) for budget in (200, 300)]
    return {
        "wide": (wide, policies.aupd(ridge), {}),
        "wide auto": (wide, auto, {"stop": "skip"}),
        "busy": (busy, auto, {"periods": 3, "carry_over": True}),
        "late network": (busy, PLAYERS["neural"], {}),
        "forgetting": (linear_table(), policies.paced(oracles.forgetting(ridge, 20)), {}),
        "floor": (linear_table(), auto, {"constraints": [cb.at_least("reward", 0.3)]}),
        "linear_bid": (envs.auctions(*market, order="random"), policies.linear_bid(20), {}),
        "paced_bid": (first_price, policies.paced_bid(), {}),
        "auto bidding": (first_price, auto, {}),
        "market": (envs.market(random.random((9, 3)) * 40, rivals), policies.paced_bid(), {}),
        "log_linear": (linear_table(), policies.log_linear(ridge, [0, 1]), {"periods": 2}),
    }


def run(env, policy, seed=0, **options):
    budgets = [[8, 12], [40, 40]] if env.spec.n_resources == 2 else [8, 40]
    options = {"trace": True, "devices": jax.devices()[:1]} | options
    return cb.run_trials(env, policy, 70, budgets, 4, seed, **options)
