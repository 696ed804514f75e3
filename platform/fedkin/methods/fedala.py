"""FedALA, in which a client starts each round from the head h_i + W ⊙ (θ_head − h_i).

h_i is the head that it last trained. It learns the gate W, with entries in [0, 1], on some of its
rows: until the loss settles the first time, and for one pass in each later round.
"""

import math
import statistics
from dataclasses import dataclass

import torch

from fedkin import Batch, Client, LayerChoice, Ops, Predictor, Weights, option
from fedkin.methods.fedavg import FedAvg

MOST_PASSES = 50
SETTLED_OVER = 10
"""The loss has settled when its deviation over so many passes is under `SETTLED_WITHIN`."""
SETTLED_WITHIN = 0.1

Carry = tuple[Weights, Weights, Weights]
"""What a step carries: W, and the h_i and θ that it leaves unchanged."""


def blended(gate: Weights, head: Weights, shared: Weights) -> Weights:
    """Return h_i + W ⊙ (θ_head − h_i)."""
    return head + gate * (shared.only(head) - head)


def _has_settled(losses: list[float]) -> bool:
    return (
        len(losses) >= SETTLED_OVER and statistics.pstdev(losses[-SETTLED_OVER:]) < SETTLED_WITHIN
    )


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
        """Learn W if the client has trained before, and then train from the blend."""
        if client.state.get("head"):
            await self.learn_gate(client, shared)
        result = await client.train(self.start_of(client, shared))
        client.state["head"] = result.weights.head(self.layers).parameters()
        client.send(result.weights)

    async def learn_gate(self, client: Client, shared: Weights) -> None:
        """Train W, which starts at 1, and keep it on the client."""
        head = client.state["head"]
        rows = client.some(math.ceil(self.fraction * client.size), "blend")
        gate = client.state.get("gate") or head.map(torch.ones_like)
        passes = 1 if "gate" in client.state else MOST_PASSES
        losses = []
        for epoch in range(passes):
            carry = (gate, head, shared)
            result = await client.train(
                carry, rows=rows, epochs=1, first_epoch=epoch, step=self.step, stream="blend"
            )
            gate = result.weights
            losses.append(result.loss)
            if _has_settled(losses):
                break
        client.state["gate"] = gate

    def step(self, carry: Carry, batch: Batch, ops: Ops) -> Carry:
        """Step W on the loss of the blend, and clip it to [0, 1]."""
        gate, head, shared = carry
        grad_head = ops.grad(blended(gate, head, shared), batch, fixed=shared)
        grad_gate = grad_head * (shared.only(head) - head)
        gate = (gate - self.eta * grad_gate).map(lambda entries: entries.clamp(0, 1))
        return gate, head, shared

    def start_of(self, client: Client, shared: Weights) -> Weights:
        """Return θ with the client's blend as its head, or θ itself before there is a W."""
        if "gate" not in client.state:
            return shared
        return shared | blended(client.state["gate"], client.state["head"], shared)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        return Predictor(self.start_of(client, shared))
