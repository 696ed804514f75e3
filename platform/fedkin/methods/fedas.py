"""FedAS, which shares the body as FedPer does, with two more steps on each client.

Before training, the client aligns the shared body with the class means of its last features. After
training, it measures the trace of the Fisher information, which is its weight in the mean.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedkin import Batch, Client, Federation, Ops, Scores, Weights, option
from fedkin.methods import _prototypes
from fedkin.methods.local import PRIVATE_MODEL, Local, private_model

Carry = tuple[Weights, Weights]
"""What `trace` carries: the model, which it leaves unchanged, and the sum so far."""


@dataclass(frozen=True)
class FedAS:
    """FedPer that aligns the body with a client's last features, and weights by Fisher's trace."""

    paper = (
        "Yang, Huang and Ye, 2024: FedAS: Bridging Inconsistency in Personalized Federated Learning"
    )
    family = "private"
    reads_features = True
    min_layers = 2
    tasks = ("classification",)

    align_epochs: int = option(1, "Epochs of alignment.", least=0)
    align_lr: float = option(0.01, "Their rate, under plain SGD.", above=0, tune=(0.001, 0.01, 0.1))
    fisher: bool = option(True, "Otherwise bodies are weighted by rows.")

    def start(self, fed: Federation) -> Weights:
        return fed.initial_weights().body()

    def round(self, fed: Federation, body: Weights) -> Weights:
        return fed.call(self.update, fed.sample(), body).mean()

    async def update(self, client: Client, body: Weights) -> float | None:
        """Align, train and upload the body. Its weight is returned to count as traffic."""
        result = await client.train(await self.aligned(client, body))
        client.state[PRIVATE_MODEL] = result.weights
        weight = await self.fisher_trace(client) if self.fisher else None
        client.send(private_model(client).body(), weight=weight)
        return weight

    async def aligned(self, client: Client, body: Weights) -> Weights:
        """Return the client's model with the shared body, trained towards its last prototypes."""
        prototypes = await _prototypes.measure(client, private_model(client))
        table = _prototypes.updated(_prototypes.empty(client.classes), prototypes)
        is_latecomer = PRIVATE_MODEL not in client.state and client.round != 1
        result = await client.train(
            private_model(client) | body,
            loss=self.misalignment,
            context=table,
            epochs=0 if is_latecomer else self.align_epochs,  # a latecomer has no last model
            lr=self.align_lr,
            optimizer="sgd",
            stream="align",
        )
        return result.weights

    def misalignment(self, batch: Batch, ops: Ops) -> Tensor:
        """Return the distance of each row's features from its class's prototype."""
        return _prototypes.distance(ops.features(batch.x), batch.y, ops.context)

    async def fisher_trace(self, client: Client) -> float:
        """Return the sum of ‖gradient‖² over the batches of one epoch, which is above 0."""
        carry = (private_model(client), Weights({"trace": torch.tensor(1e-20)}))
        result = await client.train(
            carry, step=self.trace, epochs=1, optimizer="sgd", stream="fisher"
        )
        _, total = result.carry
        return float(total["trace"])

    def trace(self, carry: Carry, batch: Batch, ops: Ops) -> Carry:
        """Add one batch's ‖gradient‖² to the sum."""
        model, total = carry
        gradient = ops.grad(model, batch)
        return model, total + gradient.dot(gradient)

    def evaluate(self, fed: Federation, body: Weights) -> Scores:
        return Local().evaluate(fed, None)
