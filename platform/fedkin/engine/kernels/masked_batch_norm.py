"""BatchNorm for a stack with short batches, in as many operations for any number of clients."""

from collections.abc import Sequence

import torch
from torch import Tensor


def masked_batch_norm(
    x: Tensor, tensors: Sequence[Tensor | None], lengths: Tensor, momentum: float, eps: float
) -> Tensor:
    """Apply BatchNorm in training, and update its running statistics in place.

    Padding stays out of the statistics. A client with one row uses its running statistics instead.

    Args:
        x: The values in MAPS, [rows, clients × channels, ...].
        tensors: The running mean and variance, the weight and the bias, each [clients × channels].
        lengths: The number of each client's real rows, [clients].
        momentum: The batch's share in the new running statistics.
        eps: What is added to the variance.
    """
    running_mean, running_variance, weight, bias = tensors
    values = x.movedim(1, -1).reshape(len(x), -1, x.shape[1]).float()  # [rows, pixels, channels]
    rows = lengths[:, None].expand(-1, x.shape[1] // len(lengths)).flatten()
    is_real = (torch.arange(len(x), device=x.device)[:, None] < rows)[:, None]
    count = rows * values.shape[1]

    mean = values.where(is_real, 0).sum((0, 1)) / count
    variance = (values - mean).where(is_real, 0).square().sum((0, 1)) / count
    if running_mean is not None and running_variance is not None:
        by_batch = rows > 1
        unbiased = variance.detach() * count / (count - 1).clamp_min(1)
        mean_before = running_mean.clone()
        variance_before = running_variance.clone()
        share = by_batch * momentum
        running_mean.lerp_(mean.detach(), share)
        running_variance.lerp_(unbiased, share)
        mean = mean.where(by_batch, mean_before)
        variance = variance.where(by_batch, variance_before)

    scale = (variance + eps).rsqrt()
    if weight is not None:
        scale = scale * weight
    y = (values - mean) * scale if bias is None else torch.addcmul(bias, values - mean, scale)
    return y.to(x.dtype).view(len(x), *x.shape[2:], -1).movedim(-1, 1)
