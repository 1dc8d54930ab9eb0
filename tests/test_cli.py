import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cbwk_jax as cb
from cbwk_jax import cli
from cbwk_jax.cli import dispatch, output, paper, parser
from cbwk_jax.sweeps import manifest
from tests.helpers import one_context

SMALL = [
    "--horizon",
    "80",
    "--trials",
    "3",
    "--budgets",
    "20",
    "90",
    "--trees",
    "2",
    "--depth",
    "1",
    "--arms",
    "4",
]


def test_the_papers_defaults():
    options = parser().parse_args(["paper", "--out", "x"])
    assert (options.arms, options.horizon, options.budgets, options.trials) == (
        20,
        5000,
        [100, 600, 1000],
        50,
    )
    chosen = paper.paper_policies(options)
    assert chosen["square_cbwk"].selection.gamma == pytest.approx(0.4922, abs=1e-4)
    assert chosen["aupd"].pacing.v_scale == pytest.approx(0.1)
    assert chosen["aupd"].learner.oracle.refit_rounds(5000) == tuple(2**k for k in range(5, 13))


def test_paper_on_the_stand_in_says_so_and_keeps_earlier_results(tmp_path, capsys):
    command = ["paper", "--out", str(tmp_path / "new"), *SMALL]
    assert dispatch(command) == 0
    done = capsys.readouterr()
    assert "STAND-IN" in done.out and "trial" in done.err
    table = pd.read_csv(tmp_path / "new" / "summary.csv")
    assert table.policy.tolist() == list(np.repeat(["aupd", "pgd_adaptive", "square_cbwk"], 2))
    assert table.budget.tolist() == [20, 90] * 3 and (table.reward_low < table.reward).all()
    assert f"{table.reward[2] - table.reward[0]:.1f} ±" in done.out.split("less AUPD's")[1]
    assert (tmp_path / "new" / "figure1.png").read_bytes().startswith(b"\x89PNG")
    assert dispatch(command) == 2 and "--overwrite" in capsys.readouterr().err
    assert dispatch([*command, "--overwrite", "--seed", "1", "--units", "ranges"]) == 0
    assert not table.equals(pd.read_csv(tmp_path / "new" / "summary.csv"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--budgets", "-5"], "--budgets[0] must be above 0, got -5"),
        (["--budgets", "nan"], "nan"),
        (["--data", "gone.txt"], "gone.txt"),
        (["--trials", "0"], "--trials"),
        (["--depth", "40"], "depth"),
        (["--out", __file__], "is a file"),
    ],
)
def test_bad_flags_get_one_line(tmp_path, capsys, flags, message):
    assert dispatch(["paper", "--out", str(tmp_path / "new"), *flags]) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and not (tmp_path / "new").exists()


def test_run_and_report_keep_names_as_text(tmp_path, capsys):
    table = cb.data.routing_stand_in(n_prompts=30).replace(
        {"tiny": "=1+1", "small": "$x_{$", "large": "_a"}
    )
    table.rename(columns={"cost_usd": "$^$"}).to_csv(tmp_path / "$_$.csv", index=False)
    out = tmp_path / "out"
    command = [
        "run",
        str(tmp_path / "$_$.csv"),
        "--out",
        str(out),
        "--context",
        "prompt",
        "--arm",
        "model",
        "--reward",
        "quality",
        "--costs",
        "$^$",
    ]
    command += [
        "--budgets",
        "0.1",
        "--horizon",
        "60",
        "--trials",
        "3",
        "--policies",
        "paced",
        "greedy",
    ]
    assert dispatch(command) == 0 and "=1+1" in capsys.readouterr().out
    shares = pd.read_csv(out / "arm_shares.csv")
    assert shares.arm[:4].tolist() == ["'=1+1", "$x_{$", "_a", "huge"]
    np.testing.assert_allclose(shares.groupby("policy").share.sum(), 1)
    summary = (out / "summary.csv").read_text()
    for made in [*out.glob("*.png"), *out.glob("*.csv")]:
        made.unlink()
    assert dispatch(["report", str(out), "--format", "pdf"]) == 0
    assert (out / "summary.csv").read_text() == summary and len(list(out.glob("*.pdf"))) == 6
    assert dispatch([*command, "--seed", "1"]) == 2 and "seed was 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    "rows", [["0,fair,0.8,1", "0,best,0.9,1"], ["0,best,0.9,1", "0,fair,0.8,1"]]
)
@pytest.mark.thorough
def test_run_finds_the_best_arm_wherever_the_file_lists_it(tmp_path, rows, monkeypatch):
    monkeypatch.setattr(cli.output, "write_panels", lambda *_: None)
    (tmp_path / "t.csv").write_text("\n".join(["context,arm,reward,cost", *rows]))
    flags = ["--budgets", "200", "--horizon", "200", "--trials", "2", "--policies", "paced"]
    assert dispatch(["run", str(tmp_path / "t.csv"), "--out", str(tmp_path / "out"), *flags]) == 0
    assert cb.load(tmp_path / "out").pulls.sel(arm="best").item() > 180


