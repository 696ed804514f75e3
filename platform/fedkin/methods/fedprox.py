"""FedProx, in which each client minimises loss(w) + (μ/2)‖w − θ‖²."""

from dataclasses import dataclass

from fedkin import Client, Weights, option
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class FedProx(FedAvg):
    """FedAvg with a pull towards the shared model."""

    paper = "Li et al., 2020: Federated Optimization in Heterogeneous Networks"

    mu: float = option(0.1, "μ in the penalty (μ/2)‖w − θ‖².", least=0, tune=(0.01, 0.1, 1.0))

    async def update(self, client: Client, shared: Weights) -> None:
        result = await client.train(shared, mu=self.mu, anchor=shared)
        client.send(result.weights)
