"""Files that would be misread in silence, and writing a file whole."""

import csv
import os
import stat
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cbwk_jax as cb
from cbwk_jax.core.files import written_whole
from tests.test_table_forms import ARMS, FILES, read

LOG = (FILES / "log.csv").read_text()


def log_of(path, text=None):
    if text is not None:
        path.write_text(text)
    return cb.read_log(path, features=["day"])


def assert_like_the_clean_log(log):
    clean = log_of(FILES / "log.csv")
    assert (len(log.arms), log.spec.n_arms, log.spec.n_features) == (30, 3, 2)
    np.testing.assert_allclose(log.features, clean.features, atol=1e-6)
    np.testing.assert_array_equal(log.outcomes, clean.outcomes)


@pytest.mark.parametrize("name", ["month-names", "weekday-dates", "arm-1.0"])
def test_other_spellings_give_the_clean_log(name):
    assert_like_the_clean_log(log_of(FILES / f"log-{name}.csv"))


@pytest.mark.parametrize(
    "form", ["%d%b%Y", "%B %d, %y", "%a, %d %b %Y 09:30:00 GMT", "%A %Y-%m-%d", "%a %m/%d/%Y"]
)
def test_dates_in_any_form_are_time(form):
    frame = pd.read_csv(FILES / "log.csv", parse_dates=["day"])
    assert_like_the_clean_log(log_of(frame.assign(day=frame.day.dt.strftime(form))))


def test_a_date_without_a_year_is_refused_and_a_word_like_a_month_is_none():
    frame = pd.read_csv(FILES / "log.csv", parse_dates=["day"])
    with pytest.raises(ValueError, match="'Mar-01' could hold a day or a year"):
        log_of(frame.assign(day=frame.day.dt.strftime("%b-%d")))
    assert log_of(frame.assign(day=["market 1 2026", "March"] * 15)).spec.n_features == 3


@pytest.mark.parametrize(
    ("name", "message"),
    [("log-stray-quote.tsv", "line 4 has a stray quote"), ("log-short-row.csv", "line 5 has only")],
)
def test_a_row_that_does_not_parse_is_named(name, message):
    with pytest.raises(ValueError, match=message):
        log_of(FILES / name)


def test_quotes_may_hold_lines_but_not_whole_rows(tmp_path):
    text, path = (FILES / "log-stray-quote.tsv").read_text(), tmp_path / "log.tsv"
    with pytest.raises(ValueError, match="line 4 has a stray quote .*line 26"):
        log_of(path, text.replace('27" screen', '27"'))
    long_cell = '"To be,\n' + "or not " * 30_000 + '"'
    assert_like_the_clean_log(log_of(path, text.replace('"To be or not', long_cell)))


def test_a_short_row_is_seen_among_rows_that_end_with_a_separator(tmp_path):
    header, rows = (FILES / "log-short-row.csv").read_text().split("\n", 1)
    with pytest.raises(ValueError, match="line 5 has only 8 of 9"):
        log_of(tmp_path / "log.csv", header + "\n" + rows.replace("\n", ",\n"))


def test_a_last_row_that_sums_or_averages_the_others_is_named():
    with pytest.raises(ValueError, match="row 14 holds the total"):
        read("wide-total-row.csv", f"--arms {' '.join(ARMS)}")
    frame = pd.read_csv(FILES / "wide.csv")
    with pytest.raises(ValueError, match="row 12 holds the mean"):
        cb.envs.from_frame(pd.concat([frame, frame.mean().to_frame(12).T]), arms=ARMS)


def test_a_last_row_that_matches_the_sums_by_chance_is_a_context():
    frame = pd.DataFrame({"a": [1, 0, 0, 0, 1], "b": [0, 1, 0, 0, 1]})
    assert len(cb.envs.from_frame(frame, arms=["a", "b"], costs={"a": 1, "b": 2}).pool) == 5


def test_numbers_that_may_or_may_not_be_one_arm_are_refused(tmp_path):
    with pytest.raises(ValueError, match="also written with other zeros"):
        log_of(tmp_path / "log.csv", LOG.replace("small", "1.1").replace("large", "1.10"))


def test_a_decomposed_accent_is_the_same_name(tmp_path):
    composed, apart = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
    path = tmp_path / "log.csv"
    assert_like_the_clean_log(
        log_of(path, LOG.replace("small", apart, 3).replace("small", composed))
    )
    assert cb.read_log(path, arms=["large", apart, "medium"]).arms[0] == 1
    long = pd.DataFrame({"context": [0, 1], "arm": [composed, apart], "reward": 1})
    env = cb.envs.from_frame(long, costs={apart: 2})
    assert env.spec.arm_names == (composed,)
    assert cb.run_trials(env, cb.policies.fixed(apart), 3, [9]).spent == 6
    wide = pd.DataFrame({apart: [1], f"{apart}|cost": [2]})
    assert cb.envs.from_frame(wide, arms=[composed]).spec.arm_names == (composed,)


def test_two_writers_of_one_path_each_leave_a_whole_file(tmp_path):
    with written_whole(tmp_path / "a") as first:
        first.write(b"the first, which is longer")
        first.flush()
        with written_whole(tmp_path / "a") as second:
            second.write(b"the second")
        assert (tmp_path / "a").read_bytes() == b"the second"
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"the first, which is longer"]


def test_writing_keeps_the_mode_and_the_link_and_syncs_the_folder(tmp_path, monkeypatch):
    target, link, synced = tmp_path / "real" / "a", tmp_path / "link", []
    target.parent.mkdir()
    target.touch(0o600)
    link.symlink_to(Path("real/a"))
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    with written_whole(link) as file:
        file.write(b"new")
    assert link.is_symlink() and target.read_bytes() == b"new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    assert synced == [target.stat().st_ino, target.parent.stat().st_ino]


def test_a_quoted_cell_may_hold_a_line_with_as_many_commas_as_a_row(tmp_path):
    rows = {"arm": ["a", "b"], "probability": 0.5, "reward": [1, 0], "cost": 2}
    prompt = "Sort these:\n5, 3, 9, 1, 7"
    for frame in (pd.DataFrame(rows | {"prompt": prompt}), pd.DataFrame({"prompt": prompt} | rows)):
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
            frame.to_csv(tmp_path / "log.csv", index=False, quoting=quoting)
            assert cb.read_log(tmp_path / "log.csv").outcomes.tolist() == [[1, 2], [0, 2]]
