from dataclasses import dataclass

from fedkin import Client, Federation, Weights
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class FedNova(FedAvg):
    """FedAvg on updates that are divided by each client's number of steps."""

    paper = "Wang et al., 2020: Tackling the Objective Inconsistency Problem in Heterogeneous Federated Optimization"

    def round(self, fed: Federation, shared: Weights) -> Weights:
        replies = fed.call(self.update, fed.sample(), shared)
        return replies.mean() * replies.average() + shared

    async def update(self, client: Client, shared: Weights) -> float:  # type: ignore[override]
        m, steps = client.optimiser.momentum, client.steps
        effective = (steps - m * (1 - m**steps) / (1 - m)) / (1 - m)
        client.send(((await client.train(shared)).weights - shared) / effective)
        return effective
