"""Tables in the shapes that people publish give what the plain long table gives."""

import gzip
import json
from pathlib import Path

import chex
import numpy as np
import pandas as pd
import pytest

import cbwk_jax as cb
from cbwk_jax import cli

FILES = Path(__file__).parent / "samples" / "tables"
CLEAN, ARMS = pd.read_csv(FILES / "clean.csv"), ["small", "medium", "large"]
VECTORS = np.array(pd.read_csv(FILES / "vector-column.csv").embedding.map(json.loads).tolist())


def read(path, flags=""):
    arguments = ["run", str(FILES / path), "--out", "unused", "--budgets", "1", *flags.split()]
    return cli.run.environment(cli.parser().parse_args(arguments))


def assert_like(env, frame=CLEAN, features="size"):
    chex.assert_trees_all_close(env, cb.envs.from_frame(frame, features=features), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "flags", "options"),
    [
        ("true-false.csv", "", {}),
        ("lines.jsonl", "", {}),
        ("clean.csv", "--context", {"context": None}),
        ("wide.csv", "--arms small medium large", {"arms": ARMS}),
        (
            "ids-repeat-across-sources.csv",
            "--context source context",
            {"context": ["source", "context"]},
        ),
    ],
)
def test_forms_of_the_clean_table(name, flags, options):
    assert_like(read(name, f"--features size {flags}"))
    frame = pd.read_json(FILES / name, lines=True) if "json" in name else pd.read_csv(FILES / name)
    assert_like(cb.envs.from_frame(frame, features="size", **options))


def test_a_misspelled_arm_is_pointed_out():
    with pytest.raises(ValueError, match="Is 'Small' in row 3 misspelled"):
        cb.envs.from_frame(CLEAN.assign(arm=CLEAN.arm.mask(CLEAN.index == 3, "Small")))


def test_a_price_list():
    prices = {"large": 3.0, "small": 0.5, "medium": 1.0}
    flags = "--features size --arms small medium large --prices large=3 small=0.5 medium=1"
    priced = CLEAN.assign(cost=CLEAN.arm.map(prices))
    assert_like(read("wide-no-id-no-costs.csv", flags), priced)
    assert_like(cb.envs.from_frame(CLEAN, features="size", costs=prices), priced)
    with pytest.raises(ValueError, match="lacks the arm 'medium'"):
        cb.envs.from_frame(CLEAN, costs={"small": 1})


def test_nested_fields_in_json_parquet_and_a_frame(tmp_path):
    records = [
        {
            "size": int(rows["size"].iloc[0]),
            "arms": rows.set_index("arm")[["reward", "cost"]].to_dict("index"),
        }
        for _, rows in CLEAN.groupby("context")
    ]
    (tmp_path / "t.jsonl.gz").write_bytes(
        gzip.compress("\n".join(map(json.dumps, records)).encode())
    )
    pd.DataFrame(records).to_parquet(tmp_path / "t.parquet")
    names = {"reward": "arms.{arm}.reward", "costs": "arms.{arm}.cost", "features": "size"}
    flags = "--arms small medium large " + " ".join(f"--{k} {v}" for k, v in names.items())
    assert_like(read(tmp_path / "t.jsonl.gz", flags))
    assert_like(read(tmp_path / "t.parquet", flags))
    assert_like(cb.envs.from_frame(pd.DataFrame(records), arms=ARMS, **names))


def test_features_with_a_column_for_each_arm():
    wide = pd.read_csv(FILES / "wide.csv")
    assert_like(cb.envs.from_frame(wide, arms=ARMS, features="{arm}|cost"), features="cost")
    with pytest.raises(ValueError, match=r"column 'large\|cost', row 0: the cell is empty"):
        cb.envs.from_frame(wide.assign(**{"large|cost": np.nan}), arms=ARMS)


def test_gzip_and_byte_order_marks(tmp_path):
    text = (FILES / "clean.csv").read_text()
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "t.csv").write_bytes(("\ufeff" + text).encode("utf-16-be"))
    assert_like(read(tmp_path / "t.csv.gz", "--features size"))
    assert_like(read(tmp_path / "t.csv", "--features size"))
    with pytest.raises(ValueError, match="is not utf-8 text"):
        read(tmp_path / "t.csv", "--encoding utf-8")


@pytest.mark.parametrize(
    "form", [list, np.array, str, lambda v: str(tuple(v.tolist())), lambda v: str(list(v))]
)
def test_a_vector_is_its_numbers(form):
    apart = CLEAN.assign(x=VECTORS[:, 0], y=VECTORS[:, 1], z=VECTORS[:, 2])
    frame = CLEAN.assign(v=[form(vector) for vector in VECTORS])
    assert_like(cb.envs.from_frame(frame, features="v"), apart, ["x", "y", "z"])
    assert_like(read("vector-column.csv", "--features embedding"), apart, ["x", "y", "z"])


def test_components_are_scikit_learns():
    from sklearn.decomposition import PCA

    leading = PCA(2).fit_transform(VECTORS)
    env = read("vector-column.csv", "--features embedding --components 2")
    assert_like(env, CLEAN.assign(x=leading[:, 0], y=leading[:, 1]), ["x", "y"])
    with pytest.raises(ValueError, match="needs a feature that holds vectors"):
        read("clean.csv", "--features size --components 2")


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%Y/%m/%d 12:00", "%d/%m/%Y", "%m/%d/%Y", "%b %d, %Y", None]
)
def test_dates_are_time(form):
    days = pd.Timestamp("2026-03-02") + pd.to_timedelta(CLEAN.context**2, "D")
    frame = CLEAN.assign(day=days.dt.strftime(form) if form else days.dt.date)
    assert_like(cb.envs.from_frame(frame, features="day"), CLEAN.assign(t=CLEAN.context**2), "t")


