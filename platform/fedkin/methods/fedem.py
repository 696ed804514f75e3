from dataclasses import dataclass

import torch
from torch import Tensor

from fedkin import Batch, Blend, Client, Federation, Ops, Predictor, Scores, Weights, option


@dataclass(frozen=True)
class FedEM:
    """Several shared models, of which each client learns its own mixture by expectation-maximisation."""

    paper = "Marfoq et al., 2021: Federated Multi-Task Learning under a Mixture of Distributions"
    family, tasks = "clusters", ("classification",)

    components: int = option(3, "K: the number of models.", least=1, tune=(2, 3, 5))
    full_rate: bool = option(
        True,
        "Divide the rows' weights by the model's share, or by 1/K if that is more. The paper does not.",
    )

    def start(self, fed: Federation) -> list[Weights]:
        return [fed.initial_weights(draw=k) for k in range(self.components)]

    def round(self, fed: Federation, models: list[Weights]) -> list[Weights]:
        return list(map(fed.call(self.update, fed.sample(), models).mean, range(len(models))))

    def shares(self, client: Client) -> Tensor:
        return client.state.get("shares", torch.full((self.components,), 1 / self.components))

    async def update(self, client: Client, models: list[Weights]) -> None:
        labels = client.rows.labels
        losses = torch.stack(
            [client.task.criterion(await client.predict(model), labels) for model in models], 1
        )
        q = (self.shares(client).log() - losses).softmax(1)
        client.state["shares"] = q.mean(0)
        for k, model in enumerate(models):
            share = (
                max(float(client.state["shares"][k]), 1 / self.components)
                if self.full_rate
                else 1.0
            )
            rows = client.rows.labelled(torch.stack([labels, q[:, k] / share], 1))
            client.send((await client.train(model, rows=rows, loss=self.loss)).weights, to=k)

    def loss(self, batch: Batch, ops: Ops) -> Tensor:
        return batch.y[:, 1] * ops.criterion(ops.forward(batch.x), batch.y[:, 0].long())

    def evaluate(self, fed: Federation, models: list[Weights]) -> Scores:
        return fed.score(
            lambda client, own: Blend(list(map(Predictor, own)), self.shares(client).tolist()),
            models,
        )