SIZED = "context,arm,size,reward,cost\n0,fair,1,0.5,0.25\n0,best,1,0.75,1\n1,fair,2,0.25,0.25\n"


@pytest.mark.thorough
def test_a_stored_run_keeps_its_policies_and_a_new_one_gets_auto(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli.output, "write_panels", lambda *_: None)
    (tmp_path / "t.csv").write_text(SIZED + "1,best,2,1,1\n")
    flags = ["--features", "size", "--budgets", "4", "--horizon", "8", "--trials", "3"]
    run = ["run", str(tmp_path / "t.csv"), *flags, "--out"]
    first = ["--trials", "2", "--policies", "aupd", "paced", "greedy"]
    assert dispatch([*run, str(tmp_path / "old"), *first]) == 0
    before = cb.load(tmp_path / "old")
    for name, more in {"old": [], "new": ["auto"]}.items():
        out = tmp_path / name
        for _ in range(2):  # the second call finds nothing to add
            assert dispatch([*run, str(out)]) == 0
        results, table = cb.load(out), pd.read_csv(out / "summary.csv")
        assert 'shared_context": "True' in results.experiment
        assert table.policy.tolist() == ["aupd", "paced", "greedy", *more, "best_arm", "best_mix"]
        assert table.rounds[table.policy == "best_arm"].item() == 4  # 4 × 0.875 beats 8 × 0.375
        assert "greedy runs dry early" in capsys.readouterr().err
    np.testing.assert_array_equal(cb.load(tmp_path / "old").reward[..., :2], before.reward)


@pytest.mark.parametrize(
    "former", [{"env.spec.shared_context": "False"}, {"policies.greedy": "in_unit_ranges"}]
)
def test_a_run_with_former_settings_is_reported_but_not_extended(
    tmp_path, capsys, monkeypatch, former
):
    monkeypatch.setattr(cli.output, "write_panels", lambda *_: None)
    (tmp_path / "t.csv").write_text(SIZED + "1,best,2,1,1\n")
    out, flags = tmp_path / "out", "--features size --budgets 4 --horizon 8 --policies greedy"
    run = ["run", str(tmp_path / "t.csv"), *flags.split(), "--out", str(out), "--trials"]
    assert dispatch([*run, "2"]) == 0
    stored = manifest.read(out)
    manifest.write(out, stored | {"experiment": stored["experiment"] | former})
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    assert dispatch([*run, "3"]) == 2
    assert "Read it with `load` or `cbwk report`" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in out.rglob("*.*")}
    assert dispatch(["report", str(out)]) == 0


def test_a_run_in_format_1_is_reported_but_not_resumed(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli.output, "write_panels", lambda *_: None)
    (tmp_path / "t.csv").write_text(SIZED + "1,best,2,1,1\n")
    out = str(shutil.copytree(Path(__file__).parent / "samples" / "format-1-run", tmp_path / "old"))
    assert dispatch(["run", str(tmp_path / "t.csv"), "--budgets", "4", "--out", out]) == 2
    assert "Read it with `load` or `cbwk report`" in capsys.readouterr().err
    assert dispatch(["report", out]) == 0
    assert "regrets can be too high" in capsys.readouterr().err


