"""Ditto, which runs FedAvg and beside it trains a private model v on loss(v) + (λ/2)‖v − θ‖²."""

from dataclasses import dataclass

from fedkin import Client, Predictor, Weights, option
from fedkin.methods.fedavg import FedAvg
from fedkin.methods.local import PRIVATE_MODEL, private_model


@dataclass(frozen=True)
class Ditto(FedAvg):
    """A shared model, and a private one held near it."""

    paper = "Li et al., 2021: Ditto: Fair and Robust Federated Learning Through Personalization"
    family = "private"

    lam: float = option(
        0.1,
        "λ: the pull of the private model towards the shared one.",
        least=0,
        tune=(0.01, 0.1, 1.0),
    )

    async def update(self, client: Client, shared: Weights) -> None:
        """Train v near θ, and then a copy of θ for the server."""
        private = await client.train(private_model(client), mu=self.lam, anchor=shared)
        client.state[PRIVATE_MODEL] = private.weights
        result = await client.train(shared)
        client.send(result.weights)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        return Predictor(private_model(client))
