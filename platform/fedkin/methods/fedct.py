import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedkin import Client, Federation, option
from fedkin.methods import _pool
from fedkin.methods.local import own


def majority(votes: list[Tensor], classes: int, quorum: float = 0.0) -> Tensor:
    """Return each row's commonest vote, or `classes` if it has under `quorum` of them. Ties go to the lowest class."""
    counts = (_pool.mean_of(votes, classes) * len(votes)).round()
    needed = math.ceil(round(quorum * len(votes), 9))
    no_label = torch.full((len(counts), 1), needed - 0.5)
    return _pool.encode(torch.cat([counts, no_label], 1), "hard")


@dataclass(frozen=True)
class FedCT(_pool.PoolMethod):
    """Clients vote on the pool's labels, and train on the result beside their own rows."""

    paper = "Abourayya et al., 2025: Little Is Enough: Boosting Privacy by Sharing Only Hard Labels"
    min_pool = 0

    quorum: float = option(
        0.9,
        "The share of the votes that a row's label needs; other rows are left out. 0 is the plain majority.",
        least=0,
        most=1,
        tune=(0.0, 0.75, 0.9),
    )

    def round(self, fed: Federation, latest: dict[int, Tensor]) -> dict[int, Tensor]:
        latest = latest | fed.call(partial(self.predictions, encoding="hard"), fed.sample())
        fed.call(
            self.update, fed.sample(), majority(list(latest.values()), fed.classes, self.quorum)
        )
        return latest

    async def update(self, client: Client, voted: Tensor) -> None:
        labels = voted.long()
        agreed = np.flatnonzero(labels.numpy() < client.classes)
        rows = client.rows + client.public.labelled(labels)[agreed]
        client.state["own"] = (await client.train(own(client), rows=rows)).weights
