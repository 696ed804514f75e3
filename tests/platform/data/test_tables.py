"""Tables as people save them."""

import csv
import io
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fedkin import InputError
from fedkin.data import file_types
from fedkin.data.loading import load
from fedkin.data.settings import Data
from fedkin.data.tabular import sheets
from helpers import fedkin, fedkin_run, plan, run

HEADER = ["site", "dose", "colour", "smoker", "constant", "outcome"]
ROWS = [
    [
        ("Zürich", "Oslo", "Köln")[i % 3],
        "" if i == 7 else f"{i * 37.25:.2f}",
        ("red", "pale blue")[i % 2],
        str(i % 5 == 0),
        "1",
        "ab"[i % 4 > 1],
    ]
    for i in range(60)
]
COLUMNS = {"label": "outcome", "client": "site"}


def text(rows=None, **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows(rows or [HEADER, *ROWS])
    return file.getvalue()


def changed(change, columns=range(6)):
    return [HEADER, *([change(cell) if i in columns else cell for i, cell in enumerate(row)] for row in ROWS)]


def read(content, name="t.csv", **settings):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load(Data(name, **COLUMNS | settings))


COMMAS = changed(lambda cell: cell.replace(".", ","))
SAVED = {
    "semicolons, decimal commas, cp1252, title": ("Study, 2026\n\n" + text(COMMAS, delimiter=";")).encode("cp1252"),
    "quoted decimal commas": text(COMMAS),
    "thousands": text(changed(lambda cell: cell and f"{float(cell):,.2f}", [1])),
    "tabs, utf-16": text(delimiter="\t").encode("utf-16"),
    "pipes, byte-order mark, crlf": text(delimiter="|", lineterminator="\r\n").encode("utf-8-sig"),
    "separator hint": "sep=;\n" + text(delimiter=";"),
    "empty rows": text().replace("\nOslo", "\n\n,,,,,\n  \nOslo"),
    "spaces": text(quoting=csv.QUOTE_ALL).replace('","', ' ", " '),
    "case": text([[name.upper() for name in HEADER], *changed(str.upper, [2, 3])[1:]]),
    "carriage returns": text(lineterminator="\r"),
    "full stops": text().replace("red,", "red.,", 3),
    "full-width characters": text().replace("red", "ｒｅｄ", 3).replace("37.25", "３７.２５"),
    "missing": text(changed(lambda cell: cell or "N/A")),
    "yes and no": text(changed(lambda cell: {"True": "yes", "False": "no"}[cell], [3])),
    "columns in another order": text([row[::-1] for row in [HEADER, *ROWS]]),
    "trailing separators": text().replace("\n", ",\n"),
    "header again": text([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
}


@pytest.mark.parametrize("way", SAVED)
def test_the_same_table_however_it_was_saved(way):
    assert read(SAVED[way]).digest == read(text()).digest


@pytest.mark.parametrize("word", ["€", "≤ ±½", "µ°", "北", "“…”"])
def test_utf_8_full_of_symbols_is_never_taken_for_another_encoding(word):
    Path("t.csv").write_text(content := f"{word},{word}\n" * 40)
    assert file_types.read_text(Path("t.csv"))[0] == content


@pytest.mark.parametrize("encoding", ["big5", "shift_jis", "utf-16-le"])
def test_an_encoding_that_is_named(encoding):
    Path("t.csv").write_text(content := "site,ward\n北,外科\n", encoding)
    assert file_types.read_text(Path("t.csv"), encoding)[0] == content


def test_the_same_table_in_every_container():
    clean = read(text()).digest
    frame = pd.read_csv("t.csv")
    frame.to_parquet("t.parquet")
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("rows")
    for row in [["A title"], [], HEADER, *frame.astype(object).where(frame.notna(), None).values.tolist()]:
        sheet.append(row)
    book.save("t.xlsx")
    assert {load(Data(source, **COLUMNS)).digest for source in ("t.parquet", "t.xlsx", frame)} == {clean}


def test_a_folder_has_a_file_for_each_client():
    Path("sites").mkdir()
    for site, mark in (("Oslo", ","), ("Köln", ";")):
        Path(f"sites/{site}.csv").write_text(text([HEADER[1:], *(r[1:] for r in ROWS if r[0] == site)], delimiter=mark))
    Path("sites/._Oslo.csv").write_bytes(b"\0\5")
    Path("sites/README.txt").write_text("Two sites.")
    dataset = load(Data("sites", "outcome"))
    assert (dataset.client_names, np.bincount(dataset.clients).tolist()) == (["Köln", "Oslo"], [20, 20])


def with_cell(row, column, cell):
    rows = changed(str)
    rows[row][column] = cell
    return text(rows)


def zipped():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("t.csv", text())
    return file.getvalue()


REFUSED = {
    "row 5, column 'dose': 'inf' is not a finite": with_cell(4, 1, "inf"),
    "row 5, column 'dose': '12 mg' is not a finite": with_cell(4, 1, "12 mg"),
    "row 3, column 'site': the row names no client": with_cell(2, 0, ""),
    "a decimal mark or a thousands mark": text(changed(lambda _: "1,250", [1])),
    "is a zip archive": zipped(),
    "is a Parquet file": b"PAR1 and so on",
    "is empty": b"",
    "no rows under its header": text([HEADER]),
    "line 62, has 1 cell": text() + "Source: the registry\n",
    "line 10.*(quote|cell)": with_cell(9, 5, "Q").replace("Q", '"a'),
    "is JSON": '[{"site": "a", "outcome": 1}]',
    "is not text in utf-8": text().encode("utf-16-le"),
    "two columns named 'Dose'": text().replace("colour", "Dose"),
    "Did you mean 'outcomes'.*site, dose": text().replace("outcome", "outcomes"),
    "1 different value": text(changed(lambda _: "a", [5])),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_wrong_or_ambiguous_is_named(cause):
    with pytest.raises(InputError, match=cause):
        read(REFUSED[cause])


def test_an_ambiguous_comma_is_settled_by_the_config():
    content = text(changed(lambda _: "1,250", [1]))
    doses = [{c.name: c for c in read(content, decimal=mark).inputs}["dose"].values[0] for mark in ",."]
    assert doses == [1.25, 1250]


def test_limits(monkeypatch):
    with pytest.raises(InputError, match="limit is 20,000"):
        read("outcome,site" + "".join(f",c{i}" for i in range(sheets.MAX_COLUMNS)) + "\n1,2\n")
    with pytest.raises(InputError, match="limit for categories"):
        read(text([["site", "outcome", "note"], *(["a", i % 2, f"n{i}"] for i in range(2001))]))
    monkeypatch.setattr(file_types, "MAX_FILE_BYTES", 100)
    with pytest.raises(InputError, match="limit for one file"):
        read(text())


def test_ids_and_unlabelled_rows_get_a_warning():
    rows = [[*HEADER, "id"], *([*row, i] for i, row in enumerate(ROWS)), [*ROWS[0][:5], "", 99]]
    notices = " ".join(read(text(rows)).notices)
    assert "'id' looks like a row id" in notices
    assert "1 row(s) have no label" in notices
    assert read(text()).notices == []


def test_preprocessing_is_fitted_on_training_rows_only():
    def fitted(content):
        Path("t.csv").write_text(content)
        return plan({"data": {"source": "t.csv"} | COLUMNS}).specs[0].federated

    before = fitted(text())
    test_row, train_row = (before.population.shares[part].index[0] + 1 for part in ("test", "train"))
    assert fitted(with_cell(test_row, 1, "1e9")).preprocessing == before.preprocessing
    assert fitted(with_cell(test_row, 2, "green")).preprocessing == before.preprocessing
    assert fitted(with_cell(train_row, 1, "1e9")).preprocessing != before.preprocessing
    assert before.population.inputs.stored.isfinite().all()


def test_every_row_and_every_name_is_kept():
    odd = [[name, *ROWS[0][1:]] for name in ("007", "7", "NA", "=cmd()", "NA")]
    Path("t.csv").write_text(text([HEADER, *ROWS, *odd]))
    results = run({"data": {"source": "t.csv"} | COLUMNS, "method": "fedper", "train.rounds": 2})
    assert results.clients()["client"].to_pylist() == ["007", "7", "=cmd()", "Köln", "NA", "Oslo", "Zürich"]
    assert results.runs[0]["rows"] == 65


@pytest.mark.parametrize("model", ["mlp", "transformer"])
def test_a_free_text_column(model):
    rows = [
        [*HEADER, "note"],
        *(
            [*row[:5], "ab"[i % 7 > 2], f'Felt {("fine", "dizzy")[i % 7 > 2]},\n"day" {i}']
            for i, row in enumerate(ROWS * 3)
        ),
    ]
    Path("t.csv").write_text(text(rows))
    train = {"rounds": 8, "optimizer": "adam", "lr": 0.01, "eval_every": 0}
    assert (
        run({"data": {"source": "t.csv", "text": "note"} | COLUMNS, "model": model, "train": train}).runs[0]["accuracy"]
        > 0.9
    )


def test_heart_disease_from_file_to_predictions(heart):
    data = {"data": {"source": heart, "label": "num", "client": "dataset", "drop": ["id"]}, "method": "fedper"}
    results = fedkin_run(data)
    (found,) = results.runs
    assert (found["rows"], found["clients"], found["classes"]) == (920, 4, 5)
    assert "heart.csv, natural, 4 clients" in Path("out/report.html").read_text()
    assert fedkin("export", "out", "--run", found["id"], "--client", "VA Long Beach", "--to", "va").status == 0

    rows = [[cell.replace(".", ",") for cell in row] for row in csv.reader(heart.read_text().splitlines())]
    Path("saved.csv").write_bytes(("Données cardiaques\r\n" + text(rows, delimiter=";")).encode("cp1252"))
    assert run(data, {"data.source": "saved.csv"}, out="again").runs[0]["digest"] == found["digest"]
    for source, to in ((heart, "a.csv"), ("saved.csv", "b.csv")):
        assert fedkin("predict", "va", source, "--to", to).status == 0
    predicted = pd.read_csv("a.csv")
    assert Path("a.csv").read_text() == Path("b.csv").read_text()
    assert predicted["row"].tolist() == list(range(920))
    test_rows = plan(data).specs[0].setup.population.index(3, "test")
    hits = (predicted["prediction"] == pd.read_csv(heart)["num"])[test_rows]
    assert hits.mean() == results.clients()["accuracy"][3].as_py()
