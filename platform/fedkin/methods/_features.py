"""Small pieces that several methods on features and logits share."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fedkin import RunError, Weights

TASKS = ("classification", "regression", "multilabel", "survival")
BANDWIDTHS = (10, 15, 20, 50)
PUBLISHED_RATE = 0.005
PUBLISHED_WIDTH = 512


def rescaled(published: float, lr: float, width: int = PUBLISHED_WIDTH) -> float:
    """Return the weight of a mean squared pull on features, lowered so that its steps are no larger than published.

    Such a pull moves each feature by lr · weight / width. The published weights are for PFLlib's rate and network.
    """
    for_rate = PUBLISHED_RATE / max(lr, PUBLISHED_RATE)
    for_width = min(1.0, width / PUBLISHED_WIDTH)
    return published * for_rate * for_width


def mmd(x: Tensor, y: Tensor) -> Tensor:
    """The squared maximum mean discrepancy of two batches of one length, under a sum of Gaussian kernels."""
    both = torch.cat([x, y])
    lengths = both.square().sum(1)
    squared = lengths[:, None] + lengths - 2 * both @ both.T
    kernel = (squared[..., None] / (-2 * torch.tensor(BANDWIDTHS))).exp().sum(2)
    return (
        kernel[: len(x), : len(x)].mean()
        + kernel[len(x) :, len(x) :].mean()
        - 2 * kernel[: len(x), len(x) :].mean()
    )


def divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(teacher ‖ student) of each row's logits. The teacher gets no gradient."""
    taught = teacher.detach().log_softmax(1)
    return (taught.exp() * (taught - student.log_softmax(1))).sum(1)


def shuffled(count: int, batch: int, epochs: int) -> Iterator[Tensor]:
    """Batches of positions, inside `Federation.fit`."""
    return (part for _ in range(epochs) for part in torch.randperm(count).split(batch))


def as_head_of(model: Weights, head: Weights) -> Weights:
    """A head under the names that another architecture has for it."""
    own = model.head()
    if [value.shape for value in own.values()] != [value.shape for value in head.values()]:
        raise RunError(
            f"The last layers of {model.layout.model} and {head.layout.model} have different shapes."
        )
    return Weights(dict(zip(own, head.values())), model.layout)


def head_rows(model: Weights) -> Tensor:
    """The last layer's matrix, with a row for each output."""
    return model[model.layout.layers[-1].kernels[0]].flatten(1)
