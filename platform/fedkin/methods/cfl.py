"""Clustered federated learning, which starts with one cluster and splits clusters in two.

A cluster splits when its mean update is small, below ε1, while some member's is large, above ε2.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedkin import Each, Federation, Scores, Weights, mix, option
from fedkin.methods import _clusters, fedavg
from fedkin.methods._clusters import Clustered


def _unweighted_mean(models: list[Weights]) -> Weights:
    return mix(models, [1] * len(models))


@dataclass(frozen=True)
class CFL:
    """FedAvg in clusters, which split in two when their clients pull in different directions."""

    paper = (
        "Sattler, Müller and Samek, 2020: Clustered Federated Learning: Model-Agnostic Distributed"
        " Multitask Optimization under Privacy Constraints"
    )
    family = "clusters"

    warmup: int = option(
        20, "The first round in which a cluster may split.", least=1, names="round"
    )
    eps1: float = option(
        0.4,
        "ε1: the mean update's norm must be below this. It depends on the rate and the model.",
        least=0,
    )
    eps2: float = option(
        1.6, "ε2: and some client's must be above this.", least=0, tune=(0.4, 1.6, 6.4)
    )

    def start(self, fed: Federation) -> Clustered:
        return Clustered([fed.initial_weights()], dict.fromkeys(fed.clients, 0))

    def round(self, fed: Federation, state: Clustered) -> Clustered:
        """Train within each cluster, split those that disagree, and average each."""
        starts = {client: state.models[state.members[client]] for client in fed.sample()}
        trained = fed.call(fedavg.trained, list(starts), Each(starts))
        models = list(state.models)
        members = dict(state.members)
        for cluster in sorted({members[client] for client in trained}):
            clients = [client for client in trained if members[client] == cluster]
            leaving = []
            if fed.round >= self.warmup:
                updates = torch.stack([(trained[i] - starts[i]).vector() for i in clients])
                leaving = [clients[row] for row in self.leaving(updates)]
            if leaving:
                members |= dict.fromkeys(leaving, len(models))
                models.append(_unweighted_mean([trained[i] for i in leaving]))
            staying = [client for client in clients if members[client] == cluster]
            models[cluster] = _unweighted_mean([trained[i] for i in staying])
        return Clustered(models, members)

    def leaving(self, updates: Tensor) -> list[int]:
        """Return the rows of `updates`, [clients, parameters], that leave their cluster, if any.

        They are the smaller half of a split by cosine. Absent clients stay with the larger.
        """
        from sklearn.cluster import AgglomerativeClustering

        if len(updates) < 3:
            return []
        if updates.mean(0).norm() >= self.eps1 or updates.norm(dim=1).max() <= self.eps2:
            return []
        distances = 1 - _clusters.unit(updates) @ _clusters.unit(updates).T
        bipartition = AgglomerativeClustering(2, metric="precomputed", linkage="complete")
        sides = bipartition.fit_predict(distances.numpy())
        with_first = (sides == sides[0]).nonzero()[0].tolist()
        others = (sides != sides[0]).nonzero()[0].tolist()
        return others if len(others) <= len(with_first) else with_first

    def admit(self, fed: Federation, state: Clustered) -> Clustered:
        """Put each newcomer in the cluster whose model fits it best."""
        placed = fed.call(_clusters.lowest_loss, fed.clients, state.models)
        return replace(state, members=state.members | placed)

    def evaluate(self, fed: Federation, state: Clustered) -> Scores:
        return state.score(fed)
