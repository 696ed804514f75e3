from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedkin import Batch, Client, Federation, Ops, Predictor, Scores, Weights, option


def chosen(mask: Weights, inside: Weights, outside: Weights) -> Weights:
    return outside.map(lambda other, own, held: own.where(held > 0, other), inside, mask)


@dataclass(frozen=True)
class FedSelect:
    """Each client makes private, step by step, the single weights that move most."""

    paper = (
        "Tamirisa et al., 2024: FedSelect: Personalized Federated Learning with Customized Selection of Parameters"
        " for Fine-Tuning"
    )
    family = "private"

    every: int = option(3, "Rounds between selections.", least=1)
    rate: float = option(
        0.25,
        "The share of a kernel's shared entries that a selection takes.",
        least=0,
        most=1,
        tune=(0.05, 0.25, 0.5),
    )
    limit: float = option(0.8, "The most of a kernel that is private.", least=0, most=1)

    def start(self, fed: Federation) -> Weights:
        return fed.initial_weights()

    def round(self, fed: Federation, shared: Weights) -> Weights:
        return fed.call(self.update, fed.sample(), shared).mean(otherwise=shared)

    def own(self, client: Client, shared: Weights) -> tuple[Weights, Weights]:
        private = client.state.get("private") or shared.parameters() * 0
        return chosen(private, client.state.get("own", shared), shared), private

    async def update(self, client: Client, shared: Weights) -> np.ndarray:
        start, private = self.own(client, shared)
        model, common = start, -private + 1
        for epoch in range(client.epochs):
            for stream, mask in [("private", private)] * (private.norm() > 0) + [("train", common)]:
                end = await client.train(
                    model,
                    epochs=1,
                    first_epoch=epoch,
                    stream=stream,
                    gradient=self.gradient,
                    context=mask,
                )
                model = chosen(-mask + 1, model, end.weights)  # weight decay moves the others too
        client.send(model, weight=1, mask=common)
        if client.round % self.every == 0:
            kernels = private.only(key for layer in shared.layout.layers for key in layer.kernels)
            client.state["private"] = private | kernels.map(self.grown, model - start)
        client.state["own"] = model
        return np.packbits(common.vector().bool().numpy())

    def gradient(self, weights: Weights, batch: Batch, ops: Ops) -> Weights:
        return ops.grad(weights, batch) * ops.context

    def grown(self, private: Tensor, change: Tensor) -> Tensor:
        held, size = int(private.sum()), private.numel()
        count = max(0, min(int(self.rate * (size - held)), int(self.limit * size) - held))
        order = (
            torch.where(private > 0, -1, change.abs())
            .flatten()
            .argsort(descending=True, stable=True)
        )
        return private.flatten().index_fill(0, order[:count], 1).view(private.shape)

    def evaluate(self, fed: Federation, shared: Weights) -> Scores:
        return fed.score(
            lambda client, model: Predictor(self.own(client, model)[0]), shared, shared_model=shared
        )
