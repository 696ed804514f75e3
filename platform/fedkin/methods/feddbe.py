from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedkin import Batch, Client, Federation, Ops, Predictor, Scores, Sizes, Weights, option
from fedkin.methods import _features

State = tuple[Weights, Tensor]
PUBLISHED_KAPPA = 50.0


class Shift(nn.Module):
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
    family, reads_features, tasks = "private", True, _features.TASKS

    kappa: float | None = option(
        None,
        "κ: the pull of the features' mean to the federation's; null scales the published 50 by rate and width.",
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
        return (
            await client.features((await client.train(client.initial, stream="first")).weights)
        ).mean(0)

    def round(self, fed: Federation, state: State) -> State:
        return fed.call(self.update, fed.sample(), *state).mean(), state[1]

    def own(self, client: Client) -> Weights:
        return client.state.get("shift") or client.initial_weights("shift")

    async def update(self, client: Client, shared: Weights, mean: Tensor) -> None:
        loss = partial(self.loss, [torch.zeros_like(mean)])
        shared, client.state["shift"] = (
            await client.train((shared, self.own(client)), loss=loss, context=mean)
        ).carry
        client.send(shared)

    def loss(self, running: list[Tensor], batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        z = ops.features(batch.x)
        mean = (1 - self.mu) * running[0] + self.mu * z.mean(0)
        running[0], logits = (
            mean.detach(),
            ops.head(ops.forward(z, ops.parts[1]) if self.shift else z),
        )
        kappa = (
            _features.rescaled(PUBLISHED_KAPPA, ops.lr, z.shape[1])
            if self.kappa is None
            else self.kappa
        )
        return ops.criterion(logits, batch.y), kappa / 2 * (mean - ops.context).square().mean()

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return fed.score(
            lambda client, shared: Predictor(shared, context=self.own(client)),
            state[0],
            shared_model=state[0],
        )

    def readout(self, z: Tensor, ops: Ops) -> Tensor:
        return ops.head(ops.forward(z, ops.context))
