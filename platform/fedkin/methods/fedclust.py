"""FedClust, which clusters the clients hierarchically by their heads before the first round."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedkin import Client, Federation, Scores, Weights, option
from fedkin.methods._clusters import Clustered


@dataclass(frozen=True)
class State:
    """What the server keeps between rounds."""

    clustered: Clustered
    heads: dict[int, Tensor]
    """Each member's first trained head as a vector, by which newcomers are placed."""


@dataclass(frozen=True)
class FedClust:
    """Clients are grouped once, by their first trained heads, and each group runs FedAvg."""

    paper = "Islam et al., 2024: FedClust"
    family = "clusters"

    clusters: int = option(3, "K: the number of clusters.", least=1, tune=(2, 3, 5))

    def start(self, fed: Federation) -> State:
        """Gather the clients' first trained heads, and cut their hierarchy into K clusters."""
        from sklearn.cluster import AgglomerativeClustering

        heads = fed.call(self.head, fed.clients, fed.initial_weights())
        count = min(self.clusters, len(heads))
        labels = [0] * len(heads)
        if count > 1:
            points = torch.stack(list(heads.values())).numpy()
            labels = AgglomerativeClustering(count, linkage="average").fit_predict(points).tolist()
        clustered = Clustered([fed.initial_weights()] * count, dict(zip(heads, labels)))
        return State(clustered, dict(heads))

    async def head(self, client: Client, initial: Weights) -> Tensor:
        """Train from θ_0, and return the head as a vector."""
        result = await client.train(initial)
        return result.weights.head().vector()

    def round(self, fed: Federation, state: State) -> State:
        return replace(state, clustered=state.clustered.round(fed))

    def admit(self, fed: Federation, state: State) -> State:
        """Put each newcomer in the cluster of the nearest head."""
        members = dict(state.clustered.members)
        unplaced = set(fed.clients) - members.keys()
        heads = fed.call(self.head, unplaced, fed.initial_weights())
        for client, head in heads.items():
            distances = {member: float((head - x).norm()) for member, x in state.heads.items()}
            nearest = min(distances, key=distances.__getitem__)
            members[client] = members[nearest]
        return replace(state, clustered=Clustered(state.clustered.models, members))

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return state.clustered.score(fed)
