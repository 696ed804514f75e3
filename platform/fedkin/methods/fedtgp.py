from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedkin import Batch, Federation, Learner, Ops, Scores, Sizes, option
from fedkin.methods import _prototypes
from fedkin.methods._features import rescaled, shuffled
from fedkin.methods._prototypes import Table
from fedkin.methods.fedproto import FedProto

State = tuple[Table, Learner]
PUBLISHED_LAM = 10.0
MOST_SERVER_LR = 0.01
"""At a higher rate, the network that makes wide prototypes can collapse to a constant."""


@dataclass(frozen=True)
class FedTGP(FedProto):
    """FedProto with prototypes that the server trains to lie apart."""

    paper = (
        "Zhang et al., 2024: FedTGP: Trainable Global Prototypes with Adaptive-Margin-Enhanced Contrastive Learning"
        " for Data and Model Heterogeneity in Federated Learning"
    )

    lam: float | None = option(  # type: ignore[assignment]
        None,
        "λ: the pull of features to their class's prototype; null is the published 10, lowered for rates above 0.005.",
        least=0,
        tune=(None, 0.3, 3.0),
    )
    server_epochs: int = option(100, "The server's epochs on the uploads.", least=0)
    margin: float = option(100.0, "The cap on the margin δ.", least=0)
    server_lr: float | None = option(
        None, "The server's rate; null is `train.lr`, but at most 0.01.", above=0
    )

    def modules(self, sizes: Sizes) -> dict[str, nn.Module]:
        width, embedding = sizes.features, nn.Linear(sizes.classes, sizes.features, bias=False)
        nn.init.normal_(embedding.weight)
        return {
            "prototypes": nn.Sequential(
                embedding, nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
            )
        }

    def start(self, fed: Federation) -> State:
        return _prototypes.empty(fed.classes), Learner(fed.initial_weights("prototypes"))

    def round(self, fed: Federation, state: State) -> State:
        z, y = _prototypes.pairs(fed.call(self.update, fed.sample(), state[0]).values())
        means, every = (
            torch.stack(list(_prototypes.class_means(z, y).values())),
            torch.eye(fed.classes),
        )
        gaps = (means[:, None] - means).norm(dim=2).fill_diagonal_(torch.inf).amin(1)
        margins = min(self.margin, float(gaps.max()) if len(gaps) > 1 else 0) * every[y]

        def losses(prototypes: nn.Module) -> Iterator[Tensor]:
            for batch in shuffled(len(y), fed.batch, self.server_epochs):
                yield F.cross_entropy(
                    -(z[batch, None] - prototypes(every)).norm(dim=2) - margins[batch], y[batch]
                )

        lr = self.server_lr or min(fed.optimiser.lr, MOST_SERVER_LR)
        learner = fed.fit(state[1], losses, partial(torch.optim.SGD, lr=lr))
        return (
            fed.module(learner.weights)(every),
            torch.ones(fed.classes, dtype=torch.bool),
        ), learner

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        lam = rescaled(PUBLISHED_LAM, ops.lr) if self.lam is None else self.lam
        return _prototypes.pulled(batch, ops, lam)

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return fed.score(self.personal, state[0])
