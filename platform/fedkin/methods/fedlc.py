"""FedLC, which in training lowers the logit of a class with n rows on the client by τ·n^(−1/4)."""

from dataclasses import dataclass

from torch import Tensor

from fedkin import Batch, Client, Ops, Weights, option
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class FedLC(FedAvg):
    """FedAvg with logits that are lowered in training for a client's rare classes."""

    paper = (
        "Zhang et al., 2022: Federated Learning with Label Distribution Skew via Logits Calibration"
    )
    tasks = ("classification",)

    tau: float = option(1.0, "τ: the strength of the calibration.", least=0, tune=(0.25, 1.0, 4.0))

    async def update(self, client: Client, shared: Weights) -> None:
        margins = self.tau * client.counts.clamp_min(1e-8) ** -0.25
        result = await client.train(shared, loss=self.loss, context=margins)
        client.send(result.weights)

    def loss(self, batch: Batch, ops: Ops) -> Tensor:
        """Return each row's loss under the calibrated logits."""
        margins = ops.context
        return ops.criterion(ops.forward(batch.x) - margins, batch.y)
