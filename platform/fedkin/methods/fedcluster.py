"""FedCluster, which clusters the clients' updates once by K-means. It is our own reading."""

from dataclasses import dataclass

import torch

from fedkin import Client, Federation, Scores, Weights, mix, option
from fedkin.methods._clusters import Clustered, kmeans, lowest_loss, unit
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class FedCluster:
    """FedAvg at first, and then within groups of clients whose updates point the same way."""

    paper = (
        "Our reading of a baseline in PLayer-FL and FedPrism; after Sattler, Müller and Samek, 2021"
    )
    family = "clusters"

    clusters: int = option(3, "K: the number of clusters.", least=1, tune=(2, 3, 5))
    warmup: int = option(5, "Rounds of FedAvg before clustering.", least=0, names="round")

    def start(self, fed: Federation) -> Clustered:
        return Clustered([fed.initial_weights()], {})

    def round(self, fed: Federation, state: Clustered) -> Clustered:
        if state.members:
            return state.round(fed)
        (shared,) = state.models
        if fed.round <= self.warmup:
            return Clustered([FedAvg().round(fed, shared)], {})
        return self.cluster(fed, shared)

    def cluster(self, fed: Federation, shared: Weights) -> Clustered:
        """Have every client train θ, cluster the updates' directions, and average each cluster."""
        trained = fed.call(self.upload, fed.clients, shared)
        directions = torch.stack([unit((model - shared).vector()) for model in trained.values()])
        _, labels = kmeans(fed, directions, self.clusters)
        members = dict(zip(trained, labels))
        models = []
        for cluster in range(max(labels) + 1):
            clients = [client for client in trained if members[client] == cluster]
            models.append(mix([trained[i] for i in clients], [trained.sizes[i] for i in clients]))
        return Clustered(models, members)

    async def upload(self, client: Client, shared: Weights) -> Weights:
        """Train a copy of θ, and return it."""
        result = await client.train(shared)
        return result.weights

    def admit(self, fed: Federation, state: Clustered) -> Clustered:
        """Put each newcomer in the cluster whose model fits it best.

        Its update cannot be compared with the members', since the model that they left is gone.
        """
        unplaced = [i for i in fed.clients if i not in state.members] if state.members else []
        placed = fed.call(lowest_loss, unplaced, state.models)
        return Clustered(state.models, state.members | placed)

    def evaluate(self, fed: Federation, state: Clustered) -> Scores:
        return state.score(fed)
