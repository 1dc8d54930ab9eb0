"""`from_frame`, and the files that `cbwk run` reads into it."""

import io

import chex
import numpy as np
import pandas as pd
import pytest

import cbwk_jax as cb
from cbwk_jax import cli
from cbwk_jax.benchmarks.kinds import BenchmarkSpec

CLEAN = """\
context,arm,reward,cost,kind,size
a,big,0.9,0.25,NA,10
a,small,0.5,4e-06,NA,10
b,small,0.125,0.001,née,30.5
b,big,1,1.5,née,30.5
"""


def frame(text=CLEAN):
    return pd.read_csv(io.StringIO(text), keep_default_na=False)


def from_file(path, *flags):
    arguments = [
        "run",
        str(path),
        "--out",
        "unused",
        "--budgets",
        "1",
        "--features",
        "kind",
        "size",
    ]
    return cli.run.environment(cli.parser().parse_args([*arguments, *flags]))


def test_from_frame_by_hand():
    env = cb.envs.from_frame(frame(), features=["kind", "size"], null_arm=True)
    assert env.spec.arm_names == ("big", "small") and env.spec.resource_names == ("cost",)
    means = [[[0.9, 1], [0.25, 1.5]], [[0.5, 0.125], [4e-6, 0.001]], [[0, 0], [0, 0]]]
    np.testing.assert_allclose(
        BenchmarkSpec("fluid", 1).table(env, cb.Draws.for_trial(0, 0))[0], means, rtol=1e-6
    )
    np.testing.assert_allclose(
        3**0.5 * env.features(None, 0), np.kron(np.eye(2), [1, 1, 0, -1]), rtol=1e-6
    )
    shared = cb.envs.from_frame(frame(), categories="size", per_arm=False)
    np.testing.assert_allclose(
        2**0.5 * shared.features(None, 1), [[1, 0, 0, 1], [0, 1, 0, 1]], rtol=1e-6
    )
    assert cb.envs.from_frame(frame().assign(size=0.1), features="size").features(
        None, 0
    ).tolist() == [[1, 0, 0, 0], [0, 0, 1, 0]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("b,small", "b,big", r"'context' and 'arm', row 3: .*repeats row 2"),
        ("b,big,1,1.5,née,30.5\n", "", "column 'arm': 'big'.*missing for context 'b'.*row 2"),
        ("0.125", "n/a", "column 'reward', row 2: 'n/a'"),
        ("0.001", "", "column 'cost', row 2: the cell is empty"),
        ("0.001", "inf", "column 'cost', row 2"),
        ("30.5", "large", "column 'size', row 2: 'large'.*categories"),
        ("NA,10", "NA,$10", r"column 'size', row 0: '\$10'"),
        ("a,small", ",small", "column 'context', row 1"),
        ("reward", "gain", "0 columns named 'reward'"),
    ],
)
def test_faults_name_the_column_and_the_row(old, new, message):
    with pytest.raises(ValueError, match=message):
        cb.envs.from_frame(frame(CLEAN.replace(old, new)), features=["kind", "size"])


@pytest.mark.parametrize("twin", ["Née", "née.", "\uff4eée"])
def test_a_category_spelled_two_ways_is_pointed_out(twin):
    with pytest.warns(UserWarning, match="column 'kind', rows 2 and 3: .* two categories"):
        cb.envs.from_frame(frame(CLEAN.replace("1.5,née", f"1.5,{twin}")), features="kind")


def test_too_many_categories_are_refused():
    wide = pd.DataFrame({"context": range(5000), "arm": "a", "reward": 1, "cost": 1})
    with pytest.raises(ValueError, match="limit of 4,096 features"):
        cb.envs.from_frame(wide, categories="context")


EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": EUROPEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,,\n"),
    "title": 'Costs by arm, 2026\n"context: a\nsecond line"\n\n' + CLEAN,
    "separator hint": "sep=;\n" + EUROPEAN,
    "case and spaces": CLEAN.replace("context,arm", "Context , ARM").replace("a,big,", "a, big , "),
    "a separator after the rows only": CLEAN.replace("\n", ",\n").replace("size,", "size"),
    "quoted decimal commas": "".join(
        '"' + row.replace(";", '","') + '"\n' for row in EUROPEAN.splitlines()
    ),
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_files_as_people_save_them(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    chex.assert_trees_all_equal(
        from_file(tmp_path / "t.csv"), cb.envs.from_frame(frame(), features=["kind", "size"])
    )


def test_parquet_with_the_context_as_its_index(tmp_path):
    frame().set_index("context").to_parquet(tmp_path / "t.parquet")
    chex.assert_trees_all_equal(
        from_file(tmp_path / "t.parquet"), cb.envs.from_frame(frame(), features=["kind", "size"])
    )


@pytest.mark.parametrize(
    ("content", "message", "flags"),
    [
        (
            b"context;arm;reward;cost;kind;size\na;x;1,250;2;k;1\n",
            "row 2: '1,250'.*--decimal",
            ["--decimal", ","],
        ),
        (
            b"context;arm;reward;cost;kind;size\na;x;1.250;2;k;1\n",
            "row 2: '1.250'.*--decimal",
            ["--decimal", "."],
        ),
        (
            EUROPEAN.replace(";10", ";1.000").encode(),
            "column 'size', row 2: '1.000'.*thousands",
            None,
        ),
        (CLEAN.encode("cp1252"), "--encoding", ["--encoding", "cp1252"]),
        (CLEAN.encode("utf-16-le"), "--encoding", ["--encoding", "utf-16-le"]),
        (
            CLEAN.replace("0\n", "0,\n").replace("1.5", "1,5").encode(),
            "line 5 has more cells",
            None,
        ),
        (CLEAN.replace("cost", "usd").encode(), "'cost'.*--costs", ["--costs", "usd"]),
        (CLEAN.replace("0.125", "0,125").encode(), "line 4", None),
        (("Title\n\n" + CLEAN.replace("0.125", "-")).encode(), "column 'reward', row 6", None),
        (b"", "empty", None),
    ],
)
def test_what_is_ambiguous_names_its_cause_and_flag(tmp_path, content, message, flags):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        from_file(tmp_path / "t.csv")
    if flags:
        assert from_file(tmp_path / "t.csv", *flags).spec.scales[0] in (1, 1.25)
