"""FedGen, whose server learns to generate features that the shared head puts in a given class."""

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
from fedkin.methods.local import PRIVATE_MODEL, private_model

NOISE_WIDTH = 32
HIDDEN_WIDTH = 512


@dataclass(frozen=True)
class State:
    """What the server keeps between rounds."""

    shared: Weights
    """The shared model, or for mixed architectures only its head."""
    generator: Learner
    counts: Tensor
    """The federation's training rows of each class."""


def draw(counts: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Draw classes by their counts, and return the generator's inputs and those classes.

    An input is Gaussian noise followed by its class, one-hot.
    """
    y = torch.multinomial(counts, rows, replacement=True)
    return torch.cat([torch.randn(rows, NOISE_WIDTH), F.one_hot(y, len(counts))], 1), y


def class_counts(client: Client) -> Tensor:
    """Return the client's training rows of each class."""
    return client.counts


@dataclass(frozen=True)
class FedGen:
    """FedAvg with a generator of features, on whose draws the clients' heads train too."""

    paper = (
        "Zhu, Hong and Zhou, 2021: Data-Free Knowledge Distillation for Heterogeneous Federated"
        " Learning"
    )
    family = "shared"
    mixed_models = True
    reads_features = True
    tasks = ("classification",)

    lam: float = option(
        1.0, "The weight of the loss on generated features.", least=0, tune=(0.1, 1.0, 10.0)
    )
    server_steps: int = option(100, "The generator's steps in a round.", least=0)
    server_lr: float = option(0.005, "Its rate, under Adam.", above=0)

    def modules(self, sizes: Sizes) -> dict[str, nn.Module]:
        generator = nn.Sequential(
            nn.Linear(NOISE_WIDTH + sizes.classes, HIDDEN_WIDTH, bias=False),
            nn.BatchNorm1d(HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(HIDDEN_WIDTH, sizes.features),
        )
        return {"generator": generator}

    def start(self, fed: Federation) -> State:
        counts = fed.call(class_counts, fed.clients)
        model = fed.initial_weights()
        return State(
            shared=model.head() if len(fed.models) > 1 else model,
            generator=Learner(fed.initial_weights("generator")),
            counts=torch.stack(list(counts.values())).sum(0),
        )

    def round(self, fed: Federation, state: State) -> State:
        """Take FedAvg's mean, and then train the generator against its head."""
        replies = fed.call(
            self.update, fed.sample(), state.shared, state.generator.weights, state.counts
        )
        shared = replies.mean()
        head = fed.module(shared, head=True)

        def losses(generator: nn.Module) -> Iterator[Tensor]:
            for _ in range(self.server_steps):
                x, y = draw(state.counts, max(fed.batch, 2))  # BatchNorm needs two rows
                yield F.cross_entropy(head(generator(x)), y)

        generator = fed.fit(state.generator, losses, partial(torch.optim.Adam, lr=self.server_lr))
        return replace(state, shared=shared, generator=generator)

    async def update(
        self, client: Client, shared: Weights, generator: Weights, counts: Tensor
    ) -> None:
        """Train the model, and upload it. If only the head is shared, the client keeps the rest."""
        start = self.joined(client, shared)
        result = await client.train(start, loss=self.loss, context=(generator, counts))
        if shared.body():
            client.send(result.weights)
        else:
            client.state[PRIVATE_MODEL] = result.weights
            client.send(as_head_of(shared, result.weights.head()))

    def joined(self, client: Client, shared: Weights) -> Weights:
        """Return the shared model, or the client's private one under the shared head."""
        if shared.body():
            return shared
        model = private_model(client)
        return model | as_head_of(model, shared)

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        """Return the task's loss, and `lam` times the head's loss on generated features."""
        generator, counts = ops.context
        x, y = draw(counts, len(batch.y))
        generated_logits = ops.head(ops.forward(x.to(batch.y.device), generator))
        task_loss = ops.criterion(ops.forward(batch.x), batch.y)
        return task_loss, self.lam * F.cross_entropy(generated_logits, y)

    def evaluate(self, fed: Federation, state: State) -> Scores:
        shared_model = None if len(fed.models) > 1 else state.shared
        return fed.score(self.personal, state.shared, shared_model=shared_model)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        return Predictor(self.joined(client, shared))
