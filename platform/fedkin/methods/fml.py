"""Federated mutual learning, in which only the shared one of a client's two models is sent."""

from dataclasses import dataclass

from torch import Tensor

from fedkin import Batch, Client, Federation, Ops, Scores, Weights, option
from fedkin.methods._features import divergence
from fedkin.methods.local import PRIVATE_MODEL, Local, private_model


@dataclass(frozen=True)
class FML:
    """A client's own model and a shared one train side by side, and teach each other."""

    paper = "Shen et al., 2020: Federated Mutual Learning"
    family = "architectures"
    mixed_models = True
    tasks = ("classification",)

    alpha: float = option(
        0.75, "α: the labels' share of each loss.", least=0, most=1, tune=(0.5, 0.75, 0.9)
    )
    shared_model: str | None = option(
        None, "The shared model; null is the clients' largest.", names="model"
    )

    def start(self, fed: Federation) -> Weights:
        return fed.initial_weights(self.shared_model)

    def round(self, fed: Federation, shared: Weights) -> Weights:
        return fed.call(self.update, fed.sample(), shared).mean()

    async def update(self, client: Client, shared: Weights) -> None:
        result = await client.train((private_model(client), shared), loss=self.loss)
        private, shared = result.carry
        client.state[PRIVATE_MODEL] = private
        client.send(shared, weight=1)

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        """Return for each model α times its task loss, plus (1 − α)·KL(the other ‖ itself)."""

        def mutual(student: Tensor, teacher: Tensor) -> Tensor:
            task_loss = ops.criterion(student, batch.y)
            return self.alpha * task_loss + (1 - self.alpha) * divergence(teacher, student)

        private, shared = ops.parts
        private_logits = ops.forward(batch.x, private)
        shared_logits = ops.forward(batch.x, shared)
        return mutual(private_logits, shared_logits), mutual(shared_logits, private_logits)

    def evaluate(self, fed: Federation, shared: Weights) -> Scores:
        return fed.score(Local().personal, shared_model=shared)
