"""Data that stays on disk gives the very results of data in memory."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

from clusters import Cluster
from fedkin import InputError, RunError
from fedkin.core.row_file import RowFile
from fedkin.data import dataset, loading, prepared, tables
from fedkin.data.settings import Data, Split
from fedkin_actors import preparing
from fedkin_pipelines import Results
from fedkin_pipelines.verdict import comparison
from fedkin_pipelines.verdict.joining import JoiningVerdict
from helpers import NARROW, finish, keys, plan, run, spawn

RANDOM = np.random.default_rng(0)
SHORT = NARROW | {"train.rounds": 2}
FORMS = {
    "grey": RANDOM.integers(0, 256, (120, 6, 6), np.uint8),
    "channels last": RANDOM.integers(0, 256, (120, 6, 6, 3), np.uint8),
    "big-endian doubles": RANDOM.normal(size=(120, 5)).astype(">f8"),
    "one column": RANDOM.integers(0, 9, 120),
    "flags": RANDOM.random((120, 7)) < 0.5,
}


def arrays(x, folder="rows"):
    Path(folder).mkdir(exist_ok=True)
    for name, values in {"x": x, "y": np.arange(len(x)) % 3, "client": np.arange(len(x)) % 4}.items():
        np.save(f"{folder}/{name}.npy", values)
    return {"data.source": folder}


def parquet():
    Path("tables").mkdir()
    for site in "abc":
        numbers = {f"n{i}": RANDOM.normal(size=60) for i in range(5)} | {"gaps": [None, 1.5, 2.5] * 20}
        texts = {"ward": RANDOM.choice(["x", "y", site], 60), "dose": ["1,5", "2,25"] * 30, "note": ["a b", "c"] * 30}
        pyarrow.parquet.write_table(pa.table(numbers | texts | {"y": [0, 1, 1, None] * 15}), f"tables/{site}.parquet")
    return {"data": {"source": "tables", "label": "y", "text": "note", "recode": {"ward": {"x": "y"}}}}


def pictures():
    for i in range(48):
        (folder := Path(f"pictures/site{i % 2}/class{i % 3}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(RANDOM.integers(0, 256, (8, 8, 3), np.uint8)).save(folder / f"{i}.png")
    return {"data.source": "pictures"}


@pytest.fixture
def all_is_large(monkeypatch):
    return lambda: monkeypatch.setattr(prepared, "LARGE", 100)


def stays_on_disk(*settings):
    return isinstance(plan(*settings).specs[0].setup.population.inputs.stored, RowFile)


@pytest.mark.parametrize("form", [*FORMS, parquet, pictures])
@pytest.mark.full
def test_on_disk_as_in_memory(form, all_is_large):
    source = form() if callable(form) else arrays(FORMS[form])
    settings = source | SHORT | {"sweep.data.limit": [None, 40], "sweep.train.engine": ["eager", "auto"]}
    small = run(settings, out="small")
    assert not stays_on_disk(settings)
    all_is_large()
    large = run(settings, out="large")
    assert stays_on_disk(settings)
    for key in ("id", "digest", "loss"):
        assert [x[key] for x in large.runs] == [x[key] for x in small.runs]
    assert set(large.runs[0]["notices"]) == set(small.runs[0]["notices"])


def test_rows_are_scanned_once_until_they_change(all_is_large, monkeypatch):
    all_is_large()
    scans, scanned = [], dataset._scanned
    monkeypatch.setattr(dataset, "_scanned", lambda file: scans.append(1) or scanned(file))
    arrays(FORMS["grey"])
    first, again = (loading.load(Data("rows")) for _ in range(2))
    assert (len(scans), again.digest) == (1, first.digest)
    before = os.stat("rows/x.npy")
    np.save("rows/x.npy", FORMS["grey"][::-1])
    with pytest.raises(RunError, match="has changed"):
        first.inputs.read(np.arange(2))
    os.utime("rows/x.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert loading.load(Data("rows")).digest != first.digest
    assert len(list(Path("cache/prepared").glob("*/*"))) == 1


def test_a_prepared_table_is_not_read_again_unless_its_copy_is_damaged(all_is_large, monkeypatch):
    all_is_large()
    data = Data(**parquet()["data"])
    first = loading.load(data)
    with monkeypatch.context() as patch:
        patch.setattr(tables, "load", None)
        assert loading.load(data).digest == first.digest
    next(Path(first.cache).glob("column-*.npy")).unlink()
    assert [column.content() for column in loading.load(data).inputs] == [column.content() for column in first.inputs]


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (np.where(np.arange(600).reshape(120, 5) == 502, np.nan, 0), r"not finite in row 100, at \[2\]"),
        (np.asfortranarray(np.zeros((120, 5))), "column by column"),
        (np.arange(120) * (2**24 + 1), "too large for float32"),
        (np.array([{}] * 120), "array of numbers or text"),
    ],
)
def test_what_is_wrong_with_a_large_array_is_told(x, words, all_is_large):
    all_is_large()
    arrays(x)
    with pytest.raises(InputError, match=words):
        loading.load(Data("rows"))


def test_arrays_that_are_left_out_or_given_twice_are_told():
    arrays(FORMS["flags"])
    np.save("rows/x_val.npy", FORMS["flags"])
    assert "not used: x_val" in loading.load(Data("rows")).notices[-1]
    np.save("rows/X_train.npy", FORMS["flags"])
    with pytest.raises(InputError, match="both X_train and x"):
        loading.load(Data("rows"))


def test_a_client_without_training_rows_leaves_the_sources_own_test_set():
    rows = {"x": FORMS["flags"], "y": np.arange(120) % 2, "client": np.arange(120) // 40}
    rows |= {"part": np.repeat(["train", "test"], [70, 50]), "x_test": FORMS["flags"][:7], "y_test": np.arange(7) % 2}
    assert len(plan({"data.source": rows, "split.column": "part"}).specs[0].setup.population.common()) == 57


def test_a_sample_of_clients_is_scored_and_trains_as_ever():
    base = SHORT | {"partition.clients": 12, "split": {"validation": 0.2, "newcomers": 1}}
    base |= {"sweep.method": ["fedper", "local", "pick"]}
    whole, some = run(base, out="whole"), run(base, {"train.eval_clients": 4}, out="some")
    assert some.runs[0]["digest"] == whole.runs[0]["digest"]
    rows, every = (results.clients("fedper").to_pylist() for results in (some, whole))
    assert [row["newcomer"] for row in rows].count(False) == 4 and all(row in every for row in rows)
    assert some.clients("pick")["client"] == some.clients("fedper")["client"]
    assert any("4 of 11 clients are scored" in notice for notice in some.runs[0]["notices"])
    assert len(set(Results("whole", "some").table["federation"].to_pylist())) == 2
    assert list(some.export("models", "fedper")) == [row["client"] for row in rows]
    with pytest.raises(InputError, match="no stored predictor"):
        some.export("one", "fedper", next(row["client"] for row in every if row not in rows))


def test_clients_that_were_never_drawn_are_marked_and_still_train_alone():
    results = run(SHORT, {"partition.clients": 12, "train.per_round": 2, "sweep.method": ["local", "fedper"]})
    took_part = results.clients("fedper")["took_part"].to_pylist()
    assert 2 <= sum(took_part) <= 4
    assert all(site.gain is not None for site in JoiningVerdict(comparison.federations(results)[0]).sites)
    told = ["never took part" in " ".join(found["notices"]) for found in results.runs]
    assert told == [False, True]


@pytest.mark.full
def test_ray_data_prepares_as_this_process_does(all_is_large, monkeypatch):
    all_is_large()
    data = Data(**parquet()["data"])
    here = loading.load(data).digest
    monkeypatch.setenv("FEDKIN_CACHE", "other")
    assert loading.load(data, Split(), lambda *work: preparing.spread(None, *work)).digest == here


LARGE = "from fedkin.data import prepared\nprepared.LARGE = 100\ndef rows():\n    return '/proc/self/cwd/rows'\n"


@pytest.mark.full
@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="needs Linux")
def test_a_node_without_the_file_gets_its_rows_from_the_drivers():
    """The path is another in each node's working folder."""
    expected = run(arrays(FORMS["grey"]), SHORT, {"cluster.actors": 1}, out="here").runs[0]["digest"]
    Path("large.py").write_text(LARGE)
    with Cluster() as cluster:
        cluster.start_head(cpus=0)
        cluster.start_worker(cpus=1)
        (cluster.folder / "node0/rows").symlink_to(Path("rows").absolute())
        settings = {"data.source": "large.py:rows", "cluster.address": cluster.address, "tracking.enabled": False}
        finish(spawn("run", *keys(SHORT, settings), "--out", "out", env=cluster.env))
    assert Results("out").runs[0]["digest"] == expected
