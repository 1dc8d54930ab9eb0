import gzip
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_svmlight_file

from cbwk_jax.data import read_ranking
from cbwk_jax.data.ranking import sources

CLEAN = "2 qid:9 1:0.5 2:3\n0 qid:9 1:-1 2:0\n1 qid:4 1:7 2:1e9\n4 qid:4 1:0 2:2\n"
FEATURES = [[[0.5, 3], [-1, 0]], [[7, 1e9], [0, 2]]]
FORMS = ["crlf", "trailing space", "bom", "blank", "tabs", "comment lines", "comments", "sparse"]
FORMS += [
    "from 0",
    "float labels",
    "long ids",
    "interleaved",
    "shuffled features",
    "no last newline",
]


def read(tmp_path, text, name="rows.txt", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_ranking(tmp_path / name, **{"n_arms": 2} | options)


@settings(max_examples=150)
@given(
    seed=st.integers(0, 9999),
    forms=st.sets(st.sampled_from(FORMS)),
    box=st.sampled_from(["txt", "gz", "zip", "query"]),
    piece=st.sampled_from([40, 2**21]),
)
def test_files_in_random_forms_read_back(tmp_path_factory, seed, forms, box, piece):
    random, path = np.random.default_rng(seed), tmp_path_factory.mktemp("forms") / f"rows.{box}"
    features = (random.normal(size=(5, 4, 6)) * 10.0 ** random.integers(-5, 9, 6)).astype(
        np.float32
    )
    features[:, :, 1:-1] *= random.random((5, 4, 4)) < 0.5
    labels = random.integers(5, size=(5, 4))
    ids = random.permutation(5) + 12345678901234560 * ("long ids" in forms)
    order = [(q, a) for q in range(5) for a in range(4)]
    if "interleaved" in forms and box != "query":
        order.sort(key=lambda place: place[1])
    lines = []
    for q, a in order:
        entries = [
            f"{j + ('from 0' not in forms)}:{v:.9g}"
            for j, v in enumerate(features[q, a])
            if v or "sparse" not in forms
        ]
        if "shuffled features" in forms:
            random.shuffle(entries)
        words = [
            f"{labels[q, a]}" + ".0" * ("float labels" in forms),
            *[f"qid:{ids[q]}"] * (box != "query"),
            *entries,
        ]
        line = ("\t" if "tabs" in forms else " ").join(words) + " #doc é qid:77 9:9" * (
            "comments" in forms
        )
        lines += ["# 3 qid:1 1:1"] * ("comment lines" in forms) + ["", " \t"] * ("blank" in forms)
        lines.append(line + " " * ("trailing space" in forms))

    def encode(lines):
        end = "\r\n" if "crlf" in forms else "\n"
        return (end.join(lines) + end * ("no last newline" not in forms)).encode(
            "utf-8-sig" if "bom" in forms else "utf-8"
        )

    if box == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, part in {
                "Fold2/train": lines,
                "Fold1/test": lines[14:],
                "Fold1/train": lines[:7],
                "Fold1/vali": lines[7:14],
            }.items():
                archive.writestr(f"{name}.txt", encode(part))
    else:
        path.write_bytes(gzip.compress(encode(lines)) if box == "gz" else encode(lines))
    if box == "query":
        path.with_name("rows.query.query").write_bytes(encode(["4"] * 5))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "PIECE_LENGTH", piece)
        data = read_ranking(path, 3)
    np.testing.assert_array_equal(data.features, features[:, :3])
    np.testing.assert_array_equal(data.labels, labels[:, :3])
    np.testing.assert_array_equal(data.query_ids, range(5) if box == "query" else ids)


@pytest.mark.thorough
def test_real_mslr_equals_scikit_learn(shared, mslr):
    x, y, ids = load_svmlight_file(str(shared / "mslr-181-queries.txt.gz"), query_id=True)
    rows = np.array(
        [np.flatnonzero(ids == q)[:20] for q in dict.fromkeys(ids) if (ids == q).sum() >= 20]
    )
    assert mslr.features.shape == (177, 20, 136) and mslr.n_dropped == 4
    np.testing.assert_array_equal(mslr.features, x.toarray().astype(np.float32)[rows])
    np.testing.assert_array_equal(mslr.labels, y[rows])
    assert read_ranking(shared / "mslr-as-distributed-400-rows.txt", 1).features.shape[2] == 136


