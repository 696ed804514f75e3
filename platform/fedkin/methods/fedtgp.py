"""FedTGP, in which a small network on the server makes the global prototypes.

It is trained so that each uploaded prototype is nearer to its class's global one than to any other,
by a margin δ.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedkin import Batch, Federation, Learner, Ops, Scores, Sizes, option
from fedkin.methods import _prototypes
from fedkin.methods._features import rescaled, shuffled_batches
from fedkin.methods._prototypes import Table
from fedkin.methods.fedproto import FedProto

State = tuple[Table, Learner]
"""The global prototypes, and the network that makes them."""
PUBLISHED_LAM = 10.0
MOST_SERVER_LR = 0.01
"""At a higher rate, the network that makes wide prototypes can collapse to a constant."""


@dataclass(frozen=True)
class FedTGP(FedProto):
    """FedProto with prototypes that the server trains to lie apart."""

    paper = (
        "Zhang et al., 2024: FedTGP: Trainable Global Prototypes with Adaptive-Margin-Enhanced"
        " Contrastive Learning for Data and Model Heterogeneity in Federated Learning"
    )

    lam: float | None = option(  # type: ignore[assignment]
        None,
        "λ: the pull of features to their class's prototype; null is the published 10, lowered for"
        " rates above 0.005.",
        least=0,
        tune=(None, 0.3, 3.0),
    )
    server_epochs: int = option(100, "The server's epochs on the uploads.", least=0)
    margin: float = option(100.0, "The cap on the margin δ.", least=0)
    server_lr: float | None = option(
        None, "The server's rate; null is `train.lr`, but at most 0.01.", above=0
    )

    def modules(self, sizes: Sizes) -> dict[str, nn.Module]:
        """Return the network from a class, one-hot, to its prototype."""
        width = sizes.features
        embedding = nn.Linear(sizes.classes, width, bias=False)
        nn.init.normal_(embedding.weight)
        layers = [embedding, nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)]
        return {"prototypes": nn.Sequential(*layers)}

    def start(self, fed: Federation) -> State:
        return _prototypes.empty(fed.classes), Learner(fed.initial_weights("prototypes"))

    def round(self, fed: Federation, state: State) -> State:
        """Gather the clients' prototypes, and train the network on them."""
        table, network = state
        replies = fed.call(self.update, fed.sample(), table)
        z, y = _prototypes.stacked(replies.values())
        every_class = torch.eye(fed.classes)
        margins = self.adaptive_margin(z, y) * every_class[y]

        def losses(module: nn.Module) -> Iterator[Tensor]:
            for batch in shuffled_batches(len(y), fed.batch, self.server_epochs):
                distances = (z[batch, None] - module(every_class)).norm(dim=2)
                yield F.cross_entropy(-distances - margins[batch], y[batch])

        lr = self.server_lr or min(fed.optimiser.lr, MOST_SERVER_LR)
        network = fed.fit(network, losses, partial(torch.optim.SGD, lr=lr))
        prototypes = fed.module(network.weights)(every_class)
        known = torch.ones(fed.classes, dtype=torch.bool)
        return (prototypes, known), network

    def adaptive_margin(self, z: Tensor, y: Tensor) -> float:
        """Return δ, the largest distance from a class's mean to its nearest, up to the cap."""
        means = torch.stack(list(_prototypes.class_means(z, y).values()))
        if len(means) == 1:
            return 0.0
        gaps = (means[:, None] - means).norm(dim=2).fill_diagonal_(torch.inf).amin(1)
        return min(self.margin, float(gaps.max()))

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        lam = rescaled(PUBLISHED_LAM, ops.lr) if self.lam is None else self.lam
        return _prototypes.loss_with_pull(batch, ops, lam)

    def evaluate(self, fed: Federation, state: State) -> Scores:
        table, _ = state
        return fed.score(self.personal, table)
