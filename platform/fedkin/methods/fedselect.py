"""FedSelect, in which each client has a growing mask of single weights that it does not share."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedkin import Batch, Client, Federation, Ops, Predictor, Scores, Weights, option
from fedkin.methods.local import PRIVATE_MODEL


def where(mask: Weights, inside: Weights, outside: Weights) -> Weights:
    """Return the entries of `inside` where the mask is 1, and those of `outside` elsewhere."""
    return outside.map(lambda old, new, flags: new.where(flags > 0, old), inside, mask)


def complement(mask: Weights) -> Weights:
    """Return the mask with its ones and zeros swapped."""
    return -mask + 1


@dataclass(frozen=True)
class FedSelect:
    """Each client makes private, step by step, the single weights that move most."""

    paper = (
        "Tamirisa et al., 2024: FedSelect: Personalized Federated Learning with Customized"
        " Selection of Parameters for Fine-Tuning"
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
        """Average each entry over the clients that share it. One that none shares stays."""
        return fed.call(self.update, fed.sample(), shared).mean(otherwise=shared)

    def model_and_mask(self, client: Client, shared: Weights) -> tuple[Weights, Weights]:
        """Return θ with the client's private entries in it, and the mask of those entries."""
        private_mask = client.state.get("private") or shared.parameters() * 0
        model = where(private_mask, client.state.get(PRIVATE_MODEL, shared), shared)
        return model, private_mask

    async def update(self, client: Client, shared: Weights) -> np.ndarray:
        """Train the private and the shared entries in turn, and send the shared ones.

        Their mask is returned as bits, so that it counts as traffic.
        """
        start, private_mask = self.model_and_mask(client, shared)
        shared_mask = complement(private_mask)
        model = start
        for epoch in range(client.epochs):
            if private_mask.norm() > 0:
                model = await self.train_inside(client, model, private_mask, epoch, "private")
            model = await self.train_inside(client, model, shared_mask, epoch, "train")
        client.send(model, weight=1, mask=shared_mask)

        if client.round % self.every == 0:
            kernels = [key for layer in shared.layout.layers for key in layer.kernels]
            grown = private_mask.only(kernels).map(self.grown, model - start)
            client.state["private"] = private_mask | grown
        client.state[PRIVATE_MODEL] = model
        return np.packbits(shared_mask.vector().bool().numpy())

    async def train_inside(
        self, client: Client, model: Weights, mask: Weights, epoch: int, stream: str
    ) -> Weights:
        """Train only the entries inside a mask, for one epoch."""
        result = await client.train(
            model, epochs=1, first_epoch=epoch, stream=stream, gradient=self.gradient, context=mask
        )
        return where(complement(mask), model, result.weights)  # weight decay moves the others too

    def gradient(self, weights: Weights, batch: Batch, ops: Ops) -> Weights:
        """Return the gradient inside the mask, which is the context."""
        return ops.grad(weights, batch) * ops.context

    def grown(self, private_mask: Tensor, change: Tensor) -> Tensor:
        """Return a kernel's mask with the shared entries that changed most added to it."""
        size = private_mask.numel()
        private = int(private_mask.sum())
        wanted = int(self.rate * (size - private))
        allowed = int(self.limit * size) - private
        count = max(0, min(wanted, allowed))
        movement = torch.where(private_mask > 0, -1, change.abs()).flatten()
        chosen = movement.argsort(descending=True, stable=True)[:count]
        return private_mask.flatten().index_fill(0, chosen, 1).view(private_mask.shape)

    def evaluate(self, fed: Federation, shared: Weights) -> Scores:
        return fed.score(self.personal, shared, shared_model=shared)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        model, _ = self.model_and_mask(client, shared)
        return Predictor(model)
