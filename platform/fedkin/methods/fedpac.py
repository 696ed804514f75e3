"""FedPAC, which aligns the features across clients and lets clients share heads.

Client i's head is the mixture α of the uploaded heads that minimises
Σ_j α_j² · variance_j + ‖Σ_j α_j (h_i − h_j)‖², where h sums up a client's features by class.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fedkin import Batch, Client, Each, Federation, Ops, Scores, Weights, mix, option
from fedkin.methods import _prototypes, fedavg
from fedkin.methods._prototypes import Means, Table


class Upload(NamedTuple):
    """What a client returns beside the body that it sends."""

    head: Weights
    h: Tensor
    """Each class's mean features before training, times its share of the rows: [classes, width]."""
    variance: float
    """The variance of `h` as an estimate."""
    means: Means
    """Each class's mean features after training."""
    counts: Tensor
    """The client's training rows of each class."""


@dataclass(frozen=True)
class State:
    """What the server keeps between rounds."""

    shared: Weights
    """The mean body, under θ_0's head."""
    heads: dict[int, Weights]
    """The head of each client that has taken part."""
    table: Table
    """The federation's prototypes."""

    def models(self, clients: list[int]) -> Each:
        """Return for each of these clients the shared body under its head."""
        return Each({i: self.shared | self.heads.get(i, self.shared) for i in clients})


def least_on_simplex(matrix: Tensor) -> Tensor:
    """Return the α on the simplex that minimises αᵀ·matrix·α.

    With a root A of the matrix, that is the x ≥ 0 nearest to Ax = 0 and Σx = 1, scaled to sum to 1.
    """
    from sklearn.linear_model import LinearRegression

    values, vectors = torch.linalg.eigh(matrix / matrix.diagonal().max().clamp_min(1e-30))
    root = (vectors * values.clamp_min(0).sqrt()).T
    system = torch.cat([root, torch.ones(1, len(matrix))])
    targets = [0] * len(matrix) + [1]
    x = LinearRegression(fit_intercept=False, positive=True).fit(system.numpy(), targets).coef_
    return torch.from_numpy(x / x.sum())


def combined_heads(uploads: list[Upload]) -> list[Weights]:
    """Return for each upload its best mixture of all of the heads."""
    heads = [upload.head for upload in uploads]
    h = torch.stack([upload.h.flatten() for upload in uploads]).double()
    variances = torch.tensor([upload.variance for upload in uploads]).diag()
    return [mix(heads, least_on_simplex(variances + (h_i - h) @ (h_i - h).T)) for h_i in h]


def pooled_means(uploads: list[Upload]) -> Means:
    """Return the mean features of each class over all of the uploaders' rows."""
    totals = torch.stack([upload.counts for upload in uploads]).sum(0)
    means = {}
    for label in totals.nonzero().flatten().tolist():
        sums = [x.counts[label] * x.means[label] for x in uploads if label in x.means]
        means[label] = sum(sums) / totals[label]
    return means


@dataclass(frozen=True)
class FedPAC:
    """A shared body with features drawn to class means, and each client's best mix of heads."""

    paper = (
        "Xu, Tong and Huang, 2023: Personalized Federated Learning with Feature Alignment and"
        " Classifier Collaboration"
    )
    family = "private"
    reads_features = True
    min_layers = 2
    tasks = ("classification",)

    lam: float = option(
        1.0, "λ: the pull of features to their class's mean.", least=0, tune=(0.1, 1.0, 5.0)
    )
    head_lr: float = option(0.1, "The rate of the head's epoch, under plain SGD.", above=0)
    combine: bool = option(True, "Whether heads are mixed.")

    def start(self, fed: Federation) -> State:
        return State(fed.initial_weights(), {}, _prototypes.empty(fed.classes))

    def round(self, fed: Federation, state: State) -> State:
        replies = fed.call(self.update, fed.sample(), state.models(fed.sample()), state.table)
        uploads = list(replies.values())
        heads = combined_heads(uploads) if self.combine else [upload.head for upload in uploads]
        return State(
            shared=state.shared | replies.mean(),
            heads=state.heads | dict(zip(replies, heads)),
            table=_prototypes.updated(state.table, pooled_means(uploads)),
        )

    async def update(self, client: Client, model: Weights, table: Table) -> Upload:
        """Measure h, train the head for an epoch and then the body, and send the body."""
        z = await client.features(model)
        h = (
            z.new_zeros(client.classes, z.shape[1]).index_add(0, client.rows.labels, z)
            / client.size
        )
        variance = float(z.square().sum(1).mean() - h.square().sum()) / client.size

        result = await client.train(
            model, epochs=1, frozen=model.body(), lr=self.head_lr, optimizer="sgd", stream="head"
        )
        result = await client.train(
            result.weights, frozen=model.head(), loss=self.loss, context=table
        )
        model = result.weights
        client.send(model.body())
        means = await _prototypes.measure(client, model)
        return Upload(model.head(), h, variance, means, client.counts)

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        """Return the task's loss, and λ times the features' distance from their prototype."""
        return _prototypes.loss_with_pull(batch, ops, self.lam)

    def admit(self, fed: Federation, state: State) -> State:
        """Run a round among the newcomers, and keep only their heads from it."""
        return replace(state, heads=self.round(fed, state).heads)

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return fed.score(fedavg.as_given, state.models(fed.clients))
