"""FedRS, whose restricted softmax multiplies by α the logits of classes that a client lacks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedkin import Batch, Client, Ops, Weights, option
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class FedRS(FedAvg):
    """FedAvg that spares the classes a client lacks, by shrinking their logits in training."""

    paper = (
        "Li and Zhan, 2021: FedRS: Federated Learning with Restricted Softmax for Label"
        " Distribution Non-IID Data"
    )
    tasks = ("classification",)

    alpha: float = option(
        0.1, "α: the factor on the logits of absent classes.", least=0, most=1, tune=(0.1, 0.5, 0.9)
    )

    async def update(self, client: Client, shared: Weights) -> None:
        factors = torch.where(client.counts > 0, 1.0, self.alpha)
        result = await client.train(shared, loss=self.loss, context=factors)
        client.send(result.weights)

    def loss(self, batch: Batch, ops: Ops) -> Tensor:
        """Return each row's loss under the restricted softmax."""
        factors = ops.context
        return ops.criterion(factors * ops.forward(batch.x), batch.y)
