from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedkin import Client, Federation, Learner, Weights, option
from fedkin.methods._features import shuffled
from fedkin.methods.fedavg import FedAvg

Moments = tuple[int, Tensor, Tensor]


def pooled(parts: list[Moments]) -> tuple[Tensor, Tensor]:
    """The mean and the unbiased covariance of all of the clients' rows."""
    rows = sum(n for n, _, _ in parts)
    mean = torch.stack([n * own.double() for n, own, _ in parts]).sum(0) / rows
    scatter = sum(
        (n - 1) * spread.double() + n * (own - mean).outer(own - mean) for n, own, spread in parts
    )
    return mean, torch.as_tensor(scatter) / max(rows - 1, 1)


def drawn(count: int, mean: Tensor, covariance: Tensor) -> Tensor:
    """Through the symmetric root, which a singular covariance has too."""
    values, vectors = torch.linalg.eigh(covariance)
    return (
        mean
        + torch.randn(count, len(mean)).double()
        @ (vectors * values.clamp_min(0).sqrt())
        @ vectors.T
    ).float()


@dataclass(frozen=True)
class CCVR(FedAvg):
    """FedAvg, after which the server retrains the head on features drawn from each class's Gaussian."""

    paper = "Luo et al., 2021: No Fear of Heterogeneity: Classifier Calibration for Federated Learning with Non-IID Data"
    reads_features, tasks = True, ("classification",)
    after_training = ("samples", "epochs")

    samples: int = option(200, "The features that are drawn for each class.", least=1)
    epochs: int = option(1, "The head's epochs on them.", least=0, tune=(1, 3, 10))

    def after_rounds(self, fed: Federation, shared: Weights) -> Weights:
        uploads = fed.call(self.moments, fed.clients, shared).values()
        gaussians = {
            c: pooled([own[c] for own in uploads if c in own])
            for c in sorted(set().union(*uploads))
        }

        def losses(head: nn.Module) -> Iterator[Tensor]:
            z = torch.cat([drawn(self.samples, *gaussian) for gaussian in gaussians.values()])
            y = torch.tensor(list(gaussians)).repeat_interleave(self.samples)
            for batch in shuffled(len(y), fed.batch, self.epochs):
                yield fed.task.criterion(head(z[batch]), y[batch]).mean()

        sgd = partial(torch.optim.SGD, lr=fed.optimiser.lr)
        return shared | fed.fit(Learner(shared.head()), losses, sgd, head=True).weights

    async def moments(self, client: Client, shared: Weights) -> dict[int, Moments]:
        z, y = await client.features(shared), client.rows.labels
        own = {label: z[y == label] for label in y.unique().tolist()}
        return {
            label: (len(x), x.mean(0), x.T.cov(correction=int(len(x) > 1)))
            for label, x in own.items()
        }
