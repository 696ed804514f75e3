"""The weights of `pick`."""

import numpy as np

from fedkin.runtime import pick
from helpers import near


def test_picks_weights():
    chances = np.array([[1, 1e-12]] * 30)
    assert pick.em(chances, np.array([0.5, 0.5]), 10).tolist() == near([35 / 40, 5 / 40])
    shares = pick.Pick().shares({0: chances, 1: chances[:0]}, [0, 1])
    assert shares[1].tolist() == near([30.5 / 31, 0.5 / 31])


def test_no_row_has_a_say_in_the_blend_that_it_judges():
    rng = np.random.default_rng(0)
    chances = {client: rng.random((rows, 2, 2, 3)) for client, rows in enumerate((12, 1, 0))}
    before = pick.Pick().unseen_shares(chances, [0, 1, 2])
    chances[0][6] = [1, 1e-12, 1e-12]
    after = pick.Pick().unseen_shares(chances, [0, 1, 2])
    assert [own.shape for own in after.values()] == [(12, 3), (1, 3), (0, 3)]
    assert np.flatnonzero((before[0] == after[0]).all(1)).tolist() == [1, 6, 11]
