"""`study`, `tune` and `growth`."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import cbwk_jax as cb
from cbwk_jax.analysis.printing import plus_minus
from cbwk_jax.sweeps import batches, tuning
from tests.helpers import one_context

SAMPLE = Path(__file__).parent / "samples" / "study-format-1"
COSTS, REWARDS = [0.1, 0.5, 1.0], [0.3, 0.6, 0.7]
ENVS = {
    "low": one_context(REWARDS, COSTS, noise=0.01),
    "High, #2": one_context([2 * r for r in REWARDS], COSTS, noise=0.01),
}
BUDGETS = {"√T": lambda T: T**0.5, "T/4": lambda T: T / 4, "plenty": 1000}
pytestmark = pytest.mark.filterwarnings("ignore:tune chose the edge")


def arms(*values):
    return cb.grid(lambda i: cb.policies.fixed(i), i=values or [0, 1, 2])


def study(out=None, envs=ENVS, horizons=(16, 40), budgets=BUDGETS, n_trials=6, **options):
    policies = options.pop("policies", {"tuned": cb.tune(arms(), n_trials=8), "fixed": arms(0, 1)})
    options = {"out": out, "batch_size": 3, "progress": False} | options
    return cb.study(envs, policies, horizons, budgets, n_trials, **options)


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("[!.]*") if p.is_file()}


@pytest.fixture
def played(monkeypatch):
    """The horizon and first trial of each batch. Any after `limit` is killed."""

    class Batches(list):
        limit = np.inf

    def play(job, entries, start, *rest, play=batches.play_batch):
        if len(seen) >= seen.limit:
            raise KeyboardInterrupt
        seen.append((job.horizon, start))
        return play(job, entries, start, *rest)

    seen = Batches()
    monkeypatch.setattr(batches, "play_batch", play)
    return seen


def test_each_cell_is_the_sweep_with_that_seed():
    results = study(seed=5)
    assert results.regret.dims == ("env", "horizon", "policy", "budget", "trial")
    assert results.amount.sel(env="low").values[..., 0].tolist() == [
        [4, 4, 1000],
        [40**0.5, 10, 1000],
    ]
    sweep = cb.sweep(ENVS["High, #2"], {"fixed": arms(0, 1)}, 40, [40**0.5, 10, 1000], 6, 5)
    cell = results.sel(env="High, #2", horizon=40, policy=sweep.policy, round=sweep["round"])
    for name in ("regret", "spent", "rounds", "curve_reward", "pulls", "arm_reward"):
        np.testing.assert_allclose(cell[name], sweep[name], rtol=1e-6)
    np.testing.assert_allclose(sweep.arm_reward, [0.6, 1.2, 1.4], rtol=1e-6)


def test_a_killed_study_resumes_and_a_new_horizon_plays_only_itself(tmp_path, played, monkeypatch):
    whole, played[:], played.limit = study(), [], 3
    with pytest.raises(KeyboardInterrupt):
        study(tmp_path)
    with pytest.warns(UserWarning, match="study in .* holds 9 of 24 trials"):
        table = cb.summary(cb.load(tmp_path)).query("policy == 'tuned' and budget == 'plenty'")
    assert table.trials.tolist() == [6, 3, 0, 0] and not table.flagged.any()
    played[:], played.limit = [], np.inf
    xr.testing.assert_identical(study(tmp_path), whole)
    xr.testing.assert_identical(cb.load(tmp_path), whole)
    assert played == [(40, 3), (16, 0), (16, 3), (40, 0), (40, 3)]

    played.clear()
    assert study(tmp_path, horizons=[40, 8, 16]).horizon.values.tolist() == [8, 16, 40]
    assert {horizon for horizon, _ in played} == {8}
    monkeypatch.setattr(tuning, "choices", None)  # the choices are stored
    xr.testing.assert_allclose(study(tmp_path, n_trials=9).reward[..., :6], whole.reward)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "env 'low' at horizon 16: .*seed was 0 and is now 1"),
        ({"budgets": {"√T": 5, "T/4": 5, "plenty": 1000}}, "budgets was"),
        ({"budgets": {"other": 5}}, "holds other budgets"),
        ({"envs": {"new": ENVS["low"]}}, "also holds the env 'low'"),
        ({"policies": {"tuned": cb.tune(arms(0, 1), n_trials=8), "fixed": arms(0, 1)}}, "i=2"),
        (
            {"policies": {"tuned": cb.tune(arms()), "fixed": arms(0, 1)}},
            "tuning trials.tuned was 8",
        ),
    ],
)
def test_another_experiment_is_refused_even_at_a_new_horizon(tmp_path, change, message):
    study(tmp_path, horizons=[16], n_trials=3)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        study(tmp_path, horizons=[40], **change)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"horizons": [16, 16]}, "different integers"),
        ({"horizons": [1e3]}, "plain integer"),
        ({"budgets": [5]}, "budgets must be a dict"),
        ({"budgets": {"b": lambda T: 20 - T}}, "horizon 40: budget 'b' must be at least 0"),
        ({"policies": {"p": lambda env, T: arms(T // 20)}}, "same points in every cell"),
    ],
)
def test_bad_arguments_stop_it_before_any_work(tmp_path, played, change, message):
    with pytest.raises(ValueError, match=message):
        study(tmp_path, **change)
    assert not played and not contents(tmp_path)


def test_the_stored_sample_opens_but_gains_no_cell_and_an_edit_is_noticed(tmp_path):
    out = shutil.copytree(SAMPLE, tmp_path / "copy")
    stored, call = cb.load(out), {"envs": {"low": ENVS["low"]}, "horizons": [8, 16]}
    np.testing.assert_allclose(
        stored.reward.sel(policy="tuned", budget="plenty")[0, :, 0], [5.6, 11.2]
    )
    xr.testing.assert_allclose(stored.reward, study(**call).reward[..., : stored.sizes["trial"]])
    before = contents(out)
    for horizons in ([8, 16], [40]):
        with pytest.raises(ValueError, match="too old to resume.*`load`"):
            study(out, **call | {"horizons": horizons})
    assert contents(out) == before
    (out / "study.json").write_text((out / "study.json").read_text().replace("plenty", "ample"))
    with pytest.raises(ValueError, match="study.json is damaged or was edited"):
        cb.load(out)
    (out / "study.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="upgrade cbwk-jax"):
        cb.load(out)


def test_environments_may_differ_in_arms_and_resources(tmp_path):
    other = cb.envs.table(None, [[1, 2]], np.ones((1, 2, 2)), arm_names=["x", "y"])
    policies = {"best": lambda env, T: cb.policies.best_mix(env, one_arm=True)}
    results = study(None, {"low": ENVS["low"], "two": other}, [16], {"b": 8}, policies=policies)
    table = cb.summary(results)
    np.testing.assert_allclose(table["spent resource 1"], [np.nan, 8])
    assert table.reward[1] == 16 and results.arm.values.tolist() == ["0", "1", "2", "x", "y"]
    results.to_netcdf(tmp_path / "r.nc")


@pytest.mark.parametrize("engine", ["auto", "scan"])
@pytest.mark.thorough(engine=["scan"])
def test_tune_picks_for_each_budget_on_other_trials_and_says_when_on_the_edge(engine, monkeypatch):
    def watch(tuner, points, job, rewards=tuning.Tuner._scores):
        assert job.first_trial >= 2**31
        return rewards(tuner, points, job)

    monkeypatch.setattr(tuning.Tuner, "_scores", watch)
    policies = {"tuned": cb.tune(arms(), n_trials=4), "fixed": arms()}
    with pytest.warns(UserWarning, match="'tuned' in 2 of 3 cells, as with i=0"):
        results = cb.sweep(ENVS["low"], policies, 40, [5, 21, 50], 4, engine=engine)
    table = cb.summary(results)
    tuned, fixed = table[table.policy == "tuned"], table[table.family == "fixed"]
    assert tuned.choice.tolist() == ["i=0", "i=1", "i=2"]
    assert tuned.on_edge.tolist() == ["i", "", "i"]
    np.testing.assert_allclose(tuned.reward, [12, 24, 28], rtol=1e-6)
    np.testing.assert_array_equal(tuned.reward, fixed.groupby("budget").reward.max())


def test_a_race_of_64_is_within_a_standard_error_at_a_third_of_the_trials():
    random, losses, costs = np.random.RandomState(0), [], []
    for _ in range(40):
        means = -3 * random.uniform(size=64) ** 2
        rewards = means[:, None] + random.normal(size=(64, 128)) + 5 * random.normal(size=128)
        used = []

        def play(points, start, stop, rewards=rewards, used=used):
            used.append(len(points) * (stop - start))
            return rewards[points, start:stop]

        losses.append(means[rewards.mean(axis=1).argmax()] - means[tuning.race(play, 64, 128)])
        costs.append(sum(used) / rewards.size)
    assert np.mean(losses) < 128**-0.5 / 2 and max(costs) < 1 / 3
    assert tuning.race(lambda p, a, b: np.array([[np.nan], [1]]).repeat(b - a, 1), 2, 8) == 1


def synthetic(regret, horizons):
    dims, coords = ("horizon", "policy", "trial"), {"horizon": horizons}
    coords["policy"] = range(regret.shape[1])
    return xr.Dataset({"regret": (dims, regret), "finite": (dims, np.isfinite(regret))}, coords)


@pytest.mark.parametrize("correlation", [0, 0.9])
def test_growth_recovers_slopes_and_covers_them_95_times_in_100(correlation):
    random, horizons = np.random.RandomState(1), np.array([100, 400, 2000, 10_000])
    truth = random.uniform(0, 1, 2000)
    noise = correlation * random.normal(size=(2000, 50))
    noise = noise + (1 - correlation**2) ** 0.5 * random.normal(size=(4, 2000, 50))
    regret = 3 * horizons[:, None, None] ** truth[:, None] * np.exp(0.5 * noise)
    table = cb.growth(synthetic(regret, horizons))
    fitted = np.polyfit(np.log(horizons), np.log(regret.mean(axis=2)), 1)[0]
    np.testing.assert_allclose(table.slope, fitted, atol=1e-9)
    assert 0.935 < ((table.slope_low < truth) & (truth < table.slope_high)).mean() < 0.965


def test_growth_on_a_fixed_arm_is_linear_and_undefined_without_regret():
    results = study(budgets={"plenty": 1000}, policies={"fixed": arms(0, 2)})
    results["regret"] = results.regret.round(3)
    with pytest.warns(UserWarning, match="2 of 4 slopes are NaN"):
        table = cb.growth(results)
    np.testing.assert_allclose(table.slope, [1, np.nan, 1, np.nan], rtol=1e-5)
    assert table.i.tolist() == [0, 2, 0, 2]
    with pytest.raises(ValueError, match="two horizons"):
        cb.growth(results.sel(horizon=[16]))


def test_digits_follow_the_interval():
    pairs = [(1.234e-4, 5.6e-6), (3981.26, 3.51), (3981.26, 351), (2.5, 0), (2.5, np.nan), (0, 0)]
    expected = "0.0001234 ± 0.0000056", "3981.3 ± 3.5", "3981.3 ± 351.0", "2.50000 ± 0.00000"
    assert [plus_minus(*pair) for pair in pairs] == [*expected, "2.50000", "0.0 ± 0.0"]


def test_latex_escapes_names(tmp_path):
    policies = {"[a_b] 5% & $": cb.policies.fixed(0)}
    text = cb.summary(study(policies=policies, horizons=[16]), latex=True)
    assert r"High, \#2 & 16 & {[a\_b] 5\% \& \$} & $9.6000" in text and "√" not in text
    if shutil.which("pdflatex"):
        page = r"\documentclass{article}\begin{document}" + text + r"\end{document}"
        (tmp_path / "t.tex").write_text(page)
        subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, check=True)
