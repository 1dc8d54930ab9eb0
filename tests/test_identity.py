"""A resume never mixes two experiments, and never refuses the same one."""

import errno
import json
import linecache
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import cbwk_jax as cb
from cbwk_jax.core.description import Default, call_of, description, made_by
from cbwk_jax.engine.job import checked_job
from cbwk_jax.policies import _aupd
from cbwk_jax.policies._shared import queues
from cbwk_jax.storage import identity
from cbwk_jax.sweeps.spot_check import difference
from tests.cases import NAMES, case
from tests.helpers import TEXTBOOK, linear_table
from tests.test_sweep import contents, sample

AUPD = cb.policies.aupd(cb.oracles.ridge(**TEXTBOOK))
MINE = """
import jax, jax.numpy as jnp, cbwk_jax as cb
import mine as settings
GAIN = 1.0

class Plain:
    def __init__(self):
        self.floor = 0.0
plain = Plain()

@jax.jit
def helper(x):
    return 0.5 * x

@cb.component
class Mine(cb.policies.Pacing):
    STEP = 0.1
    RARE = 1e6
    KEY, TABLE = jax.random.key(0), list(range(99))

    @staticmethod
    def clipped(x):
        return jnp.minimum(x, 9.0)

    @property
    def start(self):
        return 0.25

    def init(self, problem):
        return jnp.zeros_like(problem.budgets) + self.start

    def prices(self, problem, state):
        return jnp.where(state > self.RARE, 0.0, state)

    def update(self, problem, state, observation, decision, feedback):
        # Follow the overspend.
        excess = settings.GAIN * helper(feedback.cost - problem.rate)
        return self.clipped(jnp.maximum(state + self.STEP * excess, plain.floor))
"""


@pytest.fixture
def define(monkeypatch):
    """As a notebook does when a cell is run again."""

    def run(*edit):
        source, module = MINE.replace(*edit or ("", "")), types.ModuleType("mine")
        assert not edit or source != MINE
        monkeypatch.setitem(sys.modules, "mine", module)
        entry = len(source), None, source.splitlines(keepends=True), "<cell>"
        monkeypatch.setitem(linecache.cache, "<cell>", entry)
        exec(compile(source, "<cell>", "exec"), vars(module))
        return module

    return run


def sweep(out, policy, n_trials=4):
    options = {"out": out, "progress": False, "regret": False}
    return cb.sweep(linear_table(), {"p": policy}, 50, [5, 12.1], n_trials, **options)


def composed(module):
    return cb.policies.compose(cb.oracles.exact(), module.Mine())


def test_an_edit_that_changes_the_computation_is_refused(tmp_path, define):
    sweep(tmp_path, composed(define()))
    before = contents(tmp_path)
    for edit in [
        ("STEP = 0.1", "STEP = 0.2"),
        ("RARE = 1e6", "RARE = 2e6"),  # which no short run would show
        ("x, 9.0", "x, 8.0"),
        ("    STEP =", "    def queue(s, p, state): return -state\n    STEP ="),
        ("0.25", "0.75"),
        ("0.5 * x", "0.6 * x"),
        ("GAIN = 1.0", "GAIN = 2.0"),
        ("floor = 0.0", "floor = 0.1"),
    ]:
        with pytest.raises(ValueError, match="different experiment: 'p' computes something else"):
            sweep(tmp_path, composed(define(*edit)), 6)
    assert contents(tmp_path) == before


def test_after_an_upgrade_a_users_part_is_judged_by_what_it_plays(tmp_path, define, monkeypatch):
    sweep(tmp_path, composed(define()))
    monkeypatch.setattr(identity, "build", lambda: "another")
    with pytest.raises(ValueError, match="'p' now plays otherwise"):
        sweep(tmp_path, composed(define("STEP = 0.1", "STEP = 0.2")), 6)
    assert sweep(tmp_path, composed(define("RARE = 1e6", "RARE = 2e6")), 6).sizes["trial"] == 6


def test_a_built_in_part_is_stored_as_its_public_call():
    rewards = np.array([[0.5, 1]])
    env = cb.envs.table(None, rewards, [[[1], [2]]])
    rewards *= 2
    policy = cb.policies.aupd(cb.oracles.ridge(beta=np.float32(0.1)), v_scale=2.0)
    now = description({"env": env, "p": policy})
    assert {key: text for key, text in now.items() if not isinstance(text, Default)} == {
        "env": "table",
        "env.features": "None",
        "env.rewards": "[[0.5, 1.0]]",
        "env.costs": "[[[1.0], [2.0]]]",
        "p": "aupd",
        "p.oracle": "ridge",
        "p.oracle.beta": "0.1",
        "p.v_scale": "2",
    }
    older = {key: text for key, text in now.items() if key not in ("p.units", "p.v_scale")}
    assert identity.differences(older | {"p.oracle.reg": "3"}, now) == [
        "p.oracle.reg was 3 and is now 1",
        "p.v_scale was unset and is now 2",
    ]


def test_every_factory_remembers_its_call():
    for name in NAMES:
        assert all(call_of(part) for part in case(name)), name


def test_comments_names_and_dead_code_are_no_difference(tmp_path, define):
    first = sweep(tmp_path, composed(define()))
    reworded = '"""New words."""\n        unused = state + 1  # and others'
    module = define("# Follow the overspend.", reworded)
    xr.testing.assert_equal(sweep(tmp_path, composed(module), 6).reward[..., :4], first.reward)


