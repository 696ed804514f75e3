"""FedLP, which averages each layer over the clients that happened to upload it."""

from dataclasses import dataclass

from fedkin import Client, Federation, Weights, option
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class FedLP(FedAvg):
    """FedAvg in which each client uploads a random choice of its layers."""

    paper = (
        "Zhu et al., 2023: FedLP: Layer-wise Pruning Mechanism for Communication-Computation"
        " Efficient FL"
    )

    keep: float = option(
        0.7, "The chance that a layer is uploaded.", above=0, most=1, tune=(0.5, 0.7, 0.9)
    )

    def round(self, fed: Federation, shared: Weights) -> Weights:
        """Average the uploads. A layer that nobody sent stays as it is."""
        return shared | fed.call(self.update, fed.sample(), shared).mean()

    async def update(self, client: Client, shared: Weights) -> None:
        result = await client.train(shared)
        random = client.rng("layers")
        layers = [layer for layer in shared.layout.layers if random.random() < self.keep]
        client.send(result.weights.of(layers))
