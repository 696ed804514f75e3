"""How each ATen operation runs on a stack of clients.

A stacked value has one of two forms. ROWS is [clients, *one client's shape]. MAPS is [rows, clients × channels, ...]
in channels-last memory, where a convolution of all clients is one grouped convolution. A rule takes the `Pass` and the
operation's own arguments. What has no rule here runs under `torch.vmap`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedkin.engine.kernels import conv_pool, masks, patches, recurrence, spectral, winograd
from fedkin.engine.kernels.attention import attend
from fedkin.engine.kernels.batch_norm import UNLIMITED, normalise
from fedkin.engine.kernels.dense import Dense, OwnProduct, product
from fedkin.engine.kernels.layer_norm import layer_norm as own_layer_norm


@dataclass
class Pass:
    """The clients of one step: how many of its `batch` rows are real for each, and each one's random stream."""

    lengths: Sequence[int]
    batch: int
    generators: list[torch.Generator] = field(default_factory=list)

    @property
    def width(self) -> int:
        return len(self.lengths)


def to_maps(x: Tensor) -> Tensor:
    if x.dim() == 3:
        return x.transpose(0, 1).flatten(1)
    return x.movedim((0, 2), (-2, -1)).flatten(-2).contiguous().movedim(-1, 1)


def to_rows(x: Tensor, width: int) -> Tensor:
    return x.unflatten(1, (width, -1)).transpose(0, 1)