def test_a_constant_changed_in_place_is_played_and_not_the_compiled_one(tmp_path, define):
    module = define()
    first = sweep(tmp_path / "a", composed(module))
    module.Mine.STEP = 3.0
    with pytest.raises(ValueError, match="computes something else"):
        sweep(tmp_path / "a", composed(module), 6)
    assert (sweep(tmp_path / "b", composed(module)).reward != first.reward).any()


@pytest.mark.thorough
def test_an_optimisers_settings_are_part_of_the_experiment(tmp_path, monkeypatch):
    def neural(rate):
        return cb.policies.greedy(cb.oracles.neural(hidden=(2,), optimiser=optax.sgd(rate)))

    def full(*args):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr("cbwk_jax.sweeps.batches.play_batch", full)  # the manifest is enough
    with pytest.raises(OSError, match="full"):
        sweep(tmp_path, neural(0.1))
    with pytest.raises(ValueError, match="'p' computes something else"):
        sweep(tmp_path, neural(0.2))


def release(advance):
    """Stands for a later release, whose AUPD is another class."""

    @cb.component
    class VirtualQueue(_aupd.VirtualQueue):
        __module__ = _aupd.__name__

        def update(self, problem, state, observation, decision, feedback):
            return advance(state, decision.cost_estimate, problem.rate)

    policy = cb.policies.compose(cb.oracles.ridge(**TEXTBOOK), VirtualQueue(np.float32(1), True))
    return made_by(call_of(AUPD), policy)


def test_a_release_is_judged_by_what_it_plays(tmp_path):
    first = sweep(tmp_path, AUPD)
    changed = release(lambda q, c, b: jnp.maximum(q + c - 0.99 * b, 0))
    before = contents(tmp_path)
    message = "'p' now plays otherwise: at budget 5, 4 of 4 stored trials differ by round"
    with pytest.raises(ValueError, match=message):
        sweep(tmp_path, changed, 6)
    with pytest.warns(UserWarning, match=message):
        xr.testing.assert_identical(sweep(tmp_path, changed), first)
    assert contents(tmp_path) == before
    rounded_otherwise = release(lambda q, c, b: jax.nn.relu(q + (c - b)))
    assert sweep(tmp_path, rounded_otherwise, 6).sizes["trial"] == 6


def test_a_built_in_patched_in_this_process_is_played_anew(tmp_path, monkeypatch):
    policy = release(lambda q, c, b: queues.advance_queue(q, c, b))
    sweep(tmp_path, policy)
    monkeypatch.setattr(queues, "advance_queue", lambda q, c, b: q + 2 * c)
    with pytest.raises(ValueError, match="now plays otherwise"):
        sweep(tmp_path, policy, 6)


def test_batches_without_curves_are_judged_by_their_totals(tmp_path):
    """A folder that began in format 1 or 2 keeps such batches after it was upgraded."""
    sweep(tmp_path, AUPD)
    (path,) = tmp_path.glob("trials-*")
    with np.load(path) as stored:
        arrays = {name: stored[name] for name in stored if name != "reference"}
    same = release(lambda q, c, b: jax.nn.relu(q + (c - b)))
    np.savez(path, **arrays | {"reward": 1.01 * arrays["reward"]})
    with pytest.raises(ValueError, match="'p' now plays otherwise.* 4 of 4 stored trials"):
        sweep(tmp_path, same, 6)
    np.savez(path, **arrays)
    assert sweep(tmp_path, same, 6).sizes["trial"] == 6


def test_format_1_opens_without_the_users_part_and_is_not_resumed_with_it(tmp_path, define):
    folder = sample("format-1-own-part", tmp_path)
    assert cb.load(folder).sizes["trial"] == 4
    with pytest.raises(ValueError, match="too old to resume"):
        sweep(folder, composed(define()), 6)


def test_numpys_spelling_of_a_budget_is_no_difference(tmp_path):
    def swept(n):
        return cb.sweep(linear_table(), {"p": AUPD}, 50, [5, 1e6], n, out=tmp_path, progress=False)

    with np.printoptions(legacy="1.25"):
        swept(2)
    assert (
        "1000000.0]]" in json.loads(contents(tmp_path)["experiment.json"])["experiment"]["budgets"]
    )
    assert swept(3).sizes["trial"] == 3


def test_runs_that_rounding_sends_apart_are_no_difference():
    job = checked_job(linear_table(), 50, [5], 32, 0, 0)
    labels = {"policies": ["p"], "budgets": [[5]], "rounds": range(1, 51)}

    def batch(parted):
        reward = 1.0 + (np.arange(32) < parted).reshape(1, 1, 32)
        return {"trials": np.array([0, 32]), "reward": reward, "spent": np.ones((1, 1, 32, 2))}

    def verdict(stored, by_rounding):
        def play(world, start, stop):
            return batch(0 if world is job else by_rounding)

        return difference([batch(stored)], play, job, labels, is_suspect=False)

    assert not verdict(3, 0) and not verdict(20, 14) and not verdict(32, 30)
    assert "9 of 32" in verdict(9, 0) and "30 of 32" in verdict(30, 14)
