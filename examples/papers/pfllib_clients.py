"""Fashion-MNIST dealt to 20 clients with the draws that PFLlib's generator makes from its fixed seed.

A personalised score depends on the Dirichlet draw, so a comparison with its table needs the same one.
"""

import numpy as np

from fedkin.data.settings import Data
from fedkin.data.sources import published

CLIENTS, ALPHA, FEWEST_ROWS, SEED = 20, 0.1, 40, 1


def owners_of(labels):
    """Each row's client. Those who hold their even share get no later class; too small a client means a new draw."""
    rng, owners = np.random.RandomState(SEED), np.zeros(len(labels), int)
    sizes = np.zeros(CLIENTS, int)
    while sizes.min() < FEWEST_ROWS:
        sizes[:] = 0
        for label in np.unique(labels):
            rows = rng.permutation(np.flatnonzero(labels == label))
            shares = rng.dirichlet([ALPHA] * CLIENTS) * (sizes < len(labels) / CLIENTS)
            ends = (np.cumsum(shares / shares.sum())[:-1] * len(rows)).astype(int)
            owners[rows] = np.searchsorted(ends, np.arange(len(rows)), side="right")
            sizes += np.bincount(owners[rows], minlength=CLIENTS)
    return owners


def federation():
    images = published("fashion-mnist", Data())
    return images.inputs, images.labels, owners_of(images.labels)
