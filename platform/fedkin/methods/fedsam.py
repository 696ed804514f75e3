"""FedSAM, whose clients train by sharpness-aware minimisation."""

from dataclasses import dataclass

from fedkin import Batch, Client, Ops, Weights, option
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class FedSAM(FedAvg):
    """FedAvg with sharpness-aware steps, which take the gradient a little way uphill."""

    paper = (
        "Caldarola, Caputo and Ciccone, 2022: Improving Generalization in Federated Learning by"
        " Seeking Flat Minima"
    )

    rho: float = option(0.02, "ρ: how far uphill.", least=0, tune=(0.005, 0.02, 0.1))

    async def update(self, client: Client, shared: Weights) -> None:
        result = await client.train(shared, gradient=self.gradient)
        client.send(result.weights)

    def gradient(self, weights: Weights, batch: Batch, ops: Ops) -> Weights:
        """Return the gradient at w + ρ·g/‖g‖, where g is the gradient at w."""
        g = ops.grad(weights, batch)
        norm = g.dot(g).sqrt()
        return ops.grad(weights + g * (self.rho / (norm + 1e-12)), batch)
