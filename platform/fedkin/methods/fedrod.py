from dataclasses import dataclass

from torch import Tensor

from fedkin import Batch, Client, Ops, Predictor, Weights
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class FedRoD(FedAvg):
    """A shared model that is trained as if the classes were balanced, and a private head that corrects it."""

    paper = "Chen and Chao, 2022: On Bridging Generic and Personalized Federated Learning for Image Classification"
    family, reads_features, tasks = "private", True, ("classification",)

    def head(self, client: Client) -> Weights:
        return client.state.get("head") or client.initial.head()

    async def update(self, client: Client, shared: Weights) -> None:
        trained = await client.train(
            (shared, self.head(client)), loss=self.loss, context=client.counts.log()
        )
        shared, client.state["head"] = trained.carry
        client.send(shared)

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        (_, private), log_counts, z = ops.parts, ops.context, ops.features(batch.x)
        logits = ops.head(z)
        personal = logits.detach() + ops.head(z.detach(), private)
        return ops.criterion(logits + log_counts, batch.y), ops.criterion(personal, batch.y)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        return Predictor(shared, context=self.head(client))

    def readout(self, z: Tensor, ops: Ops) -> Tensor:
        return ops.head(z) + ops.head(z, ops.context)
