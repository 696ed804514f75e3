"""FedCT, federated co-training, in which clients exchange only hard labels for the pool."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedkin import Client, Federation, option
from fedkin.methods import _pool
from fedkin.methods.local import PRIVATE_MODEL, private_model


def majority(votes: list[Tensor], classes: int, quorum: float = 0.0) -> Tensor:
    """Return each pool row's commonest vote. Ties go to the lowest class.

    Args:
        votes: Each client's labels, [pool].
        classes: The number of classes.
        quorum: The share of the votes that a label needs.

    Returns:
        The labels, [pool], with `classes` for a row whose label misses the quorum.
    """
    counts = (_pool.mean_of(votes, classes) * len(votes)).round()
    needed = math.ceil(round(quorum * len(votes), 9))
    # "No label" stands as one more class, which beats any with too few votes.
    no_label = torch.full((len(counts), 1), needed - 0.5)
    return _pool.encode(torch.cat([counts, no_label], 1), "hard")


@dataclass(frozen=True)
class FedCT(_pool.PoolMethod):
    """Clients vote on the pool's labels, and train on the result beside their own rows."""

    paper = "Abourayya et al., 2025: Little Is Enough: Boosting Privacy by Sharing Only Hard Labels"
    min_pool = 0

    quorum: float = option(
        0.9,
        "The share of the votes that a row's label needs; other rows are left out. 0 is the plain"
        " majority.",
        least=0,
        most=1,
        tune=(0.0, 0.75, 0.9),
    )

    def round(self, fed: Federation, latest: dict[int, Tensor]) -> dict[int, Tensor]:
        latest = latest | fed.call(partial(self.predictions, encoding="hard"), fed.sample())
        consensus = majority(list(latest.values()), fed.classes, self.quorum)
        fed.call(self.update, fed.sample(), consensus)
        return latest

    async def update(self, client: Client, consensus: Tensor) -> None:
        """Train on the client's rows together with the pool rows that got a label."""
        labels = consensus.long()
        agreed = np.flatnonzero(labels.numpy() < client.classes)
        rows = client.rows + client.public.labelled(labels)[agreed]
        result = await client.train(private_model(client), rows=rows)
        client.state[PRIVATE_MODEL] = result.weights
