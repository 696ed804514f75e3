from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedkin import Client, Federation, Scores, Weights, option
from fedkin.methods._clusters import Clustered


@dataclass(frozen=True)
class State:
    clustered: Clustered
    heads: dict[int, Tensor]


@dataclass(frozen=True)
class FedClust:
    """Clients are grouped once, by their first trained heads, and each group runs FedAvg."""

    paper = "Islam et al., 2024: FedClust"
    family = "clusters"

    clusters: int = option(3, "K: the number of clusters.", least=1, tune=(2, 3, 5))

    def start(self, fed: Federation) -> State:
        from sklearn.cluster import AgglomerativeClustering

        heads = fed.call(self.head, fed.clients, fed.initial_weights())
        count, labels = min(self.clusters, len(heads)), [0] * len(heads)
        if count > 1:
            points = torch.stack(list(heads.values())).numpy()
            labels = AgglomerativeClustering(count, linkage="average").fit_predict(points).tolist()
        return State(
            Clustered([fed.initial_weights()] * count, dict(zip(heads, labels))), dict(heads)
        )

    async def head(self, client: Client, initial: Weights) -> Tensor:
        return (await client.train(initial)).weights.head().vector()

    def round(self, fed: Federation, state: State) -> State:
        return replace(state, clustered=state.clustered.round(fed))

    def admit(self, fed: Federation, state: State) -> State:
        """A newcomer joins the cluster of the nearest head."""
        members = dict(state.clustered.members)
        for client, head in fed.call(
            self.head, set(fed.clients) - members.keys(), fed.initial_weights()
        ).items():
            distances = {
                other: float((head - known).norm()) for other, known in state.heads.items()
            }
            members[client] = members[min(distances, key=distances.__getitem__)]
        return replace(state, clustered=Clustered(state.clustered.models, members))

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return state.clustered.score(fed)
