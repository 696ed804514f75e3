"""Losses and measures, worked by hand or by scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score
from torch import tensor

from fedkin.tasks import measures
from fedkin.tasks.task import Task, dice
from helpers import near


def test_macro_f1_is_scikit_learns():
    rng = np.random.default_rng(0)
    truth, p = rng.integers(0, 4, 50), torch.from_numpy(rng.dirichlet([1, 1, 1, 0.01, 1, 0.01], 50))
    tally, _ = Task("classification", 6).mark(p, torch.from_numpy(truth))
    assert tally.macro_f1 == pytest.approx(f1_score(truth, p.argmax(1), average="macro"))


def test_dice():
    truth, guess = np.array([[[1, 1], [0, 0]], [[0, 0], [0, 2]]]), np.array([[[1, 0], [0, 0]], [[0, 0], [0, 0]]])
    assert dice(guess, truth, 3) == pytest.approx(((2 / 3 + 1) / 2 + (1 + 0) / 2) / 2)


def test_focal_loss_with_class_weights():
    loss = Task("classification", 2, 2.0, (1.0, 3.0)).criterion(tensor([[0.2, 0.8]]).log(), tensor([1]))
    assert loss.item() == pytest.approx(3 * 0.2**2 * -np.log(0.8), rel=1e-5)


def test_forgetting_incentives_and_ranks():
    assert measures.forgetting([0.5, 0.8, 0.7]) == pytest.approx({"zeta": -0.1, "zeta_plus": 0.1})
    assert measures.real_forgetting(np.array([0.8, 0.2, np.nan]), np.array([0.7, 0.9, np.nan])) == pytest.approx(0.05)
    own, alone, shared = np.array([[0.9, 0.8, 0.5, np.nan], [0.5, 0.7, 0.5, np.nan], [0.6, 0.9, 0.1, np.nan]])
    assert (measures.share_above(own, alone), measures.share_above(own, alone, shared)) == (2 / 3, 1 / 3)
    assert measures.worst_tenth(np.arange(11.0)) == 0.5
    ranks, statistic, p = measures.mean_ranks(np.array([[3.0, 2, 1]] * 4))
    assert [*ranks, statistic, p] == near([1, 2, 3, 8, 0.0183])
    assert all(measures.mean_ranks(x)[2] is None for x in (np.ones((4, 3)), np.eye(2), np.array([[1.0, 2, 3]])))