def _flat(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.flatten()


def linear(step: Pass, x: Tensor, weight: Tensor | Dense, bias: Tensor | None) -> Tensor:
    rows = (x if x.dim() == 3 else x.reshape(step.width, -1, x.shape[-1])).contiguous()
    if isinstance(weight, Dense):
        y = weight(rows, bias)
    elif step.width == 1 and not torch.is_grad_enabled():
        y = product(rows, weight[0]) if bias is None else product(rows, weight[0]).add_(bias)
    else:
        y = OwnProduct.apply(rows, weight)
        y = y if bias is None else y.add_(bias.unsqueeze(1))
    return y if x.dim() == 3 else y.view(*x.shape[:-1], -1)


def _by_products(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor | None:
    """A conv2d as matrix products, where the sizes say that this is faster."""
    _, padding, _, groups = options
    if spectral.pays(x, weight, *options):
        return spectral.convolution(x, weight, bias, padding)
    if side := winograd.best_side(x, weight, *options):
        return winograd.convolution(x, weight, bias, padding, side)
    return (
        patches.convolution(x, weight, bias, *options[:3])
        if patches.pays(x, weight, groups)
        else None
    )


def convolution(operation: Callable[..., Tensor], groups_at: int) -> Callable[..., Tensor]:
    def rule(step: Pass, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        if (
            operation == torch.ops.aten.conv2d.default
            and (y := _by_products(x, weight, bias, *rest)) is not None
        ):
            return y
        options = list(rest)
        options[groups_at] *= step.width
        weight = weight.flatten(0, 1)
        if x.dim() == 4 and x.shape[1] == 1:
            weight = weight.to(
                memory_format=torch.channels_last
            )  # one channel leaves the layout ambiguous
        return operation(x, weight, _flat(bias), *options)

    return rule


def pooled_convolution(
    step: Pass, *given: Any, pool: Sequence[Any], shape: Sequence[int]
) -> Tensor:
    alone = partial(convolution(torch.ops.aten.conv2d.default, 3), step, *given)
    return conv_pool.pooled_convolution(alone, *given, pool=pool, shape=shape)


def batch_norm(
    step: Pass,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    _cudnn: bool,
    *,
    limits: tuple[float, float] = UNLIMITED,
) -> Tensor:
    """`limits` are those of a ReLU or another clamp that follows."""
    tensors = list(map(_flat, (running_mean, running_var, weight, bias)))
    y = normalise(x, tensors, step.lengths, eps, momentum, limits) if training else None
    if y is not None:
        return y
    y = _batch_norm(step, x, tensors, training, momentum, eps)
    return (
        y
        if limits == UNLIMITED
        else y.relu()
        if limits == (0, math.inf)
        else F.hardtanh(y, *limits)
    )


def _batch_norm(
    step: Pass, x: Tensor, tensors: list[Tensor | None], training: bool, momentum: float, eps: float
) -> Tensor:
    """Masked rows stay out of the statistics. A client with one row uses its running statistics instead."""
    if not training or min(step.lengths) == step.batch > 1:
        return F.batch_norm(
            x, tensors[0], tensors[1], tensors[2], tensors[3], training, momentum, eps
        )
    runs = [
        (length, len(list(same)) * x.shape[1] // step.width)
        for length, same in groupby(step.lengths)
    ]
    parts, start = [], 0
    for (length, channels), maps in zip(runs, x.split([channels for _, channels in runs], 1)):
        mean, var, scale, shift = (
            None if whole is None else whole[start : start + channels] for whole in tensors
        )
        real = maps[:length].movedim(1, -1).contiguous().movedim(-1, 1)
        y = F.batch_norm(
            real, mean, var, scale, shift, length > 1 or mean is None, momentum, eps
        ).movedim(1, -1)
        parts.append(
            y
            if length == len(x)
            else torch.cat([y, y[:1].detach().expand(len(x) - length, *y.shape[1:])])
        )
        start += channels
    return (torch.cat(parts, -1) if len(parts) > 1 else parts[0]).movedim(-1, 1)


def count_batch(step: Pass, counter: Tensor, amount: int, _alpha: int) -> Tensor:
    for slot, length in enumerate(step.lengths):
        if length == 1:
            counter[slot].sub_(amount)
    return counter.add_(amount)


def group_norm(
    step: Pass, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, _cudnn: bool
) -> Tensor:
    return F.group_norm(x.contiguous(), groups * step.width, _flat(weight), _flat(bias), eps)


def layer_norm(
    _step: Pass, x: Tensor, _shape: Any, weight: Tensor, bias: Tensor, eps: float, _cudnn: bool
) -> Tensor:
    return own_layer_norm(x, weight, bias, eps)


def concatenate_channels(step: Pass, parts: list[Tensor], _dim: int) -> Tensor:
    apart = [part.movedim(1, -1).unflatten(-1, (step.width, -1)) for part in parts]
    return torch.cat(apart, -1).flatten(-2).movedim(-1, 1)


def flatten(_step: Pass, x: Tensor, start: int, end: int) -> Tensor:
    return x.flatten(start + (start >= 0), end + (end >= 0))


def embedding(
    step: Pass, weight: Tensor | Dense, ids: Tensor, padding: int, _scale: bool, _sparse: bool
) -> Tensor:
    entries = (weight.weight if isinstance(weight, Dense) else weight).shape[1]
    offsets = torch.arange(step.width, device=ids.device).view(-1, *[1] * (ids.dim() - 1)) * entries
    known = (ids >= 0) & (
        ids < entries
    )  # any other must fail, and not read the next client's table
    places = torch.where(known, ids + offsets, -1)
    y = (
        weight(places, None)
        if isinstance(weight, Dense)
        else F.embedding(places, weight.flatten(0, 1))
    )
    return y if padding < 0 else torch.where((ids == padding).unsqueeze(-1), y.detach(), y)


def _noise(
    step: Pass, like: Tensor, shape: Sequence[int], order: Sequence[int], p: float, axis: int | None
) -> Tensor:
    """Each client draws from its own generator, for its real rows alone, as it would on the eager path."""
    noise = torch.empty_permuted(
        (len(like), *shape), (0, *(i + 1 for i in order)), device=like.device, dtype=like.dtype
    )
    for mine, length, generator in zip(
        noise if shape else noise[:, None], step.lengths, step.generators[: len(like)], strict=True
    ):
        real = len(mine) if axis is None else shape[axis] // step.batch * length
        masks.fill(mine, 1 - p, generator, axis or 0, real)
    return noise


def dropout(
    step: Pass, x: Tensor, p: float, *, row_axis: int | None, mask: tuple[Any, Any] | None = None
) -> Tensor:
    """torch fills a mask in memory order, so `mask` gives its shape and the order of its axes in memory."""
    shape, order = mask or (x.shape[1:], range(x.dim() - 1))
    return x * _noise(step, x, shape, order, p, row_axis)


def attention(
    step: Pass,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    causal: bool,
    scale: float | None,
    _grouped: bool,
    *,
    row_axis: int | None,
) -> Tensor:
    shape, scale = (
        (*query.shape[1:-1], key.shape[-2]),
        query.shape[-1] ** -0.5 if scale is None else scale,
    )
    if causal:
        mask = torch.ones(1, *shape[-2:], dtype=torch.bool, device=query.device).tril()
    if mask is not None:
        mask = mask.reshape(len(mask), *[1] * (query.dim() - mask.dim()), *mask.shape[1:])
        mask = (
            torch.where(mask, 0, -torch.inf).to(query.dtype) if mask.dtype == torch.bool else mask
        )
    noise = _noise(step, query, shape, range(len(shape)), p, row_axis) if p else None
    if (y := attend(query, key, value, mask, noise, scale)) is not None:
        return y
    scores = query * scale @ key.mT
    shares = torch.ops.aten._safe_softmax(scores if mask is None else scores + mask, -1)
    return (shares if noise is None else shares * noise) @ value


def recurrent(
    step: Pass,
    x: Tensor,
    start: Tensor | list[Tensor],
    weights: list[Tensor],
    biased: bool,
    depth: int,
    p: float,
    training: bool,
    both_ways: bool,
    batch_first: bool,
    *,
    cell: str,
    row_axis: int | None,
) -> tuple[Tensor, ...]:
    starts, ways, ends = [start] if isinstance(start, Tensor) else start, 1 + both_ways, []
    x, count = x.transpose(1, 2) if batch_first else x, len(weights) // (depth * ways)
    for level in range(depth):
        x, outputs = dropout(step, x, p, row_axis=row_axis) if level and training and p else x, []
        for way, place in enumerate(range(level * ways, (level + 1) * ways)):
            own: list[Any] = weights[place * count : (place + 1) * count]
            layer = recurrence.RecurrentLayer(
                *(own if biased else [*own[:2], None, None, *own[2:]])
            )
            y, end = recurrence.run(
                cell, x.flip(1) if way else x, [state[:, place] for state in starts], layer
            )
            outputs.append(y.flip(1) if way else y)
            ends.append(end)
        x = torch.cat(outputs, -1) if both_ways else outputs[0]
    return x.transpose(1, 2) if batch_first else x, *(
        torch.stack(states, 1) for states in zip(*ends)
    )
