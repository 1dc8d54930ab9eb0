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


def totals(trials):
    return {key: np.asarray(getattr(trials, key), float).round(6).tolist() for key in TOTALS}


def test_every_factory_has_a_case():
    exported = {*envs.__all__, *oracles.__all__, *policies.__all__}
    inside_other_cases = {"compose", "ridge", "linear_class"}
    assert exported - set(NAMES) == inside_other_cases | {"Pacing", "Selection", "FunctionClass"}


@pytest.mark.parametrize("name", NAMES)
def test_fingerprints_are_the_releases(name):
    assert fingerprint(name) == json.loads(PINS.read_text())[name]["fingerprint"]


def assert_pinned_totals(name, trials):
    """`test_contract.py` calls this on each engine's runs, which are costly to compile twice."""
    found, pins = totals(trials), json.loads(PINS.read_text())
    same = [np.isclose(found[key], pins[name][key], 1e-5, 1e-5).reshape(8, -1) for key in TOTALS]
    # On another processor rounding may flip a near tie, and that run then goes its own way.
    assert np.hstack(same).all(axis=1).sum() >= 6


if __name__ == "__main__":
    pins = {n: {"fingerprint": fingerprint(n), **totals(run(*case(n)))} for n in NAMES}
    lines = (f'"{name}": {json.dumps(pin)}' for name, pin in pins.items())
    print("{\n" + ",\n".join(lines) + "\n}")
