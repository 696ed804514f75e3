from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fedkin import Batch, Client, Each, Federation, Ops, Scores, Weights, mix, option
from fedkin.methods import _prototypes, fedavg
from fedkin.methods._prototypes import Means, Table


class Upload(NamedTuple):
    head: Weights
    h: Tensor
    variance: float
    means: Means
    counts: Tensor


@dataclass(frozen=True)
class State:
    shared: Weights
    """The mean body, under θ_0's head."""
    heads: dict[int, Weights]
    table: Table

    def models(self, clients: list[int]) -> Each:
        return Each(
            {client: self.shared | self.heads.get(client, self.shared) for client in clients}
        )


def least_on_simplex(matrix: Tensor) -> Tensor:
    """The α that minimises αᵀ·matrix·α. With a root A, that is the x ≥ 0 nearest to Ax = 0 and Σx = 1, scaled."""
    from sklearn.linear_model import LinearRegression

    values, vectors = torch.linalg.eigh(matrix / matrix.diagonal().max().clamp_min(1e-30))
    system = torch.cat([(vectors * values.clamp_min(0).sqrt()).T, torch.ones(1, len(matrix))])
    fitted = LinearRegression(fit_intercept=False, positive=True).fit(
        system.numpy(), [0] * len(matrix) + [1]
    )
    return torch.from_numpy(fitted.coef_ / fitted.coef_.sum())


@dataclass(frozen=True)
class FedPAC:
    """A shared body whose features are drawn to class means, and for each client the best mixture of the heads."""

    paper = "Xu, Tong and Huang, 2023: Personalized Federated Learning with Feature Alignment and Classifier Collaboration"
    family, reads_features, min_layers, tasks = "private", True, 2, ("classification",)

    lam: float = option(
        1.0, "λ: the pull of features to their class's mean.", least=0, tune=(0.1, 1.0, 5.0)
    )
    head_lr: float = option(0.1, "The rate of the head's epoch, under plain SGD.", above=0)
    combine: bool = option(True, "Whether heads are mixed.")

    def start(self, fed: Federation) -> State:
        return State(fed.initial_weights(), {}, _prototypes.empty(fed.classes))

    def round(self, fed: Federation, state: State) -> State:
        replies = fed.call(self.update, fed.sample(), state.models(fed.sample()), state.table)
        uploads, heads = (
            list(replies.values()),
            {client: upload.head for client, upload in replies.items()},
        )
        h = torch.stack([x.h.flatten() for x in uploads]).double()
        variances = torch.tensor([x.variance for x in uploads])
        for client, own in zip(replies, h) if self.combine else ():
            heads[client] = mix(
                [x.head for x in uploads],
                least_on_simplex(variances.diag() + (own - h) @ (own - h).T),
            )
        totals = torch.stack([upload.counts for upload in uploads]).sum(0)
        held = totals.nonzero().flatten().tolist()
        means = {
            c: sum(x.counts[c] * x.means[c] for x in uploads if c in x.means) / totals[c]
            for c in held
        }
        return State(
            state.shared | replies.mean(),
            state.heads | heads,
            _prototypes.updated(state.table, means),
        )

    async def update(self, client: Client, model: Weights, table: Table) -> Upload:
        z, y = await client.features(model), client.rows.labels
        h = z.new_zeros(client.classes, z.shape[1]).index_add(0, y, z) / client.size
        variance = float(z.square().sum(1).mean() - h.square().sum()) / client.size
        head = await client.train(
            model, epochs=1, frozen=model.body(), lr=self.head_lr, optimizer="sgd", stream="head"
        )
        model = (
            await client.train(head.weights, frozen=model.head(), loss=self.loss, context=table)
        ).weights
        client.send(model.body())
        return Upload(model.head(), h, variance, await _prototypes.of(client, model), client.counts)

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        return _prototypes.pulled(batch, ops, self.lam)

    def admit(self, fed: Federation, state: State) -> State:
        return replace(state, heads=self.round(fed, state).heads)

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return fed.score(fedavg.as_given, state.models(fed.clients))
