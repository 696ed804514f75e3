"""Centralised training, the reference that pools every client's rows."""

from dataclasses import dataclass

from fedkin import Client, Federation, Weights
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class Central(FedAvg):
    """One model trained on all clients' rows together, which no real federation could do."""

    paper = ""
    family = "reference"
    role = "pooled"

    def round(self, fed: Federation, shared: Weights) -> Weights:
        (trained,) = fed.call(self.train, fed.everyone, shared).values()
        return trained

    async def train(self, client: Client, shared: Weights) -> Weights:
        """Train the model on the one trainer that holds all of the rows."""
        result = await client.train(shared)
        return result.weights

    def admit(self, fed: Federation, shared: Weights) -> Weights:
        """Leave the model as it is for newcomers."""
        return shared
