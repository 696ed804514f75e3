"""FedGH, in which prototypes go up to the server and a global head comes down."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedkin import Client, Federation, Learner, Scores, Weights, option
from fedkin.methods import _prototypes
from fedkin.methods._features import as_head_of, shuffled_batches
from fedkin.methods.local import PRIVATE_MODEL, Local, private_model

LEAST_SERVER_LR = 0.01


@dataclass(frozen=True)
class FedGH:
    """The server trains one head on the clients' class means, and each client trains on from it."""

    paper = (
        "Yi et al., 2023: FedGH: Heterogeneous Federated Learning with Generalized Global Header"
    )
    family = "architectures"
    mixed_models = True
    reads_features = True
    tasks = ("classification",)

    server_lr: float | None = option(
        None,
        "The rate of the server's epoch; null is `train.lr`, but at least 0.01.",
        above=0,
        tune=(None, 0.01, 0.1),
    )

    def start(self, fed: Federation) -> Weights:
        return fed.initial_weights().head()

    def round(self, fed: Federation, head: Weights) -> Weights:
        """Gather the clients' prototypes, and train the head on them for one epoch."""
        replies = fed.call(self.update, fed.sample(), head)
        z, y = _prototypes.stacked(replies.values())

        def losses(module: nn.Module) -> Iterator[Tensor]:
            for batch in shuffled_batches(len(y), fed.batch, epochs=1):
                yield F.cross_entropy(module(z[batch]), y[batch])

        lr = self.server_lr or max(fed.optimiser.lr, LEAST_SERVER_LR)
        return fed.fit(Learner(head), losses, partial(torch.optim.SGD, lr=lr), head=True).weights

    async def update(self, client: Client, head: Weights) -> _prototypes.Means:
        """Train the private model from the global head, and return its prototypes."""
        model = private_model(client)
        result = await client.train(model | as_head_of(model, head))
        client.state[PRIVATE_MODEL] = result.weights
        return await _prototypes.measure(client, private_model(client))

    def evaluate(self, fed: Federation, head: Weights) -> Scores:
        return Local().evaluate(fed, None)
