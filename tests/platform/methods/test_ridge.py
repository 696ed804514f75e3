"""`ridge` beside scikit-learn and lifelines."""

import numpy as np
import pandas as pd
import pytest
import torch
from lifelines import CoxPHFitter
from sklearn import linear_model

from fedkin.methods import _penalised
from fedkin.tasks.classification import Classification
from fedkin.tasks.multilabel import MultiLabel
from fedkin.tasks.regression import Regression
from fedkin.tasks.survival import Survival
from helpers import run, vector

RANDOM = np.random.default_rng(0)
STANDARD = RANDOM.normal(size=(300, 3))
STANDARD -= np.sort(STANDARD, 0)[149]
STANDARD /= np.sqrt((STANDARD**2).sum(0) / 299)  # the scale on which the penalty acts
UNITS = np.array([1, 1000, 0.01])
SIGNAL = STANDARD @ [1, -0.5, 0] + RANDOM.normal(size=300)


def fitted(task, targets, penalty=20, x=STANDARD * UNITS + 5):
    return _penalised.fit(task, torch.tensor(x), torch.tensor(targets), penalty, np.random.default_rng(0))


def test_a_measurement_in_any_units():
    found = fitted(Regression(("y",)), SIGNAL)
    expected = linear_model.Ridge(alpha=10).fit(STANDARD, SIGNAL)  # its penalty has no factor of a half
    predicted = (STANDARD * UNITS + 5) @ found.weight[0].numpy() + found.bias.item()
    assert predicted == pytest.approx(expected.predict(STANDARD), abs=1e-5)


def test_classes():
    labels = np.digitize(SIGNAL, [-0.6, 0.6])
    found = fitted(Classification(("a", "b", "c")), labels)
    expected = linear_model.LogisticRegression(C=1 / 20, tol=1e-10).fit(STANDARD, labels)
    assert found.weight.numpy() * UNITS == pytest.approx(expected.coef_, abs=1e-3)  # our bias has a slight penalty


def test_outcomes_that_are_partly_unknown():
    flags = np.stack([SIGNAL > 0, np.where(np.arange(300) < 200, SIGNAL < 0, -1)], 1).astype(float)
    found = fitted(MultiLabel(("a", "b")), flags)
    expected = linear_model.LogisticRegression(C=1 / 40, tol=1e-10).fit(STANDARD[:200], flags[:200, 1])
    assert found.weight[1].numpy() * UNITS == pytest.approx(expected.coef_[0], abs=1e-3)  # the loss is a mean of two


def test_survival():
    frame = pd.DataFrame(STANDARD).assign(time=np.exp(-SIGNAL), event=np.arange(300) % 3 > 0)
    found = fitted(Survival(("risk",)), frame[["time", "event"]].to_numpy(float), penalty=1e-6)
    expected = CoxPHFitter().fit(frame, "time", "event").params_.to_numpy()
    assert found.weight[0].numpy() * UNITS == pytest.approx(expected, abs=1e-4)


def test_cross_validation_shrinks_noise_and_leaves_a_clear_signal():
    x = np.random.default_rng(1).normal(size=(300, 40))
    assert fitted(Regression(("y",)), SIGNAL, None, x).penalty >= 300
    assert fitted(Regression(("y",)), x.sum(1) + 0.01 * SIGNAL, None, x).penalty <= 0.1


def test_a_column_that_is_nearly_constant_is_shrunk_like_a_rare_category():
    rare = np.arange(300)[:, None] == 0
    as_flag, as_area = (fitted(Regression(("y",)), SIGNAL, x=np.hstack([STANDARD, size * rare])) for size in (1, 50))
    assert 50 * as_area.weight[0, -1] == pytest.approx(as_flag.weight[0, -1])


def test_a_single_row_and_a_single_class_give_finite_risks():
    found = fitted(Classification(("a", "b")), np.array([1]), None, STANDARD[:1])
    assert not found.weight.any()
    assert 0.5 < found.bias.softmax(0)[1] < 0.95


def test_it_fits_anew_after_a_drift():
    data = {"data.source": (STANDARD, 1 * (SIGNAL > 0), np.arange(300) % 2), "method": "ridge", "train.rounds": 2}
    before = run(data)
    after = run(data, {"partition.drift": {"kind": "relabel", "at": 2, "fraction": 1}})
    assert vector(after) == pytest.approx(-vector(before), abs=1e-4)
