from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedkin import Client, Federation, Learner, Scores, Weights, option
from fedkin.methods import _prototypes
from fedkin.methods._features import as_head_of, shuffled
from fedkin.methods.local import Local, own

LEAST_SERVER_LR = 0.01


@dataclass(frozen=True)
class FedGH:
    """The server trains one head on the clients' class means, and each client trains on from it."""

    paper = (
        "Yi et al., 2023: FedGH: Heterogeneous Federated Learning with Generalized Global Header"
    )
    family, mixed_models, reads_features, tasks = "architectures", True, True, ("classification",)

    server_lr: float | None = option(
        None,
        "The rate of the server's epoch; null is `train.lr`, but at least 0.01.",
        above=0,
        tune=(None, 0.01, 0.1),
    )

    def start(self, fed: Federation) -> Weights:
        return fed.initial_weights().head()

    def round(self, fed: Federation, head: Weights) -> Weights:
        z, y = _prototypes.pairs(fed.call(self.update, fed.sample(), head).values())

        def losses(module: nn.Module) -> Iterator[Tensor]:
            return (
                F.cross_entropy(module(z[batch]), y[batch])
                for batch in shuffled(len(y), fed.batch, 1)
            )

        lr = self.server_lr or max(fed.optimiser.lr, LEAST_SERVER_LR)
        return fed.fit(Learner(head), losses, partial(torch.optim.SGD, lr=lr), head=True).weights

    async def update(self, client: Client, head: Weights) -> _prototypes.Means:
        client.state["own"] = (
            await client.train(own(client) | as_head_of(own(client), head))
        ).weights
        return await _prototypes.of(client, own(client))

    def evaluate(self, fed: Federation, head: Weights) -> Scores:
        return Local().evaluate(fed, None)
