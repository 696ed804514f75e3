from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedkin import Each, Federation, Scores, mix, option
from fedkin.methods import _clusters, fedavg
from fedkin.methods._clusters import Clustered


@dataclass(frozen=True)
class CFL:
    """FedAvg in clusters, of which one splits in two when its clients pull hard in different directions."""

    paper = (
        "Sattler, Müller and Samek, 2020: Clustered Federated Learning: Model-Agnostic Distributed Multitask"
        " Optimization under Privacy Constraints"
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
        starts = Each({client: state.models[state.members[client]] for client in fed.sample()})
        trained, models, members = (
            fed.call(fedavg.trained, starts, starts),
            list(state.models),
            dict(state.members),
        )
        for cluster in sorted({members[client] for client in trained}):
            own = [client for client in trained if members[client] == cluster]
            updates = torch.stack([(trained[client] - starts[client]).vector() for client in own])
            if fed.round >= self.warmup and (
                leaving := [own[place] for place in self.leaving(updates)]
            ):
                members |= dict.fromkeys(leaving, len(models))
                models.append(mix([trained[client] for client in leaving], [1] * len(leaving)))
            staying = [trained[client] for client in own if members[client] == cluster]
            models[cluster] = mix(staying, [1] * len(staying))
        return Clustered(models, members)

    def leaving(self, updates: Tensor) -> list[int]:
        """The smaller half of a cluster that splits. Absent clients stay with the larger."""
        from sklearn.cluster import AgglomerativeClustering

        if (
            len(updates) < 3
            or updates.mean(0).norm() >= self.eps1
            or updates.norm(dim=1).max() <= self.eps2
        ):
            return []
        distances = 1 - _clusters.unit(updates) @ _clusters.unit(updates).T
        sides = AgglomerativeClustering(2, metric="precomputed", linkage="complete").fit_predict(
            distances.numpy()
        )
        return min(
            ((sides == side).nonzero()[0].tolist() for side in (1 - sides[0], sides[0])), key=len
        )

    def admit(self, fed: Federation, state: Clustered) -> Clustered:
        return replace(
            state,
            members=state.members | fed.call(_clusters.lowest_loss, fed.clients, state.models),
        )

    def evaluate(self, fed: Federation, state: Clustered) -> Scores:
        return state.score(fed)
