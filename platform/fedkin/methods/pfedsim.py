"""pFedSim, in which client i takes client j's body with the weight −log(1 − s_ij).

s_ij is the mean cosine between the rows of their heads.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedkin import Each, Federation, Scores, Weights, mix, option
from fedkin.methods import fedavg
from fedkin.methods._clusters import unit
from fedkin.methods._features import head_rows

ALIKE = 0.9999
"""The cap on s_ij, which keeps the weights finite."""


@dataclass(frozen=True)
class State:
    """What the server keeps between rounds."""

    shared: Weights
    """FedAvg's model, which is fixed after the warm-up."""
    latest: dict[int, Weights]
    """Each client's latest model since the warm-up."""
    likeness: dict[int, dict[int, float]]
    """The weights −log(1 − s_ij), for the clients who have shared a round."""


def head_similarities(models: list[Weights]) -> Tensor:
    """Return s_ij, [models, models], clipped to the range from 0 to `ALIKE`."""
    rows = torch.stack([unit(head_rows(model).double()) for model in models])
    mean_cosines = torch.einsum("icd,jcd->ij", rows, rows) / rows.shape[1]
    return mean_cosines.fill_diagonal_(1).clamp(0, ALIKE)


@dataclass(frozen=True)
class PFedSim:
    """FedAvg, and then for each client a mixture of the bodies of those with heads like its own."""

    paper = (
        "Tan et al., 2023: pFedSim: Similarity-Aware Model Aggregation Towards Personalized"
        " Federated Learning"
    )
    family = "clusters"
    reads_rounds = True

    warmup: float = option(
        0.5, "The share of the rounds that are FedAvg's.", least=0, most=1, tune=(0.2, 0.5, 0.8)
    )

    def start(self, fed: Federation) -> State:
        return State(fed.initial_weights(), {}, {})

    def round(self, fed: Federation, state: State) -> State:
        if fed.round <= self.warmup * fed.rounds:
            return replace(state, shared=fedavg.FedAvg().round(fed, state.shared))
        starts = Each({client: self.start_of(client, state) for client in fed.sample()})
        trained = fed.call(fedavg.trained, fed.sample(), starts)
        likeness = dict(state.likeness)
        for client, s in zip(trained, head_similarities(list(trained.values()))):
            shares = -(1 - s).log()
            likeness[client] = likeness.get(client, {}) | dict(zip(trained, shares.tolist()))
        return State(state.shared, state.latest | trained, likeness)

    def start_of(self, client: int, state: State) -> Weights:
        """Return the client's head over its mixture of bodies, or θ before its first upload."""
        shares = state.likeness.get(client)
        if not shares:
            return state.shared
        bodies = [state.latest[other].body() for other in shares]
        return state.latest[client] | mix(bodies, shares.values())

    def admit(self, fed: Federation, state: State) -> State:
        """Run an ordinary round among the newcomers."""
        return self.round(fed, state)

    def evaluate(self, fed: Federation, state: State) -> Scores:
        models = Each({client: state.latest.get(client, state.shared) for client in fed.clients})
        return fed.score(fedavg.as_given, models)
