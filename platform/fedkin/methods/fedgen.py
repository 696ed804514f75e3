from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedkin import (
    Batch,
    Client,
    Federation,
    Learner,
    Ops,
    Predictor,
    Scores,
    Sizes,
    Weights,
    option,
)
from fedkin.methods._features import as_head_of
from fedkin.methods.local import own

NOISE, HIDDEN = 32, 512


@dataclass(frozen=True)
class State:
    shared: Weights
    """The model, or for mixed architectures its head."""
    generator: Learner
    counts: Tensor


def draw(counts: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The generator's inputs, and their classes."""
    y = torch.multinomial(counts, rows, replacement=True)
    return torch.cat([torch.randn(rows, NOISE), F.one_hot(y, len(counts))], 1), y


@dataclass(frozen=True)
class FedGen:
    """FedAvg with a generator of features on the server, on whose draws the clients' heads train too."""

    paper = "Zhu, Hong and Zhou, 2021: Data-Free Knowledge Distillation for Heterogeneous Federated Learning"
    family, mixed_models, reads_features, tasks = "shared", True, True, ("classification",)

    lam: float = option(
        1.0, "The weight of the loss on generated features.", least=0, tune=(0.1, 1.0, 10.0)
    )
    server_steps: int = option(100, "The generator's steps in a round.", least=0)
    server_lr: float = option(0.005, "Its rate, under Adam.", above=0)

    def modules(self, sizes: Sizes) -> dict[str, nn.Module]:
        first = nn.Linear(NOISE + sizes.classes, HIDDEN, bias=False)
        return {
            "generator": nn.Sequential(
                first, nn.BatchNorm1d(HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, sizes.features)
            )
        }

    def start(self, fed: Federation) -> State:
        counts, model = fed.call(lambda client: client.counts, fed.clients), fed.initial_weights()
        return State(
            model.head() if fed.models[1:] else model,
            Learner(fed.initial_weights("generator")),
            torch.stack(list(counts.values())).sum(0),
        )

    def round(self, fed: Federation, state: State) -> State:
        shared = fed.call(
            self.update, fed.sample(), state.shared, state.generator.weights, state.counts
        ).mean()
        head = fed.module(shared, head=True)

        def losses(generator: nn.Module) -> Iterator[Tensor]:
            for x, y in (draw(state.counts, max(fed.batch, 2)) for _ in range(self.server_steps)):
                yield F.cross_entropy(head(generator(x)), y)

        generator = fed.fit(state.generator, losses, partial(torch.optim.Adam, lr=self.server_lr))
        return replace(state, shared=shared, generator=generator)

    async def update(
        self, client: Client, shared: Weights, generator: Weights, counts: Tensor
    ) -> None:
        trained = (
            await client.train(
                self.joined(client, shared), loss=self.loss, context=(generator, counts)
            )
        ).weights
        if not shared.body():
            client.state["own"] = trained
        client.send(trained if shared.body() else as_head_of(shared, trained.head()))

    def joined(self, client: Client, shared: Weights) -> Weights:
        return shared if shared.body() else own(client) | as_head_of(own(client), shared)

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        generator, counts = ops.context
        x, y = draw(counts, len(batch.y))
        made = ops.head(ops.forward(x.to(batch.y.device), generator))
        return ops.criterion(ops.forward(batch.x), batch.y), self.lam * F.cross_entropy(made, y)

    def evaluate(self, fed: Federation, state: State) -> Scores:
        whole = None if fed.models[1:] else state.shared
        return fed.score(
            lambda client, shared: Predictor(self.joined(client, shared)),
            state.shared,
            shared_model=whole,
        )
