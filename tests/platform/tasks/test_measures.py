"""Losses and measures, worked by hand or by scikit-learn and lifelines."""

import numpy as np
import pandas as pd
import pytest
import torch
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index
from sklearn import metrics
from sklearn.calibration import calibration_curve
from torch import tensor

from fedkin.api.predictor import Blend, Predictor, scored
from fedkin.tasks import binary, scores
from fedkin.tasks.classification import Classification
from fedkin.tasks.multilabel import MultiLabel
from fedkin.tasks.regression import Regression
from fedkin.tasks.segmentation import Segmentation
from fedkin.tasks.survival import Survival
from fedkin.tasks.tallies import tally_each
from fedkin_pipelines.verdict.incentives import share_above
from fedkin_pipelines.verdict.ranking import mean_ranks
from helpers import near

SEEDS = pytest.mark.parametrize("seed", range(4))
BINARY, SURVIVAL = Classification(("no", "yes"), positive=1, threshold=0.33), Survival(("risk",))


def values(task, predictions, labels):
    return task.mark(predictions, labels, task.measures).values


def risks(seed, *shape):
    """With ties."""
    rng = np.random.default_rng(seed)
    risk = rng.integers(1, 30, shape) / 31
    return risk, (rng.random(shape) < risk * 0.7).astype(int)


def times(seed, rows):
    rng = np.random.default_rng(seed)
    risk = rng.normal(size=rows).round(1)
    return risk[:, None], np.stack([(5 * rng.exponential(np.exp(-risk))).round(), rng.random(rows) < 0.6], 1)


@SEEDS
def test_measures_of_a_risk(seed):
    risk, y = risks(seed, 90)
    seen, said = calibration_curve(y, risk, n_bins=10)
    assert values(BINARY, np.stack([1 - risk, risk], 1), y) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y, risk > 0.5),
            "balanced_accuracy": metrics.balanced_accuracy_score(y, risk > 0.5),
            "macro_f1": metrics.f1_score(y, risk > 0.5, average="macro"),
            "auroc": metrics.roc_auc_score(y, risk),
            "auprc": metrics.average_precision_score(y, risk),
            "brier": metrics.brier_score_loss(y, risk),
            "loss": metrics.log_loss(y, risk),
            "ece": np.average(abs(seen - said), weights=np.unique(risk // 0.1, return_counts=True)[1]),
            "observed_expected": y.sum() / risk.sum(),
            "sensitivity": metrics.recall_score(y, risk > 0.33),
            "specificity": metrics.recall_score(y, risk > 0.33, pos_label=0),
        }
    )
    false, true, _ = metrics.roc_curve(y, risk)
    flagged = risk > binary.youden(risk, y > 0)
    assert flagged[y > 0].mean() - flagged[y == 0].mean() == pytest.approx((true - false).max())


def test_measures_of_several_classes():
    rng = np.random.default_rng(0)
    y, p = rng.integers(0, 4, 50), rng.dirichlet([1, 1, 1, 0.01, 1, 0.01], 50)
    found = values(Classification(tuple("abcdef")), p, y)
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(y, p.argmax(1), average="macro"))
    assert found["brier"] == pytest.approx(metrics.brier_score_loss(y, p, labels=range(6)))
    assert found["balanced_accuracy"] == pytest.approx(
        metrics.recall_score(y, p.argmax(1), labels=range(4), average="macro")
    )


@SEEDS
def test_measures_of_several_outcomes_leave_unknown_ones_out(seed):
    (risk, y), task = risks(seed, 60, 3), MultiLabel(tuple("abc"))
    found = values(task, risk, y)
    assert [found["macro_f1"], found["micro_f1"], found["auprc"]] == pytest.approx(
        [metrics.f1_score(y, risk > 0.5, average=x) for x in ("macro", "micro")]
        + [metrics.average_precision_score(y, risk)]
    )
    y[:20, 0], y[:, 2] = -1, 0
    own = metrics.roc_auc_score(y[20:, 0], risk[20:, 0]), metrics.roc_auc_score(y[:, 1], risk[:, 1])
    assert values(task, risk, y)["auroc"] == pytest.approx(np.mean(own))


def test_measures_of_a_measurement_are_pooled_in_its_units():
    y, p = np.random.default_rng(0).normal(3e3, 500, (2, 40))
    task = Regression(("y",)).fitted(y)
    tallies = [task.mark(p[rows, None], y[rows], task.measures) for rows in (slice(9), slice(9, 40))]
    theirs = metrics.root_mean_squared_error, metrics.mean_absolute_error, metrics.r2_score
    assert [scores.pooled(task, tallies, x) for x in ("rmse", "mae", "r2")] == pytest.approx([f(y, p) for f in theirs])


def test_r2_holds_for_a_site_far_from_the_others():
    y, error = np.random.default_rng(0).normal(size=(2, 40))
    task = Regression(("y",), mean=5e8, deviation=5e8)
    predictions = 1e9 + y[:, None] + error[:, None] / 2
    (tally,) = tally_each(task, [predictions], [1e9 + y], ["r2"])
    influence = task.measures["r2"].influence(predictions, 1e9 + y)
    assert [tally.values["r2"], influence[0]] == near([metrics.r2_score(y, y + error / 2)] * 2)


