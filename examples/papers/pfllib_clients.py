"""Fashion-MNIST dealt to 20 clients with the draws that PFLlib's generator makes from its seed.

A personalised score depends on the Dirichlet draw, so a comparison with PFLlib's table needs the
same one.
"""

import numpy as np

from fedkin.data.settings import Data
from fedkin.data.sources import published

CLIENTS = 20
ALPHA = 0.1
FEWEST_ROWS = 40
SEED = 1


def owners_of(labels):
    """Return each row's client.

    A client that holds its even share of the rows gets no later class. If any client ends up too
    small, all classes are drawn again.
    """
    rng = np.random.RandomState(SEED)
    owners = np.zeros(len(labels), int)
    sizes = np.zeros(CLIENTS, int)
    while sizes.min() < FEWEST_ROWS:
        sizes[:] = 0
        for label in np.unique(labels):
            rows = rng.permutation(np.flatnonzero(labels == label))
            shares = rng.dirichlet([ALPHA] * CLIENTS)
            shares[sizes >= len(labels) / CLIENTS] = 0
            ends = (np.cumsum(shares / shares.sum())[:-1] * len(rows)).astype(int)
            owners[rows] = np.searchsorted(ends, np.arange(len(rows)), side="right")
            sizes += np.bincount(owners[rows], minlength=CLIENTS)
    return owners


def federation():
    """Return the images, their labels and their clients, as `data.source` takes them."""
    images = published("fashion-mnist", Data())
    return images.inputs, images.labels, owners_of(images.labels)
