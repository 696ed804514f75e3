"""Inputs that give the outcome away."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from fedkin import InputError
from fedkin.data.loading import load
from fedkin.data.settings import Data
from helpers import plan

RANDOM = np.random.default_rng(0)
AGE, LUCK = RANDOM.normal(size=(2, 300))
DIED = 1 * (AGE + LUCK > 0.5)
DAYS = RANDOM.integers(20, 2000, 300)
CLASS, MEASURED, SURVIVAL = (
    {"label": "died"},
    {"label": "days", "task": "regression"},
    {"label": "died", "time": "days"},
)
SEVERAL = {"label": ("died", "old")}
LEAKS = {
    "a date that only the dead have": (CLASS, np.where(DIED, "2020-01-05", None), True),
    "other words": (CLASS, np.where(DIED, "dead", "alive"), True),
    "one of several outcomes": (SEVERAL, 1 - DIED, True),
    "the event": (SURVIVAL, DIED + 1, True),
    "months": (SURVIVAL, DAYS // 30, True),
    "other units, reversed": (MEASURED, (32 - DAYS * 1.8).round(1), True),
    "the logarithm": (MEASURED, np.log(DAYS), True),
    "a finer grade": (CLASS, DIED * (1 + DAYS % 4), False),
    "the score behind it": (CLASS, AGE + LUCK, False),
    "a cause that most of the dead have": (CLASS, np.where(DIED * (DAYS % 4), "heart", None), False),
    "years": (SURVIVAL, DAYS // 365, False),
    "another endpoint": (SURVIVAL, np.where(LUCK > 0.5, DAYS // 3, DAYS), False),
    "bands": (MEASURED, np.where(DAYS > 900, "long", "short"), False),
}


def table(settings, **columns):
    outcomes = {"died": DIED, "days": DAYS, "old": 1 * (DAYS % 2)}
    named = [*Data(**settings).labels, settings.get("time")]
    return pd.DataFrame({"age": AGE} | {name: outcomes[name] for name in named if name} | columns)


@pytest.mark.parametrize("case", LEAKS)
def test_only_the_column_that_gives_the_outcome_away_is_named(case):
    settings, values, is_copy = LEAKS[case]
    leaks = load(Data(table(settings, suspect=values), **settings)).leaks
    assert [(leak.column, leak.is_copy) for leak in leaks] == [("suspect", is_copy)]


def test_a_copy_is_refused_unless_it_is_trusted_and_a_close_predictor_gets_a_notice():
    data = {"source": table(CLASS, copy=1 - DIED, score=AGE + LUCK), **CLASS}
    with pytest.raises(InputError, match=r"'copy' gives the outcome away.*data\.drop.*data\.trust"):
        plan({"data": data})
    assert "'score' gives the outcome away" in str(plan({"data": data | {"trust": ["copy"]}}).specs[0].notices)


def test_a_rare_outcome_is_seen_in_a_large_table():
    died = 1 * (np.random.default_rng(1).random(60_000) < 0.003)
    rows = pd.DataFrame({"age": np.resize(AGE, 60_000), "when": np.where(died, 7.0, np.nan), "died": died})
    assert [leak.column for leak in load(Data(rows, "died")).leaks] == ["when"]


def test_strong_honest_predictors_and_chance_in_a_wide_table_are_not_named():
    for real in (datasets.load_iris, datasets.load_wine, datasets.load_breast_cancer):
        assert not load(Data(real(as_frame=True).frame, "target")).leaks
    wide = pd.DataFrame(np.random.default_rng(2).integers(0, 2, (30, 300))).add_prefix("gene")
    assert not load(Data(wide, "gene0")).leaks
