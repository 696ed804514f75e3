"""FedNTD, or not-true distillation, which keeps a client from forgetting what θ knows."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from fedkin import Batch, Client, Ops, Weights, option
from fedkin.methods._features import divergence
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class FedNTD(FedAvg):
    """FedAvg that distils the shared model's view of the classes other than the true one."""

    paper = (
        "Lee et al., 2022: Preservation of the Global Knowledge by Not-True Distillation in"
        " Federated Learning"
    )
    tasks = ("classification",)

    beta: float = option(1.0, "β: the weight of the distillation.", least=0, tune=(0.3, 1.0, 3.0))
    tau: float = option(1.0, "τ: its temperature.", above=0)

    async def update(self, client: Client, shared: Weights) -> None:
        result = await client.train(shared, loss=self.loss, context=shared)
        client.send(result.weights)

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        """Return the task's loss, and β·τ²·KL(θ ‖ client) over the classes but the true one."""
        logits = ops.forward(batch.x)
        shared_logits = ops.forward(batch.x, ops.context)
        is_true = F.one_hot(batch.y, logits.shape[1]).bool()
        student = (logits / self.tau).masked_fill(is_true, -1e9)
        teacher = (shared_logits / self.tau).masked_fill(is_true, -1e9)
        task_loss = ops.criterion(logits, batch.y)
        return task_loss, self.beta * self.tau**2 * divergence(teacher, student)
