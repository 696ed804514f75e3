from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from fedkin import Batch, Client, Each, Federation, Ops, Predictor, Scores, option
from fedkin.methods import _pool
from fedkin.methods._clusters import kmeans
from fedkin.methods.local import own

State = dict[int, tuple[Tensor, int]]
"""Each client's latest predictions, and their cluster."""


@dataclass(frozen=True)
class Comet(_pool.PoolMethod):
    """Clients are held near the centroid of those who predict like them on the pool."""

    paper = (
        "After Cho et al., 2021: personalised federated learning with clustered knowledge transfer"
    )
    tasks = ("classification", "regression", "multilabel")

    clusters: int = option(3, "K: the number of clusters.", least=1)
    lam: float = option(
        1.0, "λ: the weight of the distance to the centroid.", least=0, tune=(0.1, 1.0, 10.0)
    )
    soft_dtype: Literal["float16", "float32"] = option(
        "float16", "The type of probabilities on the wire."
    )

    def round(self, fed: Federation, state: State) -> State:
        latest = {client: message for client, (message, _) in state.items()}
        latest |= fed.call(partial(self.predictions, encoding=self.soft_dtype), fed.sample())
        points = torch.stack(
            [_pool.decode(message, fed.classes, fed.task).flatten() for message in latest.values()]
        )
        centroids, labels = kmeans(fed, points, self.clusters)
        messages = [_pool.encode(c.view(-1, fed.classes), self.soft_dtype) for c in centroids]
        state = dict(zip(latest, zip(latest.values(), labels)))
        fed.call(
            self.update,
            fed.sample(),
            Each({client: messages[state[client][1]] for client in fed.sample()}),
        )
        return state

    async def update(self, client: Client, centroid: Tensor) -> None:
        pool = client.public.labelled(_pool.decode(centroid, client.classes, client.task))
        client.state["own"] = (await client.train(own(client), loss=self.loss, extra=pool)).weights

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        private = ops.criterion(ops.forward(batch.x), batch.y)
        pool = ops.draw()
        return private, self.lam * (ops.link(ops.forward(pool.x)) - pool.y).square().sum(1)

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return fed.score(
            self.personal, Each({i: state[i][1] if i in state else None for i in fed.clients})
        )

    async def personal(self, client: Client, cluster: int | None) -> Predictor:
        return Predictor(own(client), cluster=cluster)
