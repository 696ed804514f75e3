"""COMET, which clusters the clients' predictions on the pool by K-means in each round."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from fedkin import Batch, Client, Each, Federation, Ops, Predictor, Scores, option
from fedkin.methods import _pool
from fedkin.methods._clusters import kmeans
from fedkin.methods.local import PRIVATE_MODEL, private_model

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
        """Gather predictions, cluster them, and have each client train towards its centroid."""
        latest = {client: message for client, (message, _) in state.items()}
        latest |= fed.call(partial(self.predictions, encoding=self.soft_dtype), fed.sample())

        points = [_pool.decode(q, fed.classes, fed.task).flatten() for q in latest.values()]
        centroids, labels = kmeans(fed, torch.stack(points), self.clusters)
        clusters = dict(zip(latest, labels))

        encoded = [_pool.encode(c.view(-1, fed.classes), self.soft_dtype) for c in centroids]
        messages = Each({client: encoded[clusters[client]] for client in fed.sample()})
        fed.call(self.update, fed.sample(), messages)
        return {client: (latest[client], clusters[client]) for client in latest}

    async def update(self, client: Client, centroid: Tensor) -> None:
        """Train on the client's rows, beside batches of the pool that the centroid labels."""
        pool = client.public.labelled(_pool.decode(centroid, client.classes, client.task))
        result = await client.train(private_model(client), loss=self.loss, extra=pool)
        client.state[PRIVATE_MODEL] = result.weights

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        """Return the task's loss, and λ times the squared distance to the centroid on the pool."""
        task_loss = ops.criterion(ops.forward(batch.x), batch.y)
        pool = ops.draw()
        predictions = ops.link(ops.forward(pool.x))
        return task_loss, self.lam * (predictions - pool.y).square().sum(1)

    def evaluate(self, fed: Federation, state: State) -> Scores:
        clusters = {client: cluster for client, (_, cluster) in state.items()}
        return fed.score(self.personal, Each({i: clusters.get(i) for i in fed.clients}))

    async def personal(self, client: Client, cluster: int | None) -> Predictor:
        return Predictor(private_model(client), cluster=cluster)