@pytest.mark.parametrize("margin", [22, -120, 3000])
@pytest.mark.parametrize("task", [BINARY, MultiLabel(("a", "b"))], ids=["binary", "multilabel"])
def test_a_confident_model_is_ranked_by_its_logits_also_in_a_blend_and_from_its_file(task, margin):
    risk, y = risks(0, 90)
    ranking = tensor(5 * risk + margin).float()
    if task is BINARY:
        logits, labels = torch.stack([0 * ranking, ranking], 1), y
    else:
        logits, labels = torch.stack([ranking, ranking], 1), np.stack([y, y], 1)
    blend = Blend([Predictor(None), Predictor(None)], [0.3, 0.7])
    predictions = task.predictions(scored(blend, [logits, logits], task), labels)
    expected = [metrics.roc_auc_score(y, risk), metrics.average_precision_score(y, risk)]
    for pair in ((predictions, labels), task.parsed(task.columns(predictions, labels))):
        assert [values(task, *pair)[name] for name in ("auroc", "auprc")] == pytest.approx(expected)


def test_several_outcomes_that_were_stored_without_log_odds_are_ranked_by_their_risks():
    risk, y = risks(0, 60)
    task = MultiLabel(("a",))
    assert values(task, *task.parsed({"p_a": risk, "label_a": y}))["auroc"] == near(metrics.roc_auc_score(y, risk))


@SEEDS
def test_the_c_index_is_lifelines(seed):
    risk, y = times(seed, 80)
    assert values(SURVIVAL, risk, y)["c_index"] == pytest.approx(concordance_index(y[:, 0], -risk[:, 0], y[:, 1]))


def test_coxs_loss_is_lifelines_partial_likelihood():
    x, y = times(0, 50)
    y[:, 0] += np.arange(50) / 100  # lifelines treats ties as Efron does
    fitted = CoxPHFitter().fit(pd.DataFrame({"x": x[:, 0], "t": y[:, 0], "e": y[:, 1]}), "t", "e")
    loss = SURVIVAL.criterion(tensor(x * fitted.params_["x"]), tensor(y)).mean()
    assert loss.item() == pytest.approx(-fitted.log_likelihood_ / y[:, 1].sum())


def test_coxs_loss_with_ties_padding_and_no_event():
    risk, y = tensor([[0.0], [1.0], [2.0], [9.0]] * 2), tensor([[1.0, 1], [1, 1], [2, 0], [5, 1], *[[1, 0]] * 4])
    losses = SURVIVAL.stacked_criterion(risk, y, tensor([[1.0, 1, 1, 0], [1, 1, 1, 1]])).view(2, 4)
    assert (losses.sum(1) / tensor([3, 4])).tolist() == near([torch.logsumexp(risk[:3, 0], 0).item() - 0.5, 0])


def test_a_site_with_one_class_or_no_pair_has_no_score():
    found = values(BINARY, np.full((4, 2), 0.5), np.zeros(4, int))
    assert np.isnan([found[name] for name in ("auroc", "auprc", "balanced_accuracy", "sensitivity")]).all()
    assert np.isnan(values(SURVIVAL, np.eye(3)[:, :1], np.array([[1.0, 0], [2, 0], [3, 1]]))["c_index"])


@pytest.mark.parametrize("name", ["accuracy", "macro_f1", "auroc", "auprc", "c_index"])
def test_a_rows_influence_is_what_leaving_it_out_does(name):
    risk, y = risks(0, 200)
    task, p, y = (SURVIVAL, *times(0, 200)) if name == "c_index" else (BINARY, np.stack([1 - risk, risk], 1), y)
    measure = task.measures[name]
    value, influence = measure.influence(p, y)
    falls = np.array([value - measure.value(np.delete(p, row, 0), np.delete(y, row, 0)) for row in range(200)])
    assert np.linalg.norm(influence - falls) < 0.1 * np.linalg.norm(falls)


def test_dice():
    truth, guess = np.array([[[1, 1], [0, 0]], [[0, 0], [0, 2]]]), np.array([[[1, 0], [0, 0]], [[0, 0], [0, 0]]])
    task = Segmentation(tuple("abc"))
    found = values(task, task.predictions(np.moveaxis(np.eye(3)[guess], -1, 1), truth), truth)
    assert found["dice"] == pytest.approx(((2 / 3 + 1) / 2 + (1 + 0) / 2) / 2)


def test_focal_loss_with_class_weights():
    task = Classification(("a", "b"), focal=2.0, class_weights=(1.0, 3.0))
    assert task.criterion(tensor([[0.2, 0.8]]).log(), tensor([1])).item() == near(3 * 0.2**2 * -np.log(0.8))


def test_forgetting_incentives_and_ranks():
    assert scores.forgetting([0.5, 0.8, 0.7]) == pytest.approx({"zeta": -0.1, "zeta_plus": 0.1})
    assert scores.real_forgetting(np.array([0.8, 0.2, np.nan]), np.array([0.7, 0.9, np.nan])) == pytest.approx(0.05)
    own, alone, shared = np.array([[0.9, 0.8, 0.5, np.nan], [0.5, 0.7, 0.5, np.nan], [0.6, 0.9, 0.1, np.nan]])
    assert (share_above(own, alone), share_above(own, alone, shared)) == (2 / 3, 1 / 3)
    assert [scores.worst_tenth(np.arange(11.0), sign) for sign in (1, -1)] == [0.5, 9.5]
    ranks, statistic, p = mean_ranks(np.array([[3.0, 2, 1]] * 4))
    assert [*ranks, statistic, p] == near([1, 2, 3, 8, 0.0183])
    assert all(mean_ranks(x)[2] is None for x in (np.ones((4, 3)), np.eye(2), np.array([[1.0, 2, 3]])))
