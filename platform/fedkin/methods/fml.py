from dataclasses import dataclass

from torch import Tensor

from fedkin import Batch, Client, Federation, Ops, Scores, Weights, option
from fedkin.methods._features import divergence
from fedkin.methods.local import Local, own


@dataclass(frozen=True)
class FML:
    """A client's own model and a shared one train side by side, and teach each other."""

    paper = "Shen et al., 2020: Federated Mutual Learning"
    family, mixed_models, tasks = "architectures", True, ("classification",)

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
        client.state["own"], shared = (
            await client.train((own(client), shared), loss=self.loss)
        ).carry
        client.send(shared, weight=1)

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, ...]:
        logits = [ops.forward(batch.x, part) for part in ops.parts]
        pairs = zip(logits, reversed(logits))
        return tuple(
            self.alpha * ops.criterion(x, batch.y) + (1 - self.alpha) * divergence(other, x)
            for x, other in pairs
        )

    def evaluate(self, fed: Federation, shared: Weights) -> Scores:
        return fed.score(Local().personal, shared_model=shared)
