"""Every file in a folder of sites takes part, or is named."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pyreadstat
import pytest
from PIL import Image

from fedkin import InputError
from fedkin.data import file_types
from fedkin.data.loading import load
from fedkin.data.settings import Data

ROWS = np.arange(24)
TABLE = pd.DataFrame({"DOSE": np.where(ROWS == 3, np.nan, ROWS / 4), "WARD": ["042", "250"] * 12, "Y": ROWS % 3})
WRITERS = {
    "csv.gz": lambda path: TABLE.to_csv(path, index=False),
    "csv.bz2": lambda path: TABLE.to_csv(path, index=False),
    "TSV.xz": lambda path: TABLE.to_csv(path, index=False, sep="\t"),
    "txt": lambda path: TABLE.to_csv(path, index=False),
    "dta": lambda path: TABLE.to_stata(path, write_index=False),
    "sav": lambda path: pyreadstat.write_sav(TABLE, path),
    "zsav": lambda path: pyreadstat.write_sav(TABLE, path, compress=True),
    "por": lambda path: pyreadstat.write_por(TABLE, path),
    "xpt": lambda path: pyreadstat.write_xport(TABLE, path),
}


@pytest.fixture(autouse=True)
def sites(scratch):
    Path("sites").mkdir()
    for name in ("north", "south"):
        TABLE.to_csv(f"sites/{name}.csv", index=False)


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_site_gives_the_same_rows_in_every_format(suffix):
    clean = load(Data("sites", "y"))
    Path("sites/south.csv").unlink()
    WRITERS[suffix](f"sites/south.{suffix}")
    assert load(Data("sites", "y")).digest == clean.digest


@pytest.mark.parametrize("name", ["west.zip", "west.ods", "west.json", "west", "west.txt", "west.sav", "west.csv.gz"])
def test_a_file_that_cannot_take_part_is_named(name):
    Path("sites", name).write_text("something else\n")
    with pytest.raises(InputError, match=name):
        load(Data("sites", "y"))


def test_code_and_notes_are_no_sites():
    for name in ("README", "readme_v2.txt", "codebook.pdf", "study.yaml", "model.py", "Thumbs.db", "_SUCCESS"):
        Path("sites", name).write_text("Two sites.")
    TABLE.to_csv("sites/notes.csv", index=False)
    assert load(Data("sites", "y")).client_names == ["north", "notes", "south"]


def test_a_compressed_file_that_is_cut_or_too_large_is_refused(monkeypatch):
    packed = gzip.compress(Path("sites/north.csv").read_bytes())
    Path("t.csv.gz").write_bytes(packed[:-20])
    with pytest.raises(InputError, match=r"Cannot unpack .*t\.csv\.gz"):
        load(Data("t.csv.gz", "y"))
    Path("t.csv.gz").write_bytes(packed)
    monkeypatch.setattr(file_types, "MAX_FILE_BYTES", 100)
    with pytest.raises(InputError, match="unpacks to more than 100"):
        load(Data("t.csv.gz", "y"))


def test_spss_labels_name_codes_but_not_a_measurement_and_declared_gaps_are_missing():
    table = pd.DataFrame({"pain": np.append(ROWS[1:] % 11, 99), "sex": 1 + ROWS % 2, "y": 1 + ROWS % 3})
    labels = {"pain": {0: "none", 10: "worst"}, "sex": {1: "male", 2: "female"}, "y": {1: "a", 2: "A", 3: "NA"}}
    pyreadstat.write_sav(table, "t.sav", variable_value_labels=labels, missing_ranges={"pain": [99]})
    dataset = load(Data("t.sav", "y"))
    pain, sex = dataset.inputs
    np.testing.assert_array_equal(pain.values, np.append(ROWS[1:] % 11, np.nan))
    assert [sex.names[code] for code in sex.values[:2]] == ["male", "female"]
    assert [dataset.label_names[code] for code in dataset.labels] == ["a", "A", "NA"] * 8


def test_a_workbook_with_a_sheet_for_each_site_is_refused():
    with pd.ExcelWriter("t.xlsx") as book:
        for name in ("north", "south"):
            TABLE.to_excel(book, sheet_name=name, index=False)
    with pytest.raises(InputError, match=r"'north' and 'south'.*data\.sheet"):
        load(Data("t.xlsx", "y"))
    assert len(load(Data("t.xlsx", "y", sheet="south")).labels) == 24


def test_the_files_of_one_partition_are_one_client():
    for _ in range(2):
        pyarrow.parquet.write_to_dataset(pa.table(TABLE.assign(site=["a", "b"] * 12)), "lake", ["site"])
    assert load(Data("lake", "y")).client_names == ["site=a", "site=b"]


def test_an_image_of_another_format_is_named():
    for name in ("cat", "dog"):
        Path("images", name).mkdir(parents=True)
        Image.new("L", (8, 8)).save(f"images/{name}/1.png")
    Path("images/labels.csv").write_text("file\n")
    assert len(load(Data("images")).labels) == 2
    Path("images/dog/2.dcm").write_bytes(b"\0")
    with pytest.raises(InputError, match=r"2\.dcm is not an image"):
        load(Data("images"))


def test_a_file_that_repeats_anothers_rows_is_refused_unless_rows_are_alike_anyway():
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(120, 2)), columns=["u", "v"]).assign(y=np.arange(120) % 2)

    def loaded(table):
        table[:60].to_csv("sites/north.csv", index=False)
        table.to_csv("sites/south.csv", index=False)
        return load(Data("sites", "y"))

    assert len(loaded(rows.round()).labels) == 180
    with pytest.raises(InputError, match=r"60 of the 60 different rows of .*north.csv are also in .*south.csv"):
        loaded(rows)


def test_a_transport_file_that_is_cut_is_refused():
    WRITERS["xpt"]("t.xpt")
    Path("t.xpt").write_bytes(Path("t.xpt").read_bytes()[:-100])
    with pytest.raises(InputError, match="cut short"):
        load(Data("t.xpt", "y"))
