from dataclasses import dataclass, replace

import torch

from fedkin import Each, Federation, Scores, Weights, mix, option
from fedkin.methods import fedavg
from fedkin.methods._clusters import unit
from fedkin.methods._features import head_rows

ALIKE = 0.9999


@dataclass(frozen=True)
class State:
    shared: Weights
    latest: dict[int, Weights]
    likeness: dict[int, dict[int, float]]
    """−log(1 − s_ij), for the clients who have shared a round."""


@dataclass(frozen=True)
class PFedSim:
    """FedAvg, and then for each client a mixture of the bodies of those whose heads are like its own."""

    paper = "Tan et al., 2023: pFedSim: Similarity-Aware Model Aggregation Towards Personalized Federated Learning"
    family, reads_rounds = "clusters", True

    warmup: float = option(
        0.5, "The share of the rounds that are FedAvg's.", least=0, most=1, tune=(0.2, 0.5, 0.8)
    )

    def start(self, fed: Federation) -> State:
        return State(fed.initial_weights(), {}, {})

    def round(self, fed: Federation, state: State) -> State:
        if fed.round <= self.warmup * fed.rounds:
            return replace(state, shared=fedavg.FedAvg().round(fed, state.shared))
        trained = fed.call(
            fedavg.trained, fed.sample(), Each({i: self.start_of(i, state) for i in fed.sample()})
        )
        rows = torch.stack([unit(head_rows(model).double()) for model in trained.values()])
        s = (
            (torch.einsum("icd,jcd->ij", rows, rows) / rows.shape[1])
            .fill_diagonal_(1)
            .clamp(0, ALIKE)
        )
        met = {
            i: state.likeness.get(i, {}) | dict(zip(trained, (-(1 - row).log()).tolist()))
            for i, row in zip(trained, s)
        }
        return State(state.shared, state.latest | trained, state.likeness | met)

    def start_of(self, client: int, state: State) -> Weights:
        if not (shares := state.likeness.get(client)):
            return state.shared
        return state.latest[client] | mix([state.latest[j].body() for j in shares], shares.values())

    def admit(self, fed: Federation, state: State) -> State:
        return self.round(fed, state)

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return fed.score(
            fedavg.as_given, Each({i: state.latest.get(i, state.shared) for i in fed.clients})
        )
