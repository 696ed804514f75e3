"""FedPHP, in which a client's inherited private model is a running mean of its trained models."""

from dataclasses import dataclass

from torch import Tensor

from fedkin import Batch, Client, Federation, Ops, Predictor, Scores, Weights, mix, option
from fedkin.methods import _features
from fedkin.methods.local import PRIVATE_MODEL


@dataclass(frozen=True)
class FedPHP:
    """FedAvg guided by a private running mean of the client's trained models, which it keeps."""

    paper = "Li et al., 2021: FedPHP: Federated Personalization with Inherited Private Models"
    family = "private"
    reads_features = True
    reads_rounds = True
    tasks = _features.TASKS

    lam: float = option(
        0.01,
        "λ: the share of the loss that pulls features to the private model's.",
        least=0,
        below=1,
        tune=(0.001, 0.01, 0.1),
    )
    mu: float = option(0.3, "μ: the running mean's momentum in the last round.", least=0, below=1)

    def start(self, fed: Federation) -> Weights:
        return fed.initial_weights()

    def round(self, fed: Federation, shared: Weights) -> Weights:
        momentum = self.mu * min(1, fed.round / max(fed.rounds, 1))
        return fed.call(self.update, fed.sample(), shared, momentum).mean()

    async def update(self, client: Client, shared: Weights, momentum: float) -> None:
        """Train a copy of θ under the private model's guidance, and move that towards the copy."""
        private = client.state.get(PRIVATE_MODEL, shared)
        result = await client.train(shared, loss=self.loss, context=private)
        client.state[PRIVATE_MODEL] = mix([private, result.weights], [momentum, 1 - momentum])
        client.send(result.weights)

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        """Return (1 − λ)·loss, and λ times the MMD to the private model's features."""
        z = ops.features(batch.x)
        inherited = ops.features(batch.x, ops.context)
        task_loss = ops.criterion(ops.head(z), batch.y)
        return (1 - self.lam) * task_loss, self.lam * _features.mmd(z, inherited)

    def evaluate(self, fed: Federation, shared: Weights) -> Scores:
        return fed.score(self.personal, shared, shared_model=shared)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        return Predictor(client.state.get(PRIVATE_MODEL, shared))
