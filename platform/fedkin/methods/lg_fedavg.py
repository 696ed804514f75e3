"""LG-FedAvg, which averages the head and leaves each client its body."""

from dataclasses import dataclass

from fedkin import Federation, LayerChoice, Weights, option
from fedkin.methods import _split


@dataclass(frozen=True)
class LGFedAvg(_split.Partly):
    """A private body under a shared head."""

    paper = (
        "Liang et al., 2020: Think Locally, Act Globally: Federated Learning with Local and Global"
        " Representations"
    )

    shared_layers: LayerChoice = option(
        1, "The head: the last so many layers, or a list of names.", names="layers"
    )

    def start(self, fed: Federation) -> Weights:
        head = fed.initial_weights().head(self.shared_layers)
        _split.note_if_one_sided(fed, "LG-FedAvg", head)
        return head
