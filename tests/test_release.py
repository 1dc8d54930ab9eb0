"""What commit c1b032f gave for every built-in factory.

`python -m tests.test_release` prints the pins, from whichever `cbwk_jax` it imports.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from cbwk_jax import envs, oracles, policies
from cbwk_jax.sweeps.fingerprint import describe
from tests.cases import NAMES, case, run

PINS = Path(__file__).parent / "samples" / "release-c1b032f.json"
TOTALS = ("reward", "spent", "rounds")


def fingerprint(name):
    env, policy = case(name)
    return dict(describe("", {"env": env, "policy": policy}))


def totals(name, **options):
    trials = run(*case(name), **options)
    return {key: np.asarray(getattr(trials, key), float).round(6).tolist() for key in TOTALS}


@pytest.fixture(scope="module")
def pins():
    return json.loads(PINS.read_text())


def test_every_factory_has_a_case():
    exported = {*envs.__all__, *oracles.__all__, *policies.__all__}
    inside_other_cases = {"compose", "ridge", "linear_class"}
    assert exported - set(NAMES) == inside_other_cases | {"Pacing", "Selection", "FunctionClass"}


@pytest.mark.parametrize("name", NAMES)
def test_fingerprints_are_the_releases(name, pins):
    assert fingerprint(name) == pins[name]["fingerprint"]


@pytest.mark.parametrize("name", NAMES)
def test_seeded_totals_are_the_releases(name, pins):
    found = totals(name)
    same = [np.isclose(found[key], pins[name][key], 1e-5, 1e-5).reshape(8, -1) for key in TOTALS]
    # On another processor rounding may flip a near tie, and that run then goes its own way.
    assert np.hstack(same).all(axis=1).sum() >= 6


if __name__ == "__main__":
    lines = (f'"{n}": {json.dumps({"fingerprint": fingerprint(n), **totals(n)})}' for n in NAMES)
    print("{\n" + ",\n".join(lines) + "\n}")