def test_short_queries_and_missing_values_are_counted(tmp_path):
    text = "+1 qid:1 1:NULL 2:+5\n" + CLEAN.replace("2:0", "2:nan")
    with pytest.warns(UserWarning) as warned:
        assert read(tmp_path, text).features.tolist() == FEATURES
    assert "dropped 1 of 3" in str(warned[0].message) and "2 NULL or nan" in str(warned[1].message)


def test_the_first_index_and_width_can_be_given(tmp_path):
    assert read(tmp_path, CLEAN, first_index=0, n_features=4).features[0, 0].tolist() == [
        0,
        0.5,
        3,
        0,
    ]
    with pytest.raises(ValueError, match="n_features=1"):
        read(tmp_path, CLEAN, n_features=1)


@pytest.mark.parametrize(
    "row",
    [
        "x qid:1 1:1",
        "nan qid:1 1:1",
        "1 1:1",
        "1",
        "1 qid:a 1:1",
        "1 qid: 1:1",
        "1 qid:1 1:1,5",
        "1 qid:1 1",
        "1 qid:1 1:",
    ]
    + [
        "1 qid:1 1:2:3",
        "1 qid:1 -1:2",
        "1 qid:1 1.5:2",
        "1 qid:1 2:1 1:1 2:1",
        "1 qid:1 1:inf",
        "1 qid:1 1:1e39",
    ]
    + [
        "1 qid:1 65536:1",
        "1 qid:1 0x10:3",
        "1 qid:0X1 1:3",
        "1 qid:99999999999999999999 1:1",
        pytest.param("1 qid:1 1:" + "0" * 10**7, id="long"),
    ],
)
@pytest.mark.parametrize("piece", [30, 2**21])
def test_a_malformed_row_names_file_and_line(tmp_path, row, piece, monkeypatch):
    monkeypatch.setattr(sources, "PIECE_LENGTH", piece)
    with pytest.raises(ValueError, match="rows.txt, line 7: "):
        read(tmp_path, f"# head\n\n{CLEAN}{row}\n{CLEAN}")


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("", "a.txt", "no rows"),
        ("1 qid:1 1:1", "a.txt", "no query has n_arms=2"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "a.gz", "damaged"),
        (CLEAN, "a.zip", "damaged"),
        (CLEAN.encode("utf-16"), "a.txt", "line 1.*UTF-8"),
        ("1 1:1\n1 1:2\n", "side.txt", "counts 3 rows, but .* has 2"),
    ],
)
def test_unreadable_files_say_why(tmp_path, text, name, message):
    (tmp_path / "side.txt.query").write_text("3\n")
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text, name)


def test_the_cache_serves_only_the_same_bytes_and_options(tmp_path, monkeypatch):
    cache, path = tmp_path / "cache", tmp_path / "rows.txt"
    read(tmp_path, CLEAN, cache=cache)
    stamp = path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(sources, "pieces", None)
        assert read_ranking(path, 2, cache=cache).features.tolist() == FEATURES
    next(cache.iterdir()).write_bytes(b"PK damaged")
    assert read_ranking(path, 2, cache=cache).features.tolist() == FEATURES
    assert read_ranking(path, 1, cache=cache).labels.shape == (2, 1)
    path.write_text(CLEAN.replace("0.5", "0.7"))
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert read_ranking(path, 2, cache=cache).features[0, 0, 0] == np.float32(0.7)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize("kind", ["index", "table", "line"])
@pytest.mark.thorough
def test_input_past_a_limit_is_refused_under_a_2_gb_cap(tmp_path, kind):
    path = tmp_path / "rows.gz"
    text = {"index": "1 qid:1 2000000000:1\n", "line": "1" * 10**7}.get(kind)
    text = text or "".join(f"1 qid:{q} 65000:1\n" for q in range(20_000))
    path.write_bytes(gzip.compress(text.encode(), 1) * (300 if kind == "line" else 1))
    script = f"""
import resource; resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
import cbwk_jax; cbwk_jax.data.read_ranking({str(path)!r}, 1, cache=False)"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert error.splitlines()[-1].startswith("ValueError") and "limit of" in error.splitlines()[-1]
