from dataclasses import dataclass

from fedkin import Client, Federation, LayerChoice, Scores, Weights, option
from fedkin.methods import _split


@dataclass(frozen=True)
class FedPer:
    """A shared body and a private head, trained together."""

    paper = "Arivazhagan et al., 2019: Federated Learning with Personalization Layers"
    family = "private"

    private_layers: LayerChoice = option(1, "The head: the last so many layers, or a list of names.", names="layers")

    def start(self, fed: Federation) -> Weights:
        return fed.initial_weights().body(self.private_layers)

    def round(self, fed: Federation, body: Weights) -> Weights:
        return fed.call(self.update, fed.sample(), body).mean()

    async def update(self, client: Client, body: Weights) -> None:
        await _split.update(client, body)

    def evaluate(self, fed: Federation, body: Weights) -> Scores:
        return fed.score(_split.personal, body)
