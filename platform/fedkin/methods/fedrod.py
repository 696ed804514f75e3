"""FedRoD, in which a client's logits are those of the shared head plus those of a private one."""

from dataclasses import dataclass

from torch import Tensor

from fedkin import Batch, Client, Ops, Predictor, Weights
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class FedRoD(FedAvg):
    """A shared model trained as if the classes were balanced, and a private head to correct it."""

    paper = (
        "Chen and Chao, 2022: On Bridging Generic and Personalized Federated Learning for Image"
        " Classification"
    )
    family = "private"
    reads_features = True
    tasks = ("classification",)

    def head(self, client: Client) -> Weights:
        """Return the client's private head, which is θ_0's until it has trained."""
        return client.state.get("head") or client.initial.head()

    async def update(self, client: Client, shared: Weights) -> None:
        start = (shared, self.head(client))
        result = await client.train(start, loss=self.loss, context=client.counts.log())
        model, head = result.carry
        client.state["head"] = head
        client.send(model)

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        """Return the shared model's balanced-softmax loss, and the private head's plain one."""
        _, private_head = ops.parts
        log_counts = ops.context
        z = ops.features(batch.x)
        logits = ops.head(z)
        personal_logits = logits.detach() + ops.head(z.detach(), private_head)
        return ops.criterion(logits + log_counts, batch.y), ops.criterion(personal_logits, batch.y)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        return Predictor(shared, context=self.head(client))

    def readout(self, z: Tensor, ops: Ops) -> Tensor:
        """Add the logits of the two heads."""
        return ops.head(z) + ops.head(z, ops.context)
