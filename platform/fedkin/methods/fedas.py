from dataclasses import dataclass

import torch
from torch import Tensor

from fedkin import Batch, Client, Federation, Ops, Scores, Weights, option
from fedkin.methods import _prototypes
from fedkin.methods.local import Local, own


@dataclass(frozen=True)
class FedAS:
    """FedPer that aligns the shared body with the client's last features, and weights bodies by Fisher's trace."""

    paper = (
        "Yang, Huang and Ye, 2024: FedAS: Bridging Inconsistency in Personalized Federated Learning"
    )
    family, reads_features, min_layers, tasks = "private", True, 2, ("classification",)

    align_epochs: int = option(1, "Epochs of alignment.", least=0)
    align_lr: float = option(0.01, "Their rate, under plain SGD.", above=0, tune=(0.001, 0.01, 0.1))
    fisher: bool = option(True, "Otherwise bodies are weighted by rows.")

    def start(self, fed: Federation) -> Weights:
        return fed.initial_weights().body()

    def round(self, fed: Federation, body: Weights) -> Weights:
        return fed.call(self.update, fed.sample(), body).mean()

    async def update(self, client: Client, body: Weights) -> float | None:
        table = _prototypes.updated(
            _prototypes.empty(client.classes), await _prototypes.of(client, own(client))
        )
        epochs = self.align_epochs * (
            "own" in client.state or client.round == 1
        )  # a latecomer has no last model
        plainly = {"epochs": epochs, "lr": self.align_lr, "optimizer": "sgd", "stream": "align"}
        aligned = await client.train(
            own(client) | body, loss=self.misalignment, context=table, **plainly
        )  # type: ignore[arg-type]
        client.state["own"] = (await client.train(aligned.weights)).weights
        carry = own(client), Weights({"trace": torch.tensor(1e-20)})
        summed = await client.train(
            carry, step=self.trace, epochs=int(self.fisher), optimizer="sgd", stream="fisher"
        )
        weight = float(summed.carry[1]["trace"]) if self.fisher else None
        client.send(own(client).body(), weight=weight)
        return weight

    def misalignment(self, batch: Batch, ops: Ops) -> Tensor:
        return _prototypes.distance(ops.features(batch.x), batch.y, ops.context)

    def trace(
        self, carry: tuple[Weights, Weights], batch: Batch, ops: Ops
    ) -> tuple[Weights, Weights]:
        slope = ops.grad(carry[0], batch)
        return carry[0], carry[1] + slope.dot(slope)

    def evaluate(self, fed: Federation, body: Weights) -> Scores:
        return Local().evaluate(fed, None)
