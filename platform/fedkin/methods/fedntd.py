from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from fedkin import Batch, Client, Ops, Weights, option
from fedkin.methods._features import divergence
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class FedNTD(FedAvg):
    """FedAvg that distils the shared model's view of the classes other than the true one."""

    paper = "Lee et al., 2022: Preservation of the Global Knowledge by Not-True Distillation in Federated Learning"
    tasks = ("classification",)

    beta: float = option(1.0, "β: the weight of the distillation.", least=0, tune=(0.3, 1.0, 3.0))
    tau: float = option(1.0, "τ: its temperature.", above=0)

    async def update(self, client: Client, shared: Weights) -> None:
        client.send((await client.train(shared, loss=self.loss, context=shared)).weights)

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        logits, taught = ops.forward(batch.x), ops.forward(batch.x, ops.context)
        true = F.one_hot(batch.y, logits.shape[1]).bool()
        own, shared = ((x / self.tau).masked_fill(true, -1e9) for x in (logits, taught))
        return ops.criterion(logits, batch.y), self.beta * self.tau**2 * divergence(shared, own)
