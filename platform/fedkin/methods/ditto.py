from dataclasses import dataclass

from fedkin import Client, Predictor, Weights, option
from fedkin.methods.fedavg import FedAvg
from fedkin.methods.local import own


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
        client.state["own"] = (await client.train(own(client), mu=self.lam, anchor=shared)).weights
        client.send((await client.train(shared)).weights)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        return Predictor(own(client))
