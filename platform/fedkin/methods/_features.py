"""Small pieces that several methods on features and logits share."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fedkin import RunError, Weights

TASKS = ("classification", "regression", "multilabel", "survival")
"""The tasks in which a row has one vector of features."""
BANDWIDTHS = (10, 15, 20, 50)
"""The variances of the Gaussian kernels in `mmd`."""
PUBLISHED_RATE = 0.005
PUBLISHED_WIDTH = 512


def rescaled(published: float, lr: float, width: int = PUBLISHED_WIDTH) -> float:
    """Lower the weight of a mean squared pull on features, so its steps are at most the published.

    Such a pull moves each feature by lr · weight / width. The published weights are for PFLlib's
    rate and network.

    Args:
        published: The weight that the paper gives.
        lr: This run's learning rate.
        width: This model's number of features.
    """
    for_rate = PUBLISHED_RATE / max(lr, PUBLISHED_RATE)
    for_width = min(1.0, width / PUBLISHED_WIDTH)
    return published * for_rate * for_width


def mmd(x: Tensor, y: Tensor) -> Tensor:
    """Return the squared maximum mean discrepancy of two batches of features, each [rows, width].

    The kernel is a sum of Gaussian kernels.
    """
    both = torch.cat([x, y])
    squared_lengths = both.square().sum(1)
    squared_distances = squared_lengths[:, None] + squared_lengths - 2 * both @ both.T
    kernel = (squared_distances[..., None] / (-2 * torch.tensor(BANDWIDTHS))).exp().sum(2)
    n = len(x)
    return kernel[:n, :n].mean() + kernel[n:, n:].mean() - 2 * kernel[:n, n:].mean()


def divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """Return each row's KL(teacher ‖ student), from logits. The teacher gets no gradient."""
    log_target = teacher.detach().log_softmax(1)
    return (log_target.exp() * (log_target - student.log_softmax(1))).sum(1)


def shuffled_batches(count: int, batch: int, epochs: int) -> Iterator[Tensor]:
    """Yield batches of positions below `count`. Use it inside `Federation.fit`, which seeds it."""
    for _ in range(epochs):
        yield from torch.randperm(count).split(batch)


def as_head_of(model: Weights, head: Weights) -> Weights:
    """Return `head` under the names that the architecture of `model` has for its last layer.

    Raises:
        RunError: If the two last layers have different shapes.
    """
    target = model.head()
    if [value.shape for value in target.values()] != [value.shape for value in head.values()]:
        raise RunError(
            f"The last layers of {model.layout.model} and {head.layout.model}"
            " have different shapes."
        )
    return Weights(dict(zip(target, head.values())), model.layout)


def head_rows(model: Weights) -> Tensor:
    """Return the last layer's matrix, [outputs, features]."""
    return model[model.layout.layers[-1].kernels[0]].flatten(1)
