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
        velocity = effective = 0.0  # ‖a_i‖₁: how far the steps would go, were every gradient 1
        for weight in client.step_weights:
            velocity = client.optimiser.momentum * velocity + weight
            effective += velocity
        client.send(((await client.train(shared)).weights - shared) / effective)
        return effective
