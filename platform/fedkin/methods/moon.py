"""MOON, which adds a contrastive loss between the features of three models to FedAvg."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from fedkin import Batch, Client, Ops, Weights, option
from fedkin.methods import _features
from fedkin.methods.fedavg import FedAvg
from fedkin.methods.local import PRIVATE_MODEL, private_model


@dataclass(frozen=True)
class Moon(FedAvg):
    """FedAvg whose features are drawn to the shared model's, and away from the client's last."""

    paper = "Li, He and Song, 2021: Model-Contrastive Federated Learning"
    reads_features = True
    tasks = _features.TASKS

    mu: float = option(1.0, "μ: the weight of the contrastive term.", least=0, tune=(0.1, 1.0, 5.0))
    tau: float = option(0.5, "τ: its temperature.", above=0)

    async def update(self, client: Client, shared: Weights) -> None:
        previous = private_model(client)
        result = await client.train(shared, loss=self.loss, context=(previous, shared))
        client.state[PRIVATE_MODEL] = result.weights
        client.send(private_model(client))

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        """Return the task's loss, and μ times the contrastive loss.

        For the cosines s to the shared model's features and p to the previous one's, that is
        −log(e^(s/τ) / (e^(s/τ) + e^(p/τ))), which equals softplus((p − s) / τ).
        """
        previous, shared = ops.context
        z = ops.features(batch.x)
        p = F.cosine_similarity(z, ops.features(batch.x, previous), dim=1)
        s = F.cosine_similarity(z, ops.features(batch.x, shared), dim=1)
        return ops.criterion(ops.head(z), batch.y), self.mu * F.softplus((p - s) / self.tau)
