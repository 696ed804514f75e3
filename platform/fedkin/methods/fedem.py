"""FedEM, in which each client's rows are a mixture of K distributions, with a model for each."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedkin import Batch, Blend, Client, Federation, Ops, Predictor, Scores, Weights, option


@dataclass(frozen=True)
class FedEM:
    """Several shared models, of which each client learns a mixture by expectation-maximisation."""

    paper = "Marfoq et al., 2021: Federated Multi-Task Learning under a Mixture of Distributions"
    family = "clusters"
    tasks = ("classification",)

    components: int = option(3, "K: the number of models.", least=1, tune=(2, 3, 5))
    full_rate: bool = option(
        True,
        "Divide the rows' weights by the model's share, or by 1/K if that is more. The paper does"
        " not.",
    )

    def start(self, fed: Federation) -> list[Weights]:
        return [fed.initial_weights(draw=k) for k in range(self.components)]

    def round(self, fed: Federation, models: list[Weights]) -> list[Weights]:
        replies = fed.call(self.update, fed.sample(), models)
        return [replies.mean(k) for k in range(len(models))]

    def shares(self, client: Client) -> Tensor:
        """Return each model's share of the client's mixture, which is 1/K at first."""
        return client.state.get("shares", torch.full((self.components,), 1 / self.components))

    async def update(self, client: Client, models: list[Weights]) -> None:
        """Take one step of expectation-maximisation, and upload every model."""
        # The E-step: q[row, k] is the posterior probability that the row comes from component k.
        labels = client.rows.labels
        losses = [client.task.criterion(await client.predict(model), labels) for model in models]
        q = (self.shares(client).log() - torch.stack(losses, 1)).softmax(1)

        # The M-step: the shares become the mean of q, and each model trains on rows weighted by q.
        client.state["shares"] = q.mean(0)
        for k, model in enumerate(models):
            divisor = 1.0
            if self.full_rate:
                divisor = max(float(client.state["shares"][k]), 1 / self.components)
            rows = client.rows.labelled(torch.stack([labels, q[:, k] / divisor], 1))
            result = await client.train(model, rows=rows, loss=self.loss)
            client.send(result.weights, to=k)

    def loss(self, batch: Batch, ops: Ops) -> Tensor:
        """Return each row's weighted loss. The two columns of `batch.y` are label and weight."""
        row_weights = batch.y[:, 1]
        return row_weights * ops.criterion(ops.forward(batch.x), batch.y[:, 0].long())

    def evaluate(self, fed: Federation, models: list[Weights]) -> Scores:
        return fed.score(self.personal, models)

    async def personal(self, client: Client, models: list[Weights]) -> Blend:
        """Predict with the client's mixture of the models' probabilities."""
        return Blend([Predictor(model) for model in models], self.shares(client).tolist())
