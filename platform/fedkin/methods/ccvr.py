"""CCVR, which calibrates FedAvg's head on virtual features after the last round."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedkin import Client, Federation, Learner, Weights, option
from fedkin.methods._features import shuffled_batches
from fedkin.methods.fedavg import FedAvg

Moments = tuple[int, Tensor, Tensor]
"""A client's number of rows of one class, and the mean and covariance of their features."""


def pooled(parts: list[Moments]) -> tuple[Tensor, Tensor]:
    """Return the mean and the unbiased covariance of all of the clients' rows together."""
    rows = sum(n for n, _, _ in parts)
    pooled_mean = torch.stack([n * mean.double() for n, mean, _ in parts]).sum(0) / rows
    scatter = sum(
        (n - 1) * covariance.double() + n * (mean - pooled_mean).outer(mean - pooled_mean)
        for n, mean, covariance in parts
    )
    return pooled_mean, torch.as_tensor(scatter) / max(rows - 1, 1)


def draw_gaussian(count: int, mean: Tensor, covariance: Tensor) -> Tensor:
    """Draw [count, width] by the covariance's symmetric root, which a singular one has too."""
    values, vectors = torch.linalg.eigh(covariance)
    noise = torch.randn(count, len(mean)).double()
    return (mean + noise @ (vectors * values.clamp_min(0).sqrt()) @ vectors.T).float()


@dataclass(frozen=True)
class CCVR(FedAvg):
    """FedAvg, after which the server retrains the head on draws from each class's Gaussian."""

    paper = (
        "Luo et al., 2021: No Fear of Heterogeneity: Classifier Calibration for Federated Learning"
        " with Non-IID Data"
    )
    reads_features = True
    tasks = ("classification",)
    after_training = ("samples", "epochs")

    samples: int = option(200, "The features that are drawn for each class.", least=1)
    epochs: int = option(1, "The head's epochs on them.", least=0, tune=(1, 3, 10))

    def after_rounds(self, fed: Federation, shared: Weights) -> Weights:
        """Fit a Gaussian to each class's features, and train the head on draws from them."""
        uploads = fed.call(self.moments, fed.clients, shared).values()
        labels = sorted({label for upload in uploads for label in upload})
        gaussians = [
            pooled([upload[label] for upload in uploads if label in upload]) for label in labels
        ]

        def losses(head: nn.Module) -> Iterator[Tensor]:
            z = torch.cat([draw_gaussian(self.samples, *gaussian) for gaussian in gaussians])
            y = torch.tensor(labels).repeat_interleave(self.samples)
            for batch in shuffled_batches(len(y), fed.batch, self.epochs):
                yield fed.task.criterion(head(z[batch]), y[batch]).mean()

        sgd = partial(torch.optim.SGD, lr=fed.optimiser.lr)
        calibrated = fed.fit(Learner(shared.head()), losses, sgd, head=True)
        return shared | calibrated.weights

    async def moments(self, client: Client, shared: Weights) -> dict[int, Moments]:
        """Return the moments of the client's features for each class that it has."""
        features = await client.features(shared)
        labels = client.rows.labels
        moments = {}
        for label in labels.unique().tolist():
            z = features[labels == label]
            moments[label] = (len(z), z.mean(0), z.T.cov(correction=1 if len(z) > 1 else 0))
        return moments
