"""The common parts of methods that keep a model for each cluster of clients."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkin import Client, Each, Federation, Predictor, Scores, Weights, mix
from fedkin.methods.fedavg import FedAvg


@functools.cache
def _thread_pools() -> Any:
    import sklearn.cluster  # noqa: F401  (the controller sees only the pools that are loaded)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def kmeans(
    fed: Federation, points: Tensor, count: int, start: Tensor | None = None
) -> tuple[Tensor, list[int]]:
    """Centroids and labels, with no more clusters than distinct points. One thread keeps the bits the same."""
    from sklearn.cluster import KMeans

    count = min(count, distinct(points, count))
    seed = int(fed.rng("kmeans").integers(2**31))
    begin = {"n_init": 10} if start is None else {"n_init": 1, "init": start.numpy()}
    with _thread_pools().limit(limits=1):
        fitted = KMeans(count, random_state=seed, **begin).fit(points.numpy())
    return torch.from_numpy(fitted.cluster_centers_), fitted.labels_.tolist()


def distinct(points: Tensor, enough: int) -> int:
    """How many different rows there are, counting no further than `enough`."""
    seen = set()
    for point in points.numpy():
        seen.add(point.tobytes())
        if len(seen) == enough:
            break
    return len(seen)


def unit(vector: Tensor) -> Tensor:
    """Scaled to length 1; zero stays zero."""
    return torch.nn.functional.normalize(vector, dim=-1, eps=1e-30)


def mixtures(models: Sequence[Weights], vectors: Tensor, shares: Tensor) -> list[Weights]:
    """`mix(models, row)` for each row of `shares`, as one product with the models' `vectors`."""
    mixed = map(models[0].with_vector, (shares / shares.sum(1, keepdim=True)).to(vectors) @ vectors)
    if not models[0].layout.buffers:
        return list(mixed)
    buffers = [model.only(model.layout.buffers) for model in models]
    return [own | mix(buffers, row) for own, row in zip(mixed, shares.tolist())]


async def lowest_loss(client: Client, models: list[Weights]) -> int:
    return int(np.argmin([await client.loss(model) for model in models])) if len(models) > 1 else 0


async def update(client: Client, cluster: int, model: Weights) -> None:
    client.send((await client.train(model)).weights, to=cluster)


def renewed(models: list[Weights], means: Mapping[int, Weights]) -> list[Weights]:
    """A cluster that nobody trained keeps its model."""
    return [means.get(cluster, model) for cluster, model in enumerate(models)]


async def _personal(client: Client, models: list[Weights], cluster: int) -> Predictor:
    return Predictor(models[cluster], cluster=cluster)


@dataclass(frozen=True)
class Clustered:
    """Fixed clusters, each of which runs FedAvg."""

    models: list[Weights]
    members: dict[int, int]

    def round(self, fed: Federation) -> "Clustered":
        clusters = Each({client: self.members[client] for client in fed.sample()})
        models = Each({client: self.models[cluster] for client, cluster in clusters.items()})
        return Clustered(
            renewed(self.models, fed.call(update, clusters, clusters, models).means), self.members
        )

    def score(self, fed: Federation) -> Scores:
        if not self.members:
            return FedAvg().evaluate(fed, self.models[0])
        return fed.score(_personal, self.models, Each(self.members))
