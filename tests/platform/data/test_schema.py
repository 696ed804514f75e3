"""Each column's kind, and the value of each cell."""

import datetime
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedkin import InputError
from fedkin.data.loading import load
from fedkin.data.settings import Data
from fedkin.data.tabular.cells import Cells
from helpers import fedkin, keys, plan


def save(name, cells, mark=",", header="u"):
    Path(name).parent.mkdir(exist_ok=True)
    rows = [f'"{cell}"{mark}{"pq"[i % 2]}' for i, cell in enumerate(cells)]
    Path(name).write_text("\n".join([f"{header}{mark}y", *rows]))


def read(cells, mark=",", **keys):
    save("t.csv", cells, mark)
    return load(Data("t.csv", "y", **keys))


def values(dataset, place=0):
    column = dataset.inputs[place]
    return column.values.tolist() if column.field.numeric else [column.names[code] for code in column.values]


def day(*parts):
    return (datetime.datetime(*parts) - datetime.datetime(1970, 1, 1)) / datetime.timedelta(1)


MANY = [f"{i * 1.5}" for i in range(30)]
READ = [
    (["1,234.5", "(2)", "$-3", "-€4", "1'000", "1,23,456"], [1234.5, -2, -3, -4, 1000, 123456]),
    (["50%", "7.5 %"], [0.5, 0.075]),
    (["1.234,5", "1.250", "−2e3"], [1234.5, 1250, -2000]),
    (["1.250", "2"], [1.25, 2]),
    (["01", "23", "7p"] * 2, ["01", "23", "7p"] * 2),
    (["01", "23"] * 20 + ["7p"], ["01", "23"] * 20 + ["7p"]),
    (["02134", "10001"], ["02134", "10001"]),
    (["1240751000000100", "1240751000000101"], ["1240751000000100", "1240751000000101"]),
    (["<18", "18-65", ">65"], ["<18", "18-65", ">65"]),
    (["O’Hare", "O'Hare"], ["o'hare"] * 2),
    ([f"{cell} mg" for cell in MANY], list(map(float, MANY))),
    (["2024-02-29", "2024/3/1 18:00"], [day(2024, 2, 29), day(2024, 3, 1, 18)]),
    (["2024-01-01T00:30:00+01:00", "2024-01-01 12:00 AM"], [day(2023, 12, 31, 23, 30), day(2024, 1, 1)]),
    (["13/01/2024", "02/03/2024"], [day(2024, 1, 13), day(2024, 3, 2)]),
    (["01/13/2024", "02/03/2024"], [day(2024, 1, 13), day(2024, 2, 3)]),
    (["02.03.2024", "2-Mar-24", "March 2nd, 2024", "2024年3月2日"], [day(2024, 3, 2)] * 4),
    (["1.2.10", "1.3.11"], ["1.2.10", "1.3.11"]),
]


@pytest.mark.parametrize(("cells", "expected"), READ, ids=[cells[-1] for cells, _ in READ])
def test_cells_are_read_as_people_mean_them(cells, expected):
    assert values(read(cells)) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["02/03/2024", "04/05/2024"], "row 2.*day first or the month.*data.dates"),
        (["2024-01-01"] * 9 + ["2023-02-29"], "row 11.*'2023-02-29' is not a date"),
        ([*MANY, *["not done"] * 30], "row 32.*'not done' is not a finite number.*data.recode"),
        ([*(f"{cell} mg" for cell in MANY), "1e300"], "row 32.*'1e300' is not a finite number of mg"),
        (["0.5", "1.5", "2,5"], "row 4.*'2,5' is not"),
    ],
)
def test_a_cell_that_does_not_fit_is_named(cells, cause):
    with pytest.raises(InputError, match=cause):
        read(cells)


def test_settings_settle_what_a_file_leaves_open():
    assert values(read(["02/03/2024"] * 2, dates="month-first")) == [day(2024, 2, 3)] * 2
    with pytest.raises(InputError, match=r"data\.decimal"):
        read(["1.250", "980"], ";")
    assert values(read(["1.250", "980"], ";", decimal=",")) == [1250, 980]


def test_numbers_that_became_categories_get_a_notice():
    assert "'u' is taken as 3 categories" in read(["1", "2"] * 9 + ["three"]).notices[0]
    assert "'u' is taken as 60 categories" in read([f"{x} {unit}" for x in MANY for unit in ("mg", "g")]).notices[0]


def test_limits_of_detection_are_numbers_with_a_flag():
    save("t.csv", ["<0.01", "5", ">200", "7"] * 10)
    federated = plan({"data": {"source": "t.csv", "label": "y"}, "partition": {"kind": "iid", "clients": 1}})
    fitted, stored = federated.specs[0].federated.preprocessing.columns[0], federated.specs[0].setup.population.inputs
    assert (stored.stored[:4, 0] * fitted["deviation"] + fitted["mean"]).tolist() == pytest.approx(
        [0.01, 5, 200, 7], 1e-2
    )
    assert stored.stored[:4, 1].tolist() == [-1, 0, 1, 0]


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 99), st.sampled_from(".,"), st.sampled_from(["", "NA", " n/a "]))
def test_the_quick_reader_and_the_careful_one_give_every_bit(seed, mark, gap):
    numbers = np.random.default_rng(seed).normal(size=1100) * 10.0 ** (seed % 30 - 15)
    texts = [repr(number).replace(".", mark) for number in numbers.tolist()] + [gap]
    for start in (0, 1000):
        reading = Cells.of("u", pa.array(texts[start:])).numbers
        np.testing.assert_array_equal(reading.values[mark], [*numbers[start:], np.nan])


