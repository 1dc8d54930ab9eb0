import errno
import json
import os
import shutil
import warnings
from pathlib import Path

import filelock
import numpy as np
import pytest
import xarray as xr
from scipy import stats

import cbwk_jax as cb
from cbwk_jax.migrations import sweeps as migrations
from cbwk_jax.sweeps import manifest
from tests.helpers import TEXTBOOK, arms, linear_arrays, linear_table, one_context
from tests.test_engine import Faulty
from tests.test_kernel_engine import Printing


def aupd(beta=0.3, v_scale=1.0):
    return cb.policies.aupd(cb.oracles.ridge(beta=beta), v_scale=v_scale)


def sweep(out=None, **changes):
    arguments = {
        "env": linear_table(),
        "policies": {"aupd": aupd()},
        "horizon": 50,
        "budgets": [5, 12.1],
    }
    return cb.sweep(
        **arguments | {"n_trials": 14, "batch_size": 6, "out": out, "progress": False} | changes
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.thorough(engine=["scan"])
def test_a_sweep_is_run_trials_with_labels(compilations, engine):
    env = cb.envs.linear(n_arms=3, n_features=3, n_contexts=20, null_arm=True)
    sweep(env=env, n_trials=6)
    with compilations() as seen:
        results = sweep(env=env, seed=3)
    assert not seen  # not even for the last, short batch
    trials, fluid = (
        cb.run_trials(env, aupd(), 50, [5, 12.1], 14, 3),
        cb.fluid_value(env, 50, [5, 12.1], 14, 3),
    )
    assert results.reward.dims == ("policy", "budget", "trial")
    one = results.sel(policy="aupd", budget=12.1)
    for found, expected in [
        (one.reward, trials.reward[1]),
        (one.regret, fluid[1] - trials.reward[1]),
        (one.spent, trials.spent[1]),
        (one.rounds, trials.rounds[1]),
        (one.pulls, trials.pulls[1].mean(0)),
        (one.curve_spent, trials.curve.spent[1].mean(0)),
        (one.curve_reward_std, trials.curve.reward[1].std(0, ddof=1)),
        (one.curve_regret[-1], one.regret.mean()),
    ]:
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    assert (
        results.attrs["seed"] == 3
        and "jaxlib" in results.attrs["versions"]
        and results.attrs["device"]
    )


@pytest.mark.thorough(engine=["scan"])
def test_a_grid_compiles_once_and_equals_its_points(compilations, engine, on_cpu):
    with compilations() as seen:
        results = sweep(
            policies={"g": cb.grid(aupd, beta=[0, 0.3, 1], v_scale=[0.5, 2])},
            regret=False,
            horizon=41,
        )
    # A kernel starts a run, and another plays it. A process also probes XLA's options, once.
    seen = [name for name in seen if name != "jit(<lambda>)"]
    assert seen == (["kernel"] * 2 if engine == "kernel" else ["jit(_spread)"])
    cube = results.reward.set_index(policy=["beta", "v_scale"]).unstack()
    for beta, v_scale in [(0, 2), (1, 0.5)]:
        expected = cb.run_trials(linear_table(), aupd(beta, v_scale), 41, [5, 12.1], 14).reward
        np.testing.assert_allclose(cube.sel(beta=beta, v_scale=v_scale), expected, rtol=1e-5)


@pytest.mark.thorough
def test_a_grid_over_shapes_and_refitting_oracles(engine):
    def make(first_refit, reg):
        return cb.policies.aupd(cb.oracles.logistic(first_refit=first_refit, reg=reg, growth=3))

    results = sweep(
        policies={"g": cb.grid(make, first_refit=[4, 9], reg=[0.1, 5]), "plain": aupd()}
    )
    expected = cb.run_trials(linear_table(), make(9, 5), 50, [5, 12.1], 14).reward
    np.testing.assert_allclose(
        results.reward.sel(policy="g(first_refit=9, reg=5.0)"), expected, rtol=1e-5
    )


def test_a_grid_over_policies_with_like_fields_plays_each():
    def make(name):
        return getattr(cb.policies, name)(cb.oracles.arm_mean())

    env, grid = one_context([1.0, 0.0], [0.0, 0.0]), cb.grid(make, name=["greedy", "uniform"])
    rewards = sweep(env=env, policies={"g": grid}).reward.mean(["budget", "trial"])
    np.testing.assert_allclose(rewards, [50, 25], rtol=0.1)


def test_it_resumes_extends_and_can_be_asked_for_less(tmp_path, monkeypatch):
    whole = sweep()
    sweep(tmp_path, n_trials=8)
    xr.testing.assert_allclose(sweep(tmp_path), whole, rtol=1e-6)
    before = contents(tmp_path)
    xr.testing.assert_allclose(sweep(tmp_path, n_trials=7), sweep(n_trials=7), rtol=1e-6)
    monkeypatch.setattr("cbwk_jax.sweeps.batches.play_batch", None)
    xr.testing.assert_identical(sweep(tmp_path), cb.load(tmp_path))
    assert contents(tmp_path) == before


def nudged_table():
    features, rewards, costs = linear_arrays()
    rewards[7, 1] += 1e-6
    return cb.envs.table(
        features, rewards, costs, noise=0.1, null_arm=True, reward_range=(0, 1), cost_range=(0, 1)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"horizon": 51}, "horizon"),
        ({"budgets": [5, 12.2]}, "budgets"),
        ({"stop": "paper"}, "stop"),
        ({"env": nudged_table()}, "env.rewards"),
        ({"policies": {"aupd": aupd(beta=0.31)}}, "beta was 0.3 and is now 0.31"),
        (
            {"policies": {"aupd": cb.policies.greedy(cb.oracles.ridge())}},
            "was aupd and is now greedy",
        ),
        ({"policies": {"aupd": aupd(), "more": aupd()}}, "policy names"),
    ],
)
def test_another_experiment_is_refused_and_changes_nothing(tmp_path, change, message):
    sweep(tmp_path, n_trials=6)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"different experiment.*{message}"):
        sweep(tmp_path, **change)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("damage", ["cut", "flip", "empty", "foreign"])
