from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from fedkin import Batch, Client, Ops, Weights, option
from fedkin.methods import _features
from fedkin.methods.fedavg import FedAvg
from fedkin.methods.local import own


@dataclass(frozen=True)
class Moon(FedAvg):
    """FedAvg whose features are drawn to the shared model's, and away from the client's last ones."""

    paper = "Li, He and Song, 2021: Model-Contrastive Federated Learning"
    reads_features, tasks = True, _features.TASKS

    mu: float = option(1.0, "μ: the weight of the contrastive term.", least=0, tune=(0.1, 1.0, 5.0))
    tau: float = option(0.5, "τ: its temperature.", above=0)

    async def update(self, client: Client, shared: Weights) -> None:
        client.state["own"] = (
            await client.train(shared, loss=self.loss, context=(own(client), shared))
        ).weights
        client.send(own(client))

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        z = ops.features(batch.x)
        last, shared = (
            F.cosine_similarity(z, ops.features(batch.x, frozen), dim=1) for frozen in ops.context
        )
        return ops.criterion(ops.head(z), batch.y), self.mu * F.softplus((last - shared) / self.tau)