def test_each_file_has_its_own_decimal_mark():
    save("sites/bonn.csv", ["1,250", "2,250"], ";")
    save("sites/york.csv", ["1.25", "2.250"])
    with pytest.raises(InputError, match=r"bonn.csv, row 2.*data.decimal"):
        load(Data("sites", "y"))
    assert values(load(Data("sites", "y", decimal=","))) == [1.25, 2.25] * 2


def test_typed_cells_never_pass_through_text():
    book = openpyxl.Workbook()
    for row in [
        ["u", "v", "y"],
        [1.125, datetime.date(2024, 3, 2), "p"],
        ["2,5", "2024-03-03", "q"],
        ["NA", None, "p"],
    ]:
        book.active.append(row)
    book.save("t.xlsx")
    dataset = load(Data("t.xlsx", "y", decimal=","))
    assert (values(dataset)[:2], values(dataset, 1)[:2]) == ([1.125, 2.5], [day(2024, 3, 2), day(2024, 3, 3)])
    frame = pd.DataFrame({"u": [1.125, "n/a"], "v": pd.to_datetime(["2024-03-02 01:00+01:00"] * 2), "y": [0, 1]})
    dataset = load(Data(frame, "y", decimal=","))
    assert (values(dataset)[0], values(dataset, 1)[0]) == (1.125, day(2024, 3, 2))


def test_a_dropped_column_is_never_read_and_need_not_be_everywhere():
    save("sites/a.csv", [1, 2])
    table = pa.table({"u": [3, 4], "tags": [["x"]] * 2, "y": ["p", "q"]})
    pyarrow.parquet.write_table(table, "sites/b.parquet")
    assert values(load(Data("sites", "y", drop=("tags",)))) == [1, 2, 3, 4]
    with pytest.raises(InputError, match=r"'tags' of b.parquet.*data.drop"):
        load(Data("sites", "y"))
    with pytest.raises(InputError, match="Did you mean 'tags'"):
        load(Data("sites", "y", drop=("tags", "tag")))


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["1.1", "1.10", "2.0", "10", "2"], ["1.1", "1.10", "2", "10"]),
        (["1240751000000101", "1240751000000100"], ["1240751000000100", "1240751000000101"]),
        (["yes", "0", "no", "1", "no", "yes"], ["no", "yes"]),
        (["007", "7", "None", "x"], ["007", "7", "None", "x"]),
    ],
)
def test_labels_keep_their_spelling(labels, names):
    assert load(Data(pa.table({"u": range(len(labels)), "y": labels}), "y")).label_names == names


def test_a_row_of_data_is_not_taken_for_the_header():
    Path("t.csv").write_text(",amount,fraud\n" + "".join(f"{i},{i}.5,{('legit', 'fraud')[i > 3]}\n" for i in range(9)))
    assert len(load(Data("t.csv", "fraud")).labels) == 9


@pytest.mark.parametrize("second", ['"as new', '5"'])
def test_stray_quotes_swallow_no_rows(second):
    notes = {10: '"as new', 60: second}
    Path("t.tsv").write_text("note\ty\n" + "".join(f"{notes.get(i, 'plain')}\t{i % 2}\n" for i in range(100)))
    with pytest.raises(InputError, match="line 12, opens a quote"):
        load(Data("t.tsv", "y"))


def test_unicode_is_read_as_such_whatever_the_other_files_are_in():
    Path("sites").mkdir()
    for site, encoding in (("a", "cp1250"), ("b", "utf-8"), ("c", "utf-16")):
        Path(f"sites/{site}.csv").write_text("u,y\nŁódź,p\nŁódź,q\n", encoding)
    assert values(load(Data("sites", "y", encoding="cp1250"))) == ["łódź"] * 6
    assert "a.csv is not Unicode" in load(Data("sites", "y")).notices[0]


def test_results_beside_the_data_are_not_clients():
    save("a.csv", range(20))
    save("b.csv", range(20))
    line = ["run", *keys({"data.source": ".", "data.label": "y", "train.rounds": 1, "train.engine": "eager"})]
    assert fedkin(*line, "cluster.backend=inprocess", "tracking.enabled=false").status == 0
    assert load(Data(".", "y")).client_names == ["a", "b"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's address space")
def test_what_would_not_fit_is_refused_before_it_is_allocated():
    import resource

    rows = np.arange(40_000)
    table = pa.table({name: np.char.add("k", (rows * step % 1901).astype(str)) for name, step in zip("ab", (1, 2))})
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30), before[1]))
    try:
        with pytest.raises(InputError, match=r"3,802 inputs would need 1.2 GB.*'a' \(1,901\)"):
            plan({"data": {"source": table.append_column("y", pa.array(rows % 2)), "label": "y"}})
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
