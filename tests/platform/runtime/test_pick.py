"""The weights of `pick`."""

import numpy as np

from fedkin.runtime import pick
from fedkin.tasks.classification import Classification
from fedkin.tasks.regression import Regression
from helpers import near

CLASSES = Classification(("a", "b"))


def trial(chances):
    """Of rows of class 0, to which each method gives these chances."""
    return pick.ValidationRows(np.stack([chances, 1 - chances], 1), np.zeros(len(chances), int))


def test_picks_weights():
    chances = np.array([[1, 1e-12]] * 30)
    assert pick.em(chances, np.array([0.5, 0.5]), 10).tolist() == near([35 / 40, 5 / 40])
    shares = pick.Pick().shares(CLASSES, {0: trial(chances), 1: trial(chances[:0])}, [0, 1])
    assert shares[1].tolist() == near([30.5 / 31, 0.5 / 31])


def test_no_row_has_a_say_in_the_blend_that_it_judges():
    rng = np.random.default_rng(0)
    chances = {client: rng.random((rows, 3)) for client, rows in enumerate((12, 1, 0))}
    before = pick.Pick().unseen_shares(CLASSES, {i: trial(own) for i, own in chances.items()}, [0, 1, 2])
    chances[0][6] = [1, 1e-12, 1e-12]
    after = pick.Pick().unseen_shares(CLASSES, {i: trial(own) for i, own in chances.items()}, [0, 1, 2])
    assert [own.shape for own in after.values()] == [(12, 3), (1, 3), (0, 3)]
    assert np.flatnonzero((before[0] == after[0]).all(1)).tolist() == [1, 6, 11]


def test_another_metric_is_served_by_the_blend_that_does_most_for_it():
    y = np.random.default_rng(0).normal(size=30)
    linked = np.stack([y + 1, y - 1, y + 5], 1)[:, None]
    assert pick.Pick().shares(Regression(("y",)), {0: pick.ValidationRows(linked, y)}, [0])[0].tolist() == [0.5, 0.5, 0]
