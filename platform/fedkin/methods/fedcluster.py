from dataclasses import dataclass

import torch

from fedkin import Client, Federation, Scores, Weights, mix, option
from fedkin.methods._clusters import Clustered, kmeans, lowest_loss, unit
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class FedCluster:
    """FedAvg at first; then clients are grouped by the direction of their updates, and each group goes its own way."""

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
        trained = fed.call(self.upload, fed.clients, shared)
        _, labels = kmeans(
            fed, torch.stack([unit((w - shared).vector()) for w in trained.values()]), self.clusters
        )
        members = dict(zip(trained, labels))
        groups = [[i for i in trained if members[i] == k] for k in range(max(labels) + 1)]
        return Clustered(
            [mix([trained[i] for i in ids], [trained.sizes[i] for i in ids]) for ids in groups],
            members,
        )

    async def upload(self, client: Client, shared: Weights) -> Weights:
        return (await client.train(shared)).weights

    def admit(self, fed: Federation, state: Clustered) -> Clustered:
        """The model from which the updates were compared is gone, so a newcomer takes the one that fits it best."""
        new = [client for client in fed.clients if state.members and client not in state.members]
        return Clustered(state.models, state.members | fed.call(lowest_loss, new, state.models))

    def evaluate(self, fed: Federation, state: Clustered) -> Scores:
        return state.score(fed)
