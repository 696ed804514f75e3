"""A real site reads its table as the simulation does."""

import numpy as np
import pandas as pd
import pytest

import consortium
from consortium import CLINIC, SHORT, SIMULATED, Consortium
from fedkin.core.errors import InputError, RunError
from fedkin.sites.tables import surveys
from helpers import run


def clinics(monkeypatch, **columns):
    rows = pd.DataFrame(consortium.patients(150)).assign(**columns)
    return Consortium(monkeypatch, consortium.parted(rows.to_dict("records"), "clinic"))


@pytest.mark.parametrize(
    ("columns", "data", "cause"),
    [
        ({"since": lambda x: np.where(x.ill == "yes", "2020-01-05", "")}, {}, "'since' gives the outcome away"),
        ({}, {"label": "level", "drop": ["days", "tired", "ill"]}, "looks like a measurement"),
        ({"part": lambda x: np.where(x.index % 4, "train", "test")}, {}, "'part' says which rows"),
        (
            {"alive": lambda x: x.tired},
            {"label": "alive", "time": "days", "drop": ["tired", "level"]},
            "By its name, column 'alive'",
        ),
    ],
)
def test_the_analyst_learns_why_a_column_is_refused(monkeypatch, columns, data, cause):
    sites = clinics(monkeypatch, **columns)
    with pytest.raises((InputError, RunError), match=cause):
        run({"data": CLINIC["data"] | data}, SHORT, sites.keys)


def test_classes_that_differ_in_case_stay_apart_also_where_one_is_rare(monkeypatch):
    def letters(rows):
        is_capital = np.where(rows.clinic == "west", rows.index % 25 == 1, rows.index % 2)
        return np.where(rows.age > 66, "b", np.where(is_capital, "A", "a"))

    sites = clinics(monkeypatch, ill=letters)
    settings = {"data": CLINIC["data"] | {"trust": ["age"]}, "method": "fedavg"}, SHORT, {"train.rounds": 1}
    packed = pd.read_csv(sites.files["west"], dtype=str)
    packed.to_csv("west.csv.gz", index=False)
    sites.files["west"] = sites.files["west"].with_name("west.csv.gz")
    sites.start("west")
    (real,) = run(*settings, sites.keys, out="real").runs
    (simulated,) = run(*settings, SIMULATED, out="simulated").runs
    assert real["labels"] == simulated["labels"] == ["A", "a", "b"]
    assert real["loss"] == pytest.approx(simulated["loss"], rel=1e-4)


def test_categories_that_one_site_has_side_by_side_are_not_taken_for_spellings():
    notices = []
    by_site = {"north": ["fixed", "normal"], "south": ["reversible"]}
    surveys.note_other_spellings("thal", by_site | {"west": ["fixed", "normal", "reversible"]}, notices.append)
    assert not notices
    surveys.note_other_spellings("thal", by_site, notices.append)
    assert len(notices) == 1
