"""`cbwk doctor`: its checks can fail, and no step takes another along."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import cbwk_jax as cb
from cbwk_jax.cli import dispatch
from cbwk_jax.cli.doctor import command as doctor
from cbwk_jax.cli.doctor import in_float64, probes
from experiments.speed import common
from tests.cases import case, run


@pytest.mark.parametrize(
    ("field", "found"),
    [("reward_estimate", "score"), ("queue", "queue"), ("reward_seen", "outcome")],
)
def test_the_replay_sees_an_error_of_one_percent(field, found):
    env, policy = case("aupd")
    trials = run(env, policy)
    wrong = replace(trials.trace, **{field: 1.01 * getattr(trials.trace, field)})
    assert max(in_float64.errors(env, policy, trials, 0, 2).values()) < 1
    assert in_float64.errors(env, policy, replace(trials, trace=wrong), 0, 2)[found] > 1


def test_a_crash_and_a_hang_leave_the_other_steps_and_the_file(tmp_path, monkeypatch, capsys):
    scripts = {
        "crash": "import os; os.abort()",
        "hang": "import time; time.sleep(99)",
        "error": "raise ValueError('no card')",
        "sound": "print('noise'); print('{\"rate\": 7}')",
    }
    listed = [doctor.Step(name, ["-c", script]) for name, script in scripts.items()]
    monkeypatch.setattr(doctor, "_probe", lambda *_: listed[0])
    monkeypatch.setattr(doctor, "steps", lambda *_: listed[1:])
    monkeypatch.setattr(doctor, "_LONGEST_STEP", 0.002)
    monkeypatch.chdir(tmp_path)
    assert dispatch(["doctor", "--full", "--minutes", "20"]) == 2
    assert "3 of 4 steps failed: crash; hang; error" in capsys.readouterr().err
    text = Path("cbwk-doctor.json").read_text()
    _, hang, error, sound = json.loads(text)["steps"]
    assert "stopped after 2 s" in hang["error"] and "no card" in error["error"]
    assert sound["passed"] and sound["findings"] == {"rate": 7}
    assert dispatch(["doctor", "--full"]) == 2 and "--overwrite" in capsys.readouterr().err
    assert doctor.attempt(listed[3], seconds=0)["error"] == "no time was left"


@pytest.mark.thorough
def test_a_resume_that_gives_other_bits_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "_refitting_job", lambda: case("aupd"))
    probes.store("auto", tmp_path)
    assert probes.resume("auto", tmp_path) == {"bit_for_bit": True}
    stored = cb.load(tmp_path)
    monkeypatch.setattr(probes, "load", lambda _: stored.assign(reward=stored.reward * (1 + 2e-7)))
    with pytest.raises(RuntimeError, match="other bits in reward$"):
        probes.resume("auto", tmp_path)


@pytest.mark.thorough
def test_it_runs_from_a_checkout_that_is_not_installed(tmp_path):
    shutil.copytree(Path(cb.__file__).parent, tmp_path / "cbwk_jax")
    (tmp_path / "sitecustomize.py").write_text(
        "import importlib.metadata as m, sys\n"
        "sys.modules['platformdirs'] = None\n"
        "m.version = lambda name, version=m.version: version(name.replace('cbwk', 'absent'))\n"
    )
    script = """
from cbwk_jax import cli
from cbwk_jax.cli.doctor import command as doctor
doctor.steps = lambda *_: []
raise SystemExit(cli.main())
"""
    done = subprocess.run(
        [sys.executable, "-c", script, "doctor"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(
        word in done.stdout for word in ("devices: ", "threads: ", "cbwk-jax: 0.", "engine: ")
    )


def test_the_steps_for_a_card_name_and_time_each_layout(as_gpu, monkeypatch):
    def play(runner, *_):
        timed.append(runner.config)
        return {"reward": np.float32(runner.config.kernel.group == faulty)}

    timed, faulty = [], None
    monkeypatch.setattr(probes, "play_reduced", play)
    monkeypatch.setattr(probes, "run_trials", lambda *args, engine: timed.append(args[4]))
    monkeypatch.setattr(probes, "sweep", lambda *args, **options: timed.append(args[4]))
    found = probes.setup()
    assert found["engine"] == "kernel" and found["engines"] == ["scan", "kernel"]
    assert [*found["layout"].values()] == ["32 threads for each run", "a thread for each run"]
    assert len(probes.blocks("kernel")) == 9
    assert [config.block for config in timed[:16:4]] == [4096, 32768, 65280, 32768]
    assert [config.kernel.group for config in timed[::4]] == [1, 1, 1, 1, 4, 8, 16, 32]
    assert len(probes.speed("kernel")) == 2 and timed[-1] == 2**16 * jax.device_count()
    faulty = 8
    with pytest.raises(RuntimeError, match="other bits in blocks of 32768 runs, 8 threads"):
        probes.blocks("kernel")


def test_its_reference_job_is_the_benchmarks():
    chex.assert_trees_all_close(probes.reference_job(), common.reference_job(), rtol=1e-6)
