import math
import statistics
from dataclasses import dataclass

import torch

from fedkin import Batch, Client, LayerChoice, Ops, Predictor, Weights, option
from fedkin.methods.fedavg import FedAvg

MOST_PASSES, SETTLED_OVER, SETTLED_WITHIN = 50, 10, 0.1
Carry = tuple[Weights, Weights, Weights]


def blended(gate: Weights, head: Weights, shared: Weights) -> Weights:
    """h_i + W ⊙ (θ_head − h_i)."""
    return head + gate * (shared.only(head) - head)


@dataclass(frozen=True)
class FedALA(FedAvg):
    """FedAvg from a learned, element-wise blend of the shared head and the client's own."""

    paper = (
        "Zhang et al., 2023: FedALA: Adaptive Local Aggregation for Personalized Federated Learning"
    )
    family = "private"

    eta: float = option(
        1.0, "η_W: the learning rate of the blend W.", least=0, tune=(0.1, 1.0, 10.0)
    )
    fraction: float = option(
        0.8, "The share of a client's rows on which W is learned.", above=0, most=1
    )
    layers: LayerChoice = option(
        1, "The blended layers: the last so many, or a list of names.", names="layers"
    )

    async def update(self, client: Client, shared: Weights) -> None:
        if client.state.get("head"):
            await self.learn_gate(client, shared)
        trained = (await client.train(self.start_of(client, shared))).weights
        client.state["head"] = trained.head(self.layers).parameters()
        client.send(trained)

    async def learn_gate(self, client: Client, shared: Weights) -> None:
        head, rows = (
            client.state["head"],
            client.some(math.ceil(self.fraction * client.size), "blend"),
        )
        gate, losses = client.state.get("gate") or head.map(torch.ones_like), []
        for epoch in range(1 if "gate" in client.state else MOST_PASSES):
            carry = (gate, head, shared)
            passed = await client.train(
                carry, rows=rows, epochs=1, first_epoch=epoch, step=self.step, stream="blend"
            )
            gate = passed.weights
            losses.append(passed.loss)
            if (
                len(losses) >= SETTLED_OVER
                and statistics.pstdev(losses[-SETTLED_OVER:]) < SETTLED_WITHIN
            ):
                break
        client.state["gate"] = gate

    def step(self, carry: Carry, batch: Batch, ops: Ops) -> Carry:
        gate, head, shared = carry
        slope = ops.grad(blended(gate, head, shared), batch, fixed=shared) * (
            shared.only(head) - head
        )
        return (gate - self.eta * slope).map(lambda w: w.clamp(0, 1)), head, shared

    def start_of(self, client: Client, shared: Weights) -> Weights:
        if "gate" not in client.state:
            return shared
        return shared | blended(client.state["gate"], client.state["head"], shared)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        return Predictor(self.start_of(client, shared))
