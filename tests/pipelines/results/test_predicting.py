"""`fedkin predict` reads a file as training did, and gives one row for each of its rows."""

import datetime
import io
import os
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedkin import InputError, load_export
from helpers import fedkin, run

DAYS = pd.date_range("2025-01-01", periods=120, freq="3D")
TABLE = pd.DataFrame(
    {
        "id": [f"{i:04}" for i in range(120)],
        "site": ["a", "b"] * 60,
        "dose": (500 + np.arange(120) * 12.5),
        "seen": DAYS,
        "ward": ["Süd", "Nord", "Ost"] * 40,
        "y": np.where(np.arange(120) > 60, "ill", "well"),
    }
)
GERMAN = {"sep": ";", "decimal": ",", "date_format": "%d/%m/%Y"}
READERS = {
    ".csv": lambda path: pd.read_csv(path, dtype={"id": str}),
    ".tsv": lambda path: pd.read_csv(path, sep="\t", dtype={"id": str}),
    ".parquet": pd.read_parquet,
    ".xlsx": lambda path: pd.read_excel(path, dtype={"id": str}),
}


def exported(table=TABLE, encoding=None, **how):
    table.to_csv("t.csv", index=False, encoding=encoding, **how)
    data = {"source": "t.csv", "label": "y", "client": "site", "drop": ["id"], "encoding": encoding}
    run({"data": data, "train.rounds": 2}).export("model", client="a")
    return load_export("model")


def test_where_a_file_is_ambiguous_trainings_answer_holds():
    model = exported(**GERMAN)
    Path("new.csv").write_text("dose;seen;ward\n1.250;03/04/2025;Süd\n")
    meant = pd.DataFrame({"dose": [1250.0], "seen": [datetime.datetime(2025, 4, 3)], "ward": ["Süd"]})
    np.testing.assert_array_equal(model.prepare("new.csv").stored, model.prepare(meant).stored)
    other = meant.assign(dose=1.25, seen=datetime.datetime(2025, 3, 4))
    told = model.prepare("new.csv", decimal=".", dates="month-first")
    np.testing.assert_array_equal(told.stored, model.prepare(other).stored)


def test_a_file_that_shows_its_own_spelling_is_read_in_it():
    model = exported(**GERMAN)
    TABLE.to_csv("us.csv", index=False, date_format="%m/%d/%Y", encoding="utf-16")
    TABLE.to_excel("book.xlsx", index=False)
    TABLE[::-1].iloc[::-1, ::-1].to_parquet("typed.parquet")
    for name in ("us.csv", "book.xlsx", "typed.parquet"):
        np.testing.assert_array_equal(model.prepare(name).stored, model.prepare("t.csv").stored, name)


def test_trainings_encoding_holds_for_files_that_are_not_unicode():
    table = TABLE.assign(ward=["Юг", "Север", "Восток"] * 40)
    model = exported(table, "cp1251")
    table.to_csv("unicode.csv", index=False)
    for name in ("t.csv", "unicode.csv"):
        prepared = model.prepare(name)
        assert prepared.notices == []
        np.testing.assert_array_equal(prepared.stored, model.prepare(table).stored)


@pytest.mark.parametrize("suffix", READERS)
def test_a_row_for_each_row_in_the_format_that_is_named(suffix):
    model = exported()
    new = TABLE[:8].astype({"dose": object})
    new.loc[2] = None
    new.loc[4, "ward"], new.loc[5, "dose"] = "West", 1e6
    new.to_csv("new.csv", index=False)
    for _ in range(2):
        ended = fedkin("predict", "model", "new.csv", "--to", f"p{suffix}", "--keep", "id")
        assert ended.status == 0, ended.err
    found = READERS[suffix](f"p{suffix}")
    assert found["row"].tolist() == list(range(8))
    assert found["id"].fillna("").tolist() == new["id"].fillna("").tolist()
    whole = [0, 1, 3, 6, 7]
    np.testing.assert_allclose(found["probability_ill"][whole], model.probabilities(TABLE)[whole, 0], atol=1e-5)
    for said in ("no value to predict from", "unseen in training", "'West'", "far outside"):
        assert said in ended.err


def test_stdout_holds_the_rows_and_nothing_else():
    exported()
    assert fedkin("predict", "model", "t.csv", "--to", "p.csv").status == 0
    pd.testing.assert_frame_equal(
        pd.read_csv(io.StringIO(fedkin("predict", "model", "t.csv").out)), pd.read_csv("p.csv")
    )


def test_no_nan_passes_as_a_prediction():
    model = exported()
    TABLE[:3].assign(dose=[600, 1e300, 700]).to_csv("new.csv", index=False)
    ended = fedkin("predict", "model", "new.csv", "--to", "p.csv")
    assert (ended.status, Path("p.csv").exists()) == (2, False)
    assert "row 3, column 'dose'" in ended.err
    stored = model.prepare(TABLE[:3]).stored
    stored[1] = np.inf
    with pytest.raises(InputError, match=r"no finite prediction for 1 row.*row 1"):
        model.compute(stored)


@pytest.mark.parametrize("name", ["t.csv", "notes.csv", "notes.xlsx", "notes.parquet", "p.json"])
def test_a_users_file_is_never_replaced(name):
    exported()
    if name != "t.csv":
        Path(name).write_text("mine,too\n1,2\n")
    before = Path(name).read_bytes()
    assert fedkin("predict", "model", "t.csv", "--to", name).status == 2
    assert Path(name).read_bytes() == before


def test_a_link_and_a_pipe_are_written_through():
    exported()
    Path("link.csv").symlink_to("real.csv")
    os.mkfifo("pipe.csv")
    heard = []
    reader = threading.Thread(target=lambda: heard.append(Path("pipe.csv").read_text()), daemon=True)
    reader.start()
    assert [fedkin("predict", "model", "t.csv", "--to", name).status for name in ("link.csv", "pipe.csv")] == [0, 0]
    reader.join(30)
    assert (Path("link.csv").is_symlink(), Path("pipe.csv").is_fifo()) == (True, True)
    assert heard == [Path("real.csv").read_text()]


def test_a_rare_class_of_another_client_is_not_named():
    table = TABLE.copy()
    table.loc[[1, 3], "y"] = "rabies"
    assert exported(table).labels == ["ill", "(withheld 1)", "well"]
    assert not [path for path in Path("model").iterdir() if b"rabies" in path.read_bytes()]
    assert fedkin("export", "out", "--client", "b", "--to", "own").status == 0
    assert load_export("own").labels == ["ill", "rabies", "well"]
