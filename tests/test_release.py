"""What every built-in factory gave when it was released: at c1b032f, or with `auto`.

The totals of `auto`, `bayes` and `best_mix` are those of their present rules.

`python -m tests.test_release NAME...` prints the pins, from whichever `cbwk_jax` it imports.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from cbwk_jax import envs, oracles, policies
from cbwk_jax.cli.options import ORACLES, POLICIES, WITHOUT_UNITS
from cbwk_jax.core.description import description
from cbwk_jax.migrations.agents import (
    described_by_class,
    differences_by_class,
    with_first_defaults,
)
from cbwk_jax.migrations.sweeps import ranges_with_headroom
from tests.cases import NAMES, case, run

FILES = Path(__file__).parent.glob("samples/release-*.json")
PINS = {name: pin for file in FILES for name, pin in json.loads(file.read_text()).items()}
TOTALS = ("reward", "spent", "rounds")


def released_case(name):
    env, policy = case(name)
    return env, with_first_defaults(policy)


def fingerprint(name):
    env, policy = released_case(name)
    return described_by_class({"env": env, "policy": policy})


def totals(trials):
    return {key: np.asarray(getattr(trials, key), float).round(6).tolist() for key in TOTALS}


def test_every_factory_has_a_case():
    exported = {*envs.__all__, *oracles.__all__, *policies.__all__}
    inside_other_cases = {"compose", "forgetting", "ridge", "linear_class", "delayed", "phases"}
    inside_other_cases |= {"auctions", "kaplan_meier", "linear_bid", "paced_bid"}  # test_auctions
    inside_other_cases |= {"market", "log_linear"}  # feature_cases
    no_factories = {"Pacing", "Selection", "FunctionClass", "encoder"}
    assert exported - set(NAMES) == inside_other_cases | no_factories


@pytest.mark.parametrize("name", NAMES)
def test_fingerprints_are_the_releases(name):
    env, policy = released_case(name)
    pinned = PINS[name]["fingerprint"]
    pinned = pinned | ranges_with_headroom(pinned, fingerprint(name), env.spec)
    assert not differences_by_class(pinned, {"env": env, "policy": policy})


@pytest.mark.parametrize("name", [*ORACLES, *sorted(set(POLICIES) - {"auto"})])
def test_the_changelogs_upgrade_step_gives_the_released_part(name):
    factory = getattr(oracles, name, None) or partial(getattr(policies, name), oracles.exact())
    step = {} if name in WITHOUT_UNITS else {"units": "raw"}
    step |= {"prior": 0} if name in ORACLES and name != "exact" else {}
    assert description({"": factory(**step)}) == description({"": with_first_defaults(factory())})


def assert_pinned_totals(name, trials):
    """For a run of the `released_case`."""
    found = totals(trials)
    same = [np.isclose(found[key], PINS[name][key], 1e-5, 1e-5).reshape(8, -1) for key in TOTALS]
    # On another processor rounding may flip a near tie, and that run then goes its own way.
    same = np.hstack(same).all(axis=1)
    # Its step has been corrected for unequal budgets, which the first four runs have.
    assert (same[4:] if name == "lagrange_cbwlc" else same).mean() >= 0.75


if __name__ == "__main__":
    pins = {
        n: {"fingerprint": fingerprint(n), **totals(run(*released_case(n)))} for n in sys.argv[1:]
    }
    lines = (f'"{name}": {json.dumps(pin)}' for name, pin in pins.items())
    print("{\n" + ",\n".join(lines) + "\n}")
