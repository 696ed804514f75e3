from dataclasses import dataclass

from torch import Tensor

from fedkin import Batch, Client, Federation, Ops, Predictor, Scores, Weights, mix, option
from fedkin.methods import _features


@dataclass(frozen=True)
class FedPHP:
    """FedAvg guided by a private running mean of the client's trained models, which is what it keeps."""

    paper = "Li et al., 2021: FedPHP: Federated Personalization with Inherited Private Models"
    family, reads_features, reads_rounds, tasks = "private", True, True, _features.TASKS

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
        return fed.call(
            self.update, fed.sample(), shared, self.mu * min(1, fed.round / max(fed.rounds, 1))
        ).mean()

    async def update(self, client: Client, shared: Weights, momentum: float) -> None:
        private = client.state.get("own", shared)
        trained = (await client.train(shared, loss=self.loss, context=private)).weights
        client.state["own"] = mix([private, trained], [momentum, 1 - momentum])
        client.send(trained)

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        z, inherited = ops.features(batch.x), ops.features(batch.x, ops.context)
        return (1 - self.lam) * ops.criterion(ops.head(z), batch.y), self.lam * _features.mmd(
            z, inherited
        )

    def evaluate(self, fed: Federation, shared: Weights) -> Scores:
        return fed.score(self.personal, shared, shared_model=shared)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        return Predictor(client.state.get("own", shared))
