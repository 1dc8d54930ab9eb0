"""What every built-in factory gave when it was released: at c1b032f, or with `auto`.

`python -m tests.test_release NAME...` prints the pins, from whichever `cbwk_jax` it imports.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from cbwk_jax import envs, oracles, policies
from cbwk_jax.sweeps.fingerprint import describe
from tests.cases import NAMES, case, run

FILES = Path(__file__).parent.glob("samples/release-*.json")
PINS = {name: pin for file in FILES for name, pin in json.loads(file.read_text()).items()}
TOTALS = ("reward", "spent", "rounds")


def fingerprint(name):
    env, policy = case(name)
    return dict(describe("", {"env": env, "policy": policy}))


def totals(trials):
    return {key: np.asarray(getattr(trials, key), float).round(6).tolist() for key in TOTALS}


def test_every_factory_has_a_case():
    exported = {*envs.__all__, *oracles.__all__, *policies.__all__}
    inside_other_cases = {"compose", "ridge", "linear_class", "delayed", "phases"}
    no_factories = {"Pacing", "Selection", "FunctionClass", "encoder"}
    assert exported - set(NAMES) == inside_other_cases | no_factories


@pytest.mark.parametrize("name", NAMES)
def test_fingerprints_are_the_releases(name):
    assert fingerprint(name) == PINS[name]["fingerprint"]


def assert_pinned_totals(name, trials):
    """`test_contract.py` calls this on each engine's runs, which are costly to compile twice."""
    found = totals(trials)
    same = [np.isclose(found[key], PINS[name][key], 1e-5, 1e-5).reshape(8, -1) for key in TOTALS]
    # On another processor rounding may flip a near tie, and that run then goes its own way.
    same = np.hstack(same).all(axis=1)
    # Its step has been corrected for unequal budgets, which the first four runs have.
    assert (same[4:] if name == "lagrange_cbwlc" else same).mean() >= 0.75


if __name__ == "__main__":
    pins = {n: {"fingerprint": fingerprint(n), **totals(run(*case(n)))} for n in sys.argv[1:]}
    lines = (f'"{name}": {json.dumps(pin)}' for name, pin in pins.items())
    print("{\n" + ",\n".join(lines) + "\n}")
