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
        return (await client.train(shared)).weights

    def admit(self, fed: Federation, shared: Weights) -> Weights:
        return shared