def test_dates_are_categories_on_request():
    widths = [
        read("date-column.csv", f"--{kind} day").spec.n_features
        for kind in ("features", "categories")
    ]
    assert widths == [3 * 2, 3 * 13]


@pytest.mark.parametrize(
    "unit", ["timedelta64[ms]", "timedelta64[ns]", "duration[us][pyarrow]", object, str]
)
def test_durations_are_seconds(unit):
    seconds = CLEAN.assign(cost=(1000 * CLEAN.cost).round(3))
    frame = CLEAN.assign(cost=pd.to_timedelta(seconds.cost, "s").dt.round("ms").astype(unit))
    assert_like(cb.envs.from_frame(frame, features="size"), seconds)


def test_rounding_is_no_feature_but_a_small_change_is():
    odd = CLEAN.context % 2
    rounded = CLEAN.assign(x=np.where(odd, 0.3, 0.1 + 0.2), y=1 + 1e-9 * odd, z=10**15 + odd)
    env = cb.envs.from_frame(rounded, features=["x", "y", "z"])
    assert_like(env, CLEAN.assign(x=0, y=odd, z=odd), ["x", "y", "z"])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["12 ms", "1.5s"], "row 0: '12 ms' is not a finite number; if .* categories"),
        (["0.5 -1 2", "1 -2 3"], "is not a finite number"),
        (["01/02/2026", "03/04/2026"], "its day or its month first"),
        (["2026-02-28", "2026-02-30"], "row 1: '2026-02-30' is not a date"),
        (["[1, 2]", "[1, 2]", "[1, 2, 3]"], "row 2: .* does not have 2 numbers"),
        (["[1. 2. ... 9.]"], "not a whole list"),
        ([[1.0, np.nan]], "not finite"),
    ],
)
def test_what_is_no_category_is_refused(cells, message):
    with pytest.raises(ValueError, match=message):
        cb.envs.from_frame(CLEAN.assign(x=(cells * 36)[:36]), features="x")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "cells",
    [["4o", "mini"], ["1st", "2nd"], ["(0, 5]", "(5, 9]"], ["0-9", "10-19"], ["May", "June"]],
)
def test_names_stay_categories(cells):
    assert cb.envs.from_frame(CLEAN.assign(x=cells * 18), features="x").spec.n_features == 9


def test_a_category_for_each_context_and_rewards_below_zero_get_a_warning():
    with pytest.warns(UserWarning, match="other text in each context"):
        cb.envs.from_frame(CLEAN.assign(x="q" + CLEAN.context.astype(str)), features="x")
    with pytest.warns(UserWarning, match="runs out first will rank best. Add to every reward"):
        cb.envs.from_frame(CLEAN.assign(reward=-CLEAN.cost))


@pytest.mark.thorough
def test_awkward_names_and_small_rewards_reach_the_report(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli.output, "write_panels", lambda *_: None)
    (tmp_path / "t.csv").write_text("arm,reward,a_low,b\n(null),0.000123,1,1\nx,0.0001,1,1\n")
    flags = (
        "--context --costs a_low b --null-arm --budgets 1 --horizon 8 --trials 2 --policies greedy"
    )
    assert (
        cli.dispatch(["run", str(tmp_path / "t.csv"), "--out", str(tmp_path / "o"), *flags.split()])
        == 0
    )
    assert "0.000123" in capsys.readouterr().out
    assert cb.load(tmp_path / "o").arm.values.tolist() == ["(null)", "x", "((null))"]


def test_blanks_and_missing_rows_mean_unavailable_on_request():
    long = pd.DataFrame(
        {
            "context": [7, 7, 3, 3, 5, 9, 9],
            "arm": list("ababbab"),
            "reward": [True, False, None, True, True, "", " "],
            "cost": [1, 2, 3, 4, 5, None, 7],
            "tokens": [1, 2, None, 4, 5, None, None],
            "share": [1, 1, 2, 2, 3, 4, 4],
        }
    )
    with pytest.raises(ValueError, match="missing for context '5'.*--blanks"):
        cb.envs.from_frame(long)
    wide = long.pivot(index="context", columns="arm").loc[[7, 3, 5, 9]]
    wide = wide.set_axis([f"{arm}|{name}" for name, arm in wide.columns], axis=1)
    names = {"arms": ["a", "b"], "reward": "{arm}|reward"}
    with pytest.raises(ValueError, match="row 3: the cell is empty.*--blanks"):
        cb.envs.from_frame(wide, **names)
    for env in (
        cb.envs.from_frame(long, blanks="unavailable", features="tokens", weights="share"),
        cb.envs.from_frame(
            wide, blanks="unavailable", features="{arm}|tokens", weights="b|share", **names
        ),
    ):
        assert env.mask.tolist() == [[1, 1], [0, 1], [0, 1], [0, 0]]
        assert env.outcomes[env.mask.ravel()].tolist() == [[1, 1], [0, 2], [1, 4], [1, 5]]
        np.testing.assert_allclose(env.weights, [0.1, 0.2, 0.3, 0.4])
    with pytest.raises(ValueError, match="column 'share', row 1: '9' differs"):
        cb.envs.from_frame(long[:2].assign(share=[1, 9]), weights="share")
