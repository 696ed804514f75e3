"""FedPer, which averages the body and leaves each client its head."""

from dataclasses import dataclass

from fedkin import Federation, LayerChoice, Weights, option
from fedkin.methods import _split


@dataclass(frozen=True)
class FedPer(_split.Partly):
    """A shared body and a private head, trained together."""

    paper = "Arivazhagan et al., 2019: Federated Learning with Personalization Layers"

    private_layers: LayerChoice = option(
        1, "The head: the last so many layers, or a list of names.", names="layers"
    )

    def start(self, fed: Federation) -> Weights:
        body = fed.initial_weights().body(self.private_layers)
        _split.note_if_one_sided(fed, type(self).__name__, body)
        return body