@pytest.mark.thorough(damage=["flip", "empty"])
def test_a_damaged_batch_is_named_and_only_it_is_played_again(tmp_path, damage):
    whole = sweep(tmp_path / "a")
    batch = sorted((tmp_path / "a").glob("trials-*"))[1]
    data = bytearray(batch.read_bytes())
    if damage == "foreign":
        sweep(tmp_path / "b", seed=1)
        data = (tmp_path / "b" / batch.name).read_bytes()
    elif damage == "flip":
        data[len(data) // 3 : len(data) // 3 + 300] = bytes(300 * [7])
    batch.write_bytes({"cut": data[:999], "empty": b""}.get(damage, data))
    for attempt in (cb.load, sweep):
        with pytest.raises(ValueError, match=f"{batch.name} is damaged"):
            attempt(tmp_path / "a")
    batch.unlink()
    with pytest.warns(UserWarning, match="8 of 14 trials"):
        assert cb.load(tmp_path / "a").trial.values.tolist() == [*range(6), 12, 13]
    xr.testing.assert_identical(sweep(tmp_path / "a"), whole)


def test_a_full_disk_loses_no_finished_batch(tmp_path, monkeypatch):
    def fail_after_one_batch(descriptor):
        if list(tmp_path.glob("trials-*")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="could not write.*No space"):
        patch.setattr(os, "fsync", fail_after_one_batch)
        sweep(tmp_path)
    assert not list(tmp_path.glob(".*partial"))
    with pytest.warns(UserWarning, match="6 of 14"):
        cb.load(tmp_path)
    xr.testing.assert_identical(sweep(tmp_path), sweep())


def test_a_second_writer_a_foreign_folder_and_a_newer_format_are_refused(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(RuntimeError, match="another sweep"):
        sweep(tmp_path)
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(ValueError, match="holds other files"):
        sweep(tmp_path)
    with pytest.raises(FileNotFoundError, match="holds no sweep"):
        cb.load(tmp_path)
    (tmp_path / "experiment.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ValueError, match="format 99; upgrade"):
        cb.load(tmp_path)


def textbook(beta):
    return cb.policies.aupd(cb.oracles.ridge(beta=beta, **TEXTBOOK), units="raw")


def sample_sweep(out, n_trials):
    env = one_context([0.5, 0.25], [2.0, 0.5], null_arm=True, arm_names=["dear", "cheap"])
    policies = {
        "greedy": cb.policies.greedy(cb.oracles.exact()),
        "aupd": cb.grid(textbook, beta=[0.1, 0.3]),
    }
    return cb.sweep(env, policies, 6, [5], n_trials, 7, out=out, batch_size=2, progress=False)


def sample(name, tmp_path):
    return shutil.copytree(Path(__file__).parent / "samples" / name, tmp_path / "copy")


@pytest.mark.parametrize(
    ("version", "engine"), [(1, "scan"), (2, "kernel"), (3, "kernel"), (4, "kernel")]
)
def test_formats_before_5_open_but_are_never_resumed(tmp_path, version, engine):
    folder = sample(f"format-{version}", tmp_path)
    stored, before = cb.load(folder), contents(folder)
    greedy = stored.sel(policy="greedy", budget=5)
    assert greedy.reward.values.tolist() == [1, 1, 1] and greedy.pulls.sel(arm="dear") == 2
    np.testing.assert_allclose(greedy.regret, 6 * (0.25 + 0.25 * 2 / 9) - 1, rtol=1e-4)
    assert stored.attrs["format"] == version and stored.attrs["engine"] == engine
    for n_trials in (3, 4):
        with pytest.raises(ValueError, match=f"format {version}, .*`load`.*a new folder"):
            sample_sweep(folder, n_trials)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("format-1-wrong-fluid-value", "fluid values and regrets can be too high"),
        ("format-3-wrong-lagrange-step", "lagrange_cbwlc's step was wrong"),
        ("study-format-1", "in it only the last point of curve_regret is right [^;]*$"),
    ],
)
def test_load_warns_of_the_faults_that_an_old_folder_may_have(tmp_path, name, fault):
    with pytest.warns(UserWarning, match=fault):
        cb.load(sample(name, tmp_path))


def test_load_warns_of_skips_only_from_before_their_correction(tmp_path, monkeypatch):
    job = {"env": arms([0.9], [0.1], noise=0.1), "stop": "skip", "regret": False, "n_trials": 2}
    monkeypatch.setattr(manifest, "FORMAT", 4)
    sweep(tmp_path / "after", **job)
    monkeypatch.setattr(migrations, "CORRECTIONS", migrations.CORRECTIONS[:1])
    sweep(tmp_path / "before", **job)
    with pytest.warns(UserWarning, match="cheap draws"):
        cb.load(tmp_path / "before")
    with warnings.catch_warnings(action="error"):
        cb.load(tmp_path / "after")


def test_a_large_penalty_does_not_loosen_the_fluid_value():
    env, policy = one_context([1.0, -1e9], [1.0, 1.0]), cb.policies.greedy(cb.oracles.exact())
    results = cb.sweep(env, {"greedy": policy}, 1000, [10], 3, progress=False)
    np.testing.assert_allclose(results.regret, 0, atol=1e-3)


@pytest.mark.thorough
def test_each_policy_keeps_its_engine(tmp_path, on_cpu):
    policies = {"aupd": aupd(), "loud": cb.policies.compose(cb.oracles.exact(), Printing())}
    assert sweep(tmp_path, policies=policies, n_trials=6).engine == "aupd: kernel; loud: scan"
    before = contents(tmp_path)
    with pytest.raises(ValueError, match='played \'aupd\' with engine="kernel".*"auto"'):
        sweep(tmp_path, policies=policies, engine="scan")
    assert contents(tmp_path) == before
    assert sweep(tmp_path, policies=policies).engine == "aupd: kernel; loud: scan"


def test_flagged_trials_are_left_out_of_means():
    with pytest.warns(UserWarning, match="2 of 4 runs went non-finite"):
        results = sweep(
            env=one_context([1.0, 1.0], [1.0, 1.0]),
            policies={"f": cb.policies.aupd(Faulty())},
            budgets=[99],
            n_trials=4,
        )
    assert results.curve_reward[0, 0, -1] == 50 == cb.summary(results).reward[0]


def test_intervals_are_students_and_differences_are_paired():
    results = sweep(policies={"a": aupd(), "b": aupd(beta=0)}, budgets=[[5, 7]])
    a, b = results.reward.values[:, 0]
    row = cb.summary(results).iloc[0]
    assert row.budget == "5/7"
    np.testing.assert_allclose(
        [row.reward_low, row.reward_high], stats.ttest_1samp(a, 0).confidence_interval(), rtol=1e-5
    )
    row = cb.compare(results, "a").iloc[0]
    np.testing.assert_allclose(
        [row.difference_low, row.difference_high],
        stats.ttest_rel(b, a).confidence_interval(),
        rtol=1e-4,
    )
    with pytest.raises(ValueError, match="baseline must be one of a, b"):
        cb.compare(results, "c")