def test_cautions_name_the_budget_and_the_arm():
    env = one_context([0.5, 0.9], [1.0, 0.0], arm_names=["dear", "free"])
    results = cb.sweep(env, {"p": cb.policies.fixed("dear")}, 20, [5, 20], 2, progress=False)
    assert list(cli.report.cautions(results)) == [
        "p runs dry early: on average after 5 of 20 rounds at budget 5.0",
        "p never tries, in most trials, 'free' at budget 5.0; 'free' at budget 20.0",
    ]


@pytest.mark.usefixtures("users_xla")
@pytest.mark.thorough
def test_the_engine_is_a_flag_and_xla_keeps_no_cache_to_warn_about(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    (tmp_path / "t.csv").write_text("context,arm,reward,cost\n0,fair,0.8,1\n0,best,0.9,1")
    flags = "t.csv --budgets 9 --horizon 20 --trials 2 --policies greedy --engine scan --out out"
    command = [sys.executable, "-m", "cbwk_jax", "run", *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "SIGILL" not in done.stderr
    assert not list(Path(os.environ["XDG_CACHE_HOME"]).glob("cbwk-jax/compiled/*"))
    assert cb.load(tmp_path / "out").attrs["engine"] == "scan"


def test_help_and_names_print_on_a_cp1252_console(monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", console)
    for command in ("paper", "run", "report", "doctor"):
        with pytest.raises(SystemExit, match="0"):
            cli.dispatch([command, "--help"])
    monkeypatch.setattr(cli, "dispatch", lambda **_: print("模型", flush=True))
    cli.main()
    assert console.buffer.getvalue().endswith(b"\\u6a21\\u578b\n")


@pytest.mark.thorough
def test_run_takes_a_world_that_changes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli.output, "write_panels", lambda *args: None)
    for name, reward in {"before": 1, "after": 2}.items():
        rows = [f"{x},a,{reward},1\n{x},b,{'' if x else 10},1\n" for x in range(12)]
        (tmp_path / name).write_text("context,arm,reward,cost\n" + "".join(rows))
    flags = (
        "--budgets 6 --trials 2 --policies greedy --oracle exact --blanks unavailable "
        "--order given --periods 2 --stop skip --delay-reward 0-2 --delay-cost 1 --phase 8"
    )
    command = ["run", str(tmp_path / "before"), *flags.split(), str(tmp_path / "after"), "--out"]
    assert dispatch([*command, str(tmp_path / "a")]) == 0
    assert "greedy misses rounds: on average it plays 6 of 12" in capsys.readouterr().err
    # Each period pays for 3 rounds. Greedy takes the first: 10 + 1 + 1, then 1 + 1 + 2.
    results = cb.load(tmp_path / "a")
    assert results.reward.mean() == 16 and results.attrs["periods"] == 2
    assert results.fluid_value.mean().item() == pytest.approx(18, 1e-4)
    assert dispatch([*command, str(tmp_path / "a"), "--carry-over"]) == 2
    assert "carry_over was False and is now True" in capsys.readouterr().err
    (tmp_path / "after").write_text((tmp_path / "after").read_text().replace(",1\n", ",-9\n"))
    assert dispatch([*command, str(tmp_path / "a"), "--periods", "1"]) == 2
    assert "regret is left out" in capsys.readouterr().err


def test_the_tables_are_out_before_any_figure_is_drawn(tmp_path, monkeypatch, capsys):
    def drawing(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(cli.output, "write_panels", drawing)
    stored = shutil.copytree(Path(__file__).parent / "samples" / "format-4", tmp_path / "out")
    assert dispatch(["report", str(stored)]) == 130 and "reward" in capsys.readouterr().out
    assert (stored / "summary.csv").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_processes_share_the_figures_and_a_helpers_error_is_raised(tmp_path, monkeypatch):
    def task(name):
        return lambda: (tmp_path / name).write_text(str(os.getpid()))

    monkeypatch.setattr(output, "usable_cores", lambda: 2)
    output.in_processes([*map(task, "abc")], [1, 2, 1])
    a, b, c = (int((tmp_path / name).read_text()) for name in "abc")
    assert a == c != b == os.getpid()
    with pytest.raises(FileNotFoundError, match="absent"):
        output.in_processes([task("absent/a"), task("b")], [1, 2])
