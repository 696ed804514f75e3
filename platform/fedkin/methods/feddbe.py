"""FedDBE, in which a client predicts with head(z + b), where its shift b is private.

A penalty holds the running mean of the client's features z near the federation's mean, which is
measured once, before the first round.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedkin import Batch, Client, Federation, Ops, Predictor, Scores, Sizes, Weights, option
from fedkin.methods import _features

State = tuple[Weights, Tensor]
"""The shared model, and the federation's mean features."""
PUBLISHED_KAPPA = 50.0


class Shift(nn.Module):
    """The layer that adds a client's shift b to the features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, z: Tensor) -> Tensor:
        return z + self.bias


@dataclass(frozen=True)
class FedDBE:
    """Shared features that are held near one mean, and a private shift of them."""

    paper = (
        "Zhang et al., 2023: Eliminating Domain Bias for Federated Learning in Representation Space"
    )
    family = "private"
    reads_features = True
    tasks = _features.TASKS

    kappa: float | None = option(
        None,
        "κ: the pull of the features' mean to the federation's; null scales the published 50 by"
        " rate and width.",
        least=0,
        tune=(None, 5.0, 50.0),
    )
    mu: float = option(1.0, "μ: the latest batch's share of the running mean.", above=0, most=1)
    shift: bool = option(True, "Whether the private shift b is trained.")

    def modules(self, sizes: Sizes) -> dict[str, nn.Module]:
        return {"shift": Shift(sizes.features)}

    def start(self, fed: Federation) -> State:
        means = fed.call(self.mean, fed.clients)
        total = torch.stack([means.sizes[client] * z for client, z in means.items()]).sum(0)
        return fed.initial_weights(), total / sum(means.sizes.values())

    async def mean(self, client: Client) -> Tensor:
        """Train from θ_0, and return the mean features of the client's rows."""
        result = await client.train(client.initial, stream="first")
        features = await client.features(result.weights)
        return features.mean(0)

    def round(self, fed: Federation, state: State) -> State:
        shared, global_mean = state
        replies = fed.call(self.update, fed.sample(), shared, global_mean)
        return replies.mean(), global_mean

    def shift_of(self, client: Client) -> Weights:
        """Return the client's b, which is 0 until it has trained."""
        return client.state.get("shift") or client.initial_weights("shift")

    async def update(self, client: Client, shared: Weights, global_mean: Tensor) -> None:
        loss = partial(self.loss, [torch.zeros_like(global_mean)])
        result = await client.train((shared, self.shift_of(client)), loss=loss, context=global_mean)
        model, shift = result.carry
        client.state["shift"] = shift
        client.send(model)

    def loss(self, running: list[Tensor], batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        """Return the task's loss, and (κ/2)·MSE(running mean, federation's mean).

        `running` is a list of one tensor, the running mean, which each call replaces.
        """
        _, shift = ops.parts
        z = ops.features(batch.x)
        mean = (1 - self.mu) * running[0] + self.mu * z.mean(0)
        logits = ops.head(ops.forward(z, shift) if self.shift else z)
        running[0] = mean.detach()
        kappa = self.kappa
        if kappa is None:
            kappa = _features.rescaled(PUBLISHED_KAPPA, ops.lr, z.shape[1])
        return ops.criterion(logits, batch.y), kappa / 2 * (mean - ops.context).square().mean()

    def evaluate(self, fed: Federation, state: State) -> Scores:
        shared, _ = state
        return fed.score(self.personal, shared, shared_model=shared)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        return Predictor(shared, context=self.shift_of(client))

    def readout(self, z: Tensor, ops: Ops) -> Tensor:
        """Return head(z + b)."""
        return ops.head(ops.forward(z, ops.context))
