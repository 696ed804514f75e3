from dataclasses import dataclass

import torch

from fedkin import Batch, Client, Ops, Predictor, Weights, option
from fedkin.methods.fedavg import FedAvg
from fedkin.methods.local import own, settled

Carry = tuple[Weights, Weights, Weights]


def blended(w: Weights, v: Weights, share: Weights) -> Weights:
    """u = αv + (1 − α)w."""
    return w * (1 - share["alpha"]) + v * share["alpha"]


@dataclass(frozen=True)
class APFL(FedAvg):
    """A blend of the shared model and a private one, whose share each client learns."""

    paper = "Deng, Kamani and Mahdavi, 2020: Adaptive Personalized Federated Learning"
    family = "private"

    alpha: float = option(
        0.5, "α: the private model's share at the start.", least=0, most=1, tune=(0.25, 0.5, 0.75)
    )
    adapt: bool = option(True, "Whether α is learned.")

    def carry(self, client: Client, shared: Weights) -> Carry:
        return (
            shared,
            own(client),
            client.state.get("share") or Weights({"alpha": torch.tensor(float(self.alpha))}),
        )

    async def update(self, client: Client, shared: Weights) -> None:
        trained = await client.train(self.carry(client, shared), step=self.step)
        w, client.state["own"], client.state["share"] = trained.carry
        client.send(w)

    def step(self, carry: Carry, batch: Batch, ops: Ops) -> Carry:
        w, v, share = carry
        slope, g = ops.grad(w, batch), ops.grad(blended(w, v, share), batch)
        moved = (
            (share - ops.lr * (v - w).dot(g)).map(lambda x: x.clamp(0, 1)) if self.adapt else share
        )
        return w - ops.lr * slope, v - g * (ops.lr * share["alpha"]), moved

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        return Predictor(await settled(client, blended(*self.carry(client, shared))))
