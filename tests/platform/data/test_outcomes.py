"""What the values of an outcome mean."""

import numpy as np
import pandas as pd
import pytest

from fedkin import InputError
from fedkin.data.loading import load
from fedkin.data.settings import Data
from fedkin.hub.libraries import require

NOISE = np.random.default_rng(0).normal(size=60)


def table(**columns):
    return pd.DataFrame({"u": NOISE} | {name: np.resize(values, 60) for name, values in columns.items()})


def saved(**columns):
    table(**columns).to_csv("t.csv", index=False)
    return "t.csv"


def classes(source, **settings):
    dataset = load(Data(source, "y", **settings))
    return dict(zip(dataset.label_names, np.bincount(dataset.labels).tolist()))


def test_case_sets_classes_apart_only_where_both_spellings_are_common_at_a_client():
    assert classes(saved(y=["a", "A", "b"])) == {"A": 20, "a": 20, "b": 20}
    assert classes(saved(y=["ill", "well"] * 14 + ["Ill", "well"])) == {"ill": 30, "well": 30}
    assert classes(saved(y=["yes", "Yes", "no"])) == {"no": 20, "yes": 40}
    assert classes(saved(y=["ill", "Ill", "well", "well"], site=[1, 2]), client="site") == {"ill": 30, "well": 30}
    assert classes(saved(y=["ill", "Ill", "well"]), positive="ill") == {"ill": 40, "well": 20}
    assert classes(saved(y=["a", "A", "b"]), recode={"y": {"a": "small", "A": "large"}})["small"] == 20


def test_declared_classes_stay_apart_however_rare_or_alike():
    datasets, names = require("datasets"), ["a", "A", "NA", "?", "crane", "crane"]
    rows = datasets.Dataset.from_dict({"u": NOISE[:6], "y": range(6)})
    found = load(Data(rows.cast_column("y", datasets.ClassLabel(names=[*names[:5], "crane "]))))
    assert [found.label_names[code] for code in found.labels] == [*names[:4], "crane (4)", "crane (5)"]


def test_na_is_a_class_among_codes_unless_the_file_writes_gaps_so():
    regions = ["EU", "NA", "AS"]
    with pytest.raises(InputError, match="row 3, column 'y': 'NA' may be a class or a missing label"):
        classes(saved(y=regions))
    assert classes(saved(y=regions), trust=("y",)) == classes(table(y=regions)) == dict.fromkeys(regions, 20)
    assert classes(saved(y=regions, dose=["1.5", "NA"])) == {"AS": 20, "EU": 20}
    assert classes(saved(y=["ill", "NA", "well"])) == {"ill": 20, "well": 20}


@pytest.mark.parametrize(
    "name", ["censorship", "CNSR", "isAlive", "os_censored", "Survived", "event-free", "no_relapse"]
)
def test_an_event_column_whose_name_says_the_opposite_needs_its_value(name):
    rows = table(days=np.arange(60), **{name: [1, 1, 0]})
    with pytest.raises(InputError, match=r"By its name.*data\.positive"):
        load(Data(rows, name, time="days"))
    assert load(Data(rows, name, time="days", positive=0)).labels[:, 1].sum() == 20


@pytest.mark.parametrize("name", ["event", "status", "OS", "death_by_census", "survival_event", "node_relapse"])
def test_other_event_columns_mark_the_event_with_1(name):
    assert load(Data(table(days=np.arange(60), **{name: [1, 1, 0]}), name, time="days")).labels[:, 1].sum() == 40


def test_minus_one_and_one_are_no_and_yes():
    signs = np.resize([[1, -1], [1, 1], [-1, -1]], (60, 2))
    for source in (Data((NOISE, signs), task="multilabel"), Data(table(a=signs[:, 0], b=signs[:, 1]), ("a", "b"))):
        np.testing.assert_array_equal(load(source).labels, signs > 0)
    dataset = load(Data(saved(y=["1", "1", "−1"]), "y"))
    assert dataset.label_names[dataset.positive] == "1"
    signs[0, 0] = 0
    with pytest.raises(InputError, match="1, 0, or NaN"):
        load(Data((NOISE, signs), task="multilabel"))


@pytest.mark.parametrize(
    ("task", "values", "code"),
    [
        ("regression", [*(70 + NOISE[1:]), -999], "-999"),
        ("regression", [*(70 + NOISE[3:]), 9998, 9999, 9999], "9999"),
        ("regression", [*(25 + NOISE[2:]), -1, -1], "-1"),
        ("classification", [0, 1, 0, 1, -99], "-99"),
        ("classification", [1, 2, 9], "9"),
        ("classification", [0, 1, 2, -1], "-1"),
    ],
)
def test_a_code_for_missing_in_an_outcome_is_refused(task, values, code):
    rows = table(y=values)
    for source in (Data(rows, "y", task=task), Data((NOISE, rows.y), task=task)):
        with pytest.raises(InputError, match=f"'y' has {code}, which looks like a code"):
            load(source)
    assert len(load(Data(rows, "y", task=task, trust=("y",))).labels) == 60


def test_a_code_for_missing_in_a_time_is_refused_and_in_an_input_is_named():
    rows = table(days=[*range(59), 9999], died=[0, 1], age=[*range(20, 79), 999])
    with pytest.raises(InputError, match="'days' has 9999"):
        load(Data(rows, "died", time="days"))
    dataset = load(Data(rows, "died", time="days", recode={"days": {"9999": None}}))
    assert len(dataset.labels) == 59
    assert "'age' has 999" in str(load(Data(rows, "died", drop=("days",))).notices)


@pytest.mark.parametrize(("task", "values"), [("classification", [-1, 0, 1]), ("regression", 999 - 7 * np.arange(60))])
def test_such_numbers_among_their_like_are_values(task, values):
    assert len(load(Data(table(y=values), "y", task=task)).labels) == 60


def test_a_new_name_does_not_hide_that_a_column_marks_censoring():
    with pytest.raises(InputError, match="By its name, column 'censored'"):
        load(Data(table(days=np.arange(60), censored=[1, 0]), "event", time="days", rename={"censored": "event"}))


def test_categories_that_differ_only_in_case_need_names():
    rows = table(gene=["AA", "Aa", "aa"], y=[0, 1])
    with pytest.raises(InputError, match="differ only in case"):
        load(Data(rows, "y"))
    recode = {"gene": {"AA": "two", "Aa": "one", "aa": "zero"}}
    assert load(Data(rows, "y", recode=recode)).inputs[0].names == ["one", "two", "zero"]
