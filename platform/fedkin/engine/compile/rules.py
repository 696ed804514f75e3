"""How each ATen operation runs on a stack of clients.

A stacked value has one of two forms:

- ROWS is [clients, *one client's shape].
- MAPS is [rows, clients × channels, ...] in channels-last memory. In this form, the convolutions of
  all clients are one grouped convolution.

A rule takes the `StackStep`, and then the operation's own arguments in ATen's order. Its first
tensor and its result have the form that its docstring names, and all other tensors are in ROWS.
An operation that has no rule here runs under vmap.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedkin.core.devices import move
from fedkin.engine.kernels import conv_pool, masks, patches, recurrence, spectral, winograd
from fedkin.engine.kernels.attention import attend
from fedkin.engine.kernels.batch_norm import UNLIMITED, normalise
from fedkin.engine.kernels.dense import Dense, PerClientProduct, product
from fedkin.engine.kernels.layer_norm import stacked_layer_norm
from fedkin.engine.kernels.masked_batch_norm import masked_batch_norm
from fedkin.engine.keyed_masks import KeyedMasks
from fedkin.engine.torch_internals import safe_softmax

CONV2D = torch.ops.aten.conv2d.default


@dataclass
class StackStep:
    """The clients that take part in one step of a stack."""

    lengths: Sequence[int]
    """The number of each client's rows that are real. The rest are padding."""
    batch: int
    """The number of rows that each client has, with the padding."""
    generators: list[torch.Generator] = field(default_factory=list)
    """Each client's generator for its dropout masks, on a CPU."""
    masks: KeyedMasks | None = None
    """What draws the dropout masks of all clients at once, on any other device."""

    @property
    def width(self) -> int:
        """The number of clients."""
        return len(self.lengths)

    def lengths_on(self, device: torch.device) -> Tensor:
        """Return `lengths` as a tensor, [clients]."""
        return _as_tensor(tuple(self.lengths), device)


@lru_cache(4)
def _as_tensor(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    return move(torch.tensor(numbers), device)


def to_maps(x: Tensor) -> Tensor:
    """Convert a value [clients, rows, channels, ...] from ROWS to MAPS."""
    if x.dim() == 3:
        return x.transpose(0, 1).flatten(1)
    return x.movedim((0, 2), (-2, -1)).flatten(-2).contiguous().movedim(-1, 1)


def to_rows(x: Tensor, width: int) -> Tensor:
    """Convert a value of `width` clients from MAPS to ROWS."""
    return x.unflatten(1, (width, -1)).transpose(0, 1)


def _flat(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.flatten()


# Dense layers and embeddings


def linear(step: StackStep, x: Tensor, weight: Tensor | Dense, bias: Tensor | None) -> Tensor:
    """Apply each client's dense layer, in ROWS."""
    rows = x if x.dim() == 3 else x.reshape(step.width, -1, x.shape[-1])
    rows = rows.contiguous()
    if isinstance(weight, Dense):
        y = weight(rows, bias)
    elif step.width == 1 and not torch.is_grad_enabled():
        y = product(rows, weight[0])
        if bias is not None:
            y.add_(bias)
    else:
        y = PerClientProduct.apply(rows, weight)
        if bias is not None:
            y.add_(bias.unsqueeze(1))
    return y if x.dim() == 3 else y.view(*x.shape[:-1], -1)


def flatten(_step: StackStep, x: Tensor, start: int, end: int) -> Tensor:
    """Flatten some of each client's axes, in ROWS."""
    return x.flatten(_behind_clients(start), _behind_clients(end))


def _behind_clients(axis: int) -> int:
    return axis + 1 if axis >= 0 else axis


def embedding(
    step: StackStep, weight: Tensor | Dense, ids: Tensor, padding: int, _scale: bool, _sparse: bool
) -> Tensor:
    """Look ids up in each client's embedding, in ROWS."""
    entries = (weight.weight if isinstance(weight, Dense) else weight).shape[1]
    clients = torch.arange(step.width, device=ids.device).view(-1, *[1] * (ids.dim() - 1))
    # An id that is out of range must fail, and not read the next client's table.
    in_range = (ids >= 0) & (ids < entries)
    positions = torch.where(in_range, ids + clients * entries, -1)
    if isinstance(weight, Dense):
        y = weight(positions, None)
    else:
        y = F.embedding(positions, weight.flatten(0, 1))
    if padding < 0:
        return y
    return torch.where((ids == padding).unsqueeze(-1), y.detach(), y)


# Convolutions


def convolution(operation: Callable[..., Tensor], groups_index: int) -> Callable[..., Tensor]:
    """Return the rule for one kind of convolution, in MAPS.

    Args:
        operation: The ATen convolution.
        groups_index: The index of `groups` among the options that follow its bias.
    """

    def rule(
        step: StackStep, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
    ) -> Tensor:
        if operation == CONV2D:
            y = _conv2d_by_products(x, weight, bias, *options)
            if y is not None:
                return y
        grouped_options = list(options)
        grouped_options[groups_index] *= step.width
        weight = weight.flatten(0, 1)
        if x.dim() == 4 and x.shape[1] == 1:  # One channel leaves the layout ambiguous.
            weight = weight.to(memory_format=torch.channels_last)
        return operation(x, weight, _flat(bias), *grouped_options)

    return rule


def _conv2d_by_products(
    x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor | None:
    """Return a conv2d computed as matrix products, or None if the sizes say that it is slower."""
    stride, padding, dilation, groups = options
    if spectral.pays(x, weight, *options):
        return spectral.convolution(x, weight, bias, padding)
    side = winograd.best_side(x, weight, *options)
    if side:
        return winograd.convolution(x, weight, bias, padding, side)
    if patches.pays(x, weight, groups):
        return patches.convolution(x, weight, bias, stride, padding, dilation)
    return None


def pooled_convolution(
    step: StackStep, *arguments: Any, pool: Sequence[Any], shape: Sequence[int]
) -> Tensor:
    """Apply a conv2d together with the max-pooling that follows it, in MAPS.

    Args:
        step: The stack's step.
        *arguments: The arguments of conv2d.
        pool: The options of max_pool2d.
        shape: The height and width of the pooled maps.
    """
    convolve = partial(convolution(CONV2D, groups_index=3), step, *arguments)
    return conv_pool.pooled_convolution(convolve, *arguments, pool=pool, shape=shape)


def concatenate_channels(step: StackStep, parts: list[Tensor], _dim: int) -> Tensor:
    """Join each client's channels of several values, all in MAPS."""
    by_client = [part.movedim(1, -1).unflatten(-1, (step.width, -1)) for part in parts]
    return torch.cat(by_client, -1).flatten(-2).movedim(-1, 1)


# Normalisation


def batch_norm(
    step: StackStep,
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
    """Apply BatchNorm in MAPS, and then the ReLU or other clamp that has these `limits`."""
    tensors = (_flat(running_mean), _flat(running_var), _flat(weight), _flat(bias))
    if training:
        y = normalise(x, tensors, step.lengths, eps, momentum, limits)
        if y is not None:
            return y

    if not training or min(step.lengths) == step.batch > 1:
        y = F.batch_norm(x, *tensors, training, momentum, eps)
    elif x.is_cpu:
        y = _ragged_batch_norm(step, x, tensors, momentum, eps)
    else:
        y = masked_batch_norm(x, tensors, step.lengths_on(x.device), momentum, eps)

    if limits == UNLIMITED:
        return y
    if limits == (0, math.inf):
        return y.relu()
    return F.hardtanh(y, *limits)


def _ragged_batch_norm(
    step: StackStep, x: Tensor, tensors: Sequence[Tensor | None], momentum: float, eps: float
) -> Tensor:
    """Apply BatchNorm in training, once for each run of clients with equally many real rows.

    Padding stays out of the statistics. A client with one row uses its running statistics instead.
    """
    lengths = []
    channels = []
    for length, clients in groupby(step.lengths):
        lengths.append(length)
        channels.append(len(list(clients)) * x.shape[1] // step.width)

    parts = []
    start = 0
    for length, maps in zip(lengths, x.split(channels, 1)):
        end = start + maps.shape[1]
        mean, variance, weight, bias = (
            None if tensor is None else tensor[start:end] for tensor in tensors
        )
        real = maps[:length].movedim(1, -1).contiguous().movedim(-1, 1)
        by_batch = length > 1 or mean is None
        y = F.batch_norm(real, mean, variance, weight, bias, by_batch, momentum, eps).movedim(1, -1)
        if length != len(x):
            padding = y[:1].detach().expand(len(x) - length, *y.shape[1:])
            y = torch.cat([y, padding])
        parts.append(y)
        start = end
    joined = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
    return joined.movedim(-1, 1)


def count_batch(step: StackStep, counter: Tensor, amount: int, _alpha: int) -> Tensor:
    """Count a batch in BatchNorm's counter, in place. A batch of one row does not count."""
    if 1 in step.lengths:
        return counter.add_(step.lengths_on(counter.device) > 1, alpha=amount)
    return counter.add_(amount)


def group_norm(
    step: StackStep, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, _cudnn: bool
) -> Tensor:
    """Apply each client's GroupNorm, in MAPS."""
    return F.group_norm(x.contiguous(), groups * step.width, _flat(weight), _flat(bias), eps)


def layer_norm(
    _step: StackStep, x: Tensor, _shape: Any, weight: Tensor, bias: Tensor, eps: float, _cudnn: bool
) -> Tensor:
    """Apply each client's LayerNorm, in ROWS."""
    return stacked_layer_norm(x, weight, bias, eps)


# Dropout, and the layers that contain it


def dropout(
    step: StackStep,
    x: Tensor,
    p: float,
    *,
    row_axis: int | None,
    layout: tuple[Sequence[int], Sequence[int]] | None = None,
) -> Tensor:
    """Apply dropout in ROWS, with the masks that each client would draw on the eager path.

    Args:
        step: The stack's step, which has the clients' generators.
        x: The values.
        p: The probability that a value is dropped.
        row_axis: The axis of one client's mask that counts the rows, if it has one.
        layout: The shape of one client's mask, and the order of its axes in memory, which is the
            order in which torch fills it. By default it is contiguous, and shaped like the values.
    """
    shape, order = layout or (x.shape[1:], range(x.dim() - 1))
    return x * _dropout_masks(step, x, shape, order, p, row_axis)


def _dropout_masks(
    step: StackStep,
    like: Tensor,
    shape: Sequence[int],
    order: Sequence[int],
    p: float,
    row_axis: int | None,
) -> Tensor:
    """Return scaled masks [clients, *shape]. Each client draws only for its real rows."""
    if step.masks:
        return step.masks.draw(shape, 1 - p).to(like.dtype).div_(1 - p or 1)
    width = len(like)
    stacked_order = (0, *(axis + 1 for axis in order))
    stacked = torch.empty_permuted(
        (width, *shape), stacked_order, device=like.device, dtype=like.dtype
    )
    by_client = stacked if shape else stacked[:, None]
    for mask, length, generator in zip(
        by_client, step.lengths, step.generators[:width], strict=True
    ):
        real = len(mask) if row_axis is None else shape[row_axis] // step.batch * length
        masks.fill(mask, 1 - p, generator, row_axis or 0, real)
    return stacked


def attention(
    step: StackStep,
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
    """Apply scaled dot-product attention, in ROWS. `row_axis` is that of its dropout mask."""
    scores_shape = (*query.shape[1:-1], key.shape[-2])
    if scale is None:
        scale = query.shape[-1] ** -0.5
    if causal:
        mask = torch.ones(1, *scores_shape[-2:], dtype=torch.bool, device=query.device).tril()
    if mask is not None:
        mask = _additive_mask(mask, query)
    dropout_mask = None
    if p:
        order = range(len(scores_shape))
        dropout_mask = _dropout_masks(step, query, scores_shape, order, p, row_axis)

    y = attend(query, key, value, mask, dropout_mask, scale)
    if y is not None:
        return y

    scores = query * scale @ key.mT
    if mask is not None:
        scores = scores + mask
    probabilities = safe_softmax(scores, -1)
    if dropout_mask is not None:
        probabilities = probabilities * dropout_mask
    return probabilities @ value


def _additive_mask(mask: Tensor, query: Tensor) -> Tensor:
    """Return an attention mask as numbers to add to the scores, with as many axes as they have."""
    missing_axes = [1] * (query.dim() - mask.dim())
    mask = mask.reshape(len(mask), *missing_axes, *mask.shape[1:])
    if mask.dtype == torch.bool:
        return torch.where(mask, 0, -torch.inf).to(query.dtype)
    return mask


def recurrent(
    step: StackStep,
    x: Tensor,
    initial: Tensor | list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    depth: int,
    p: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    cell: str,
    row_axis: int | None,
) -> tuple[Tensor, ...]:
    """Apply an LSTM, a GRU or a plain RNN in ROWS, and return its outputs and its final states.

    `cell` is the operation's name, and `row_axis` is that of the dropout masks between its levels.
    """
    initial_states = [initial] if isinstance(initial, Tensor) else initial
    directions = 2 if bidirectional else 1
    layers = _recurrent_layers(weights, depth * directions, has_biases)
    if batch_first:
        x = x.transpose(1, 2)

    final_states = []
    for level in range(depth):
        if level > 0 and training and p:
            x = dropout(step, x, p, row_axis=row_axis)
        outputs = []
        for direction in range(directions):
            index = level * directions + direction
            is_reversed = direction == 1
            sequence = x.flip(1) if is_reversed else x
            states = [state[:, index] for state in initial_states]
            y, final = recurrence.run(cell, sequence, states, layers[index])
            outputs.append(y.flip(1) if is_reversed else y)
            final_states.append(final)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]

    if batch_first:
        x = x.transpose(1, 2)
    return x, *(torch.stack(states, 1) for states in zip(*final_states))


def _recurrent_layers(
    weights: list[Tensor], count: int, has_biases: bool
) -> list[recurrence.RecurrentLayer]:
    """Split torch's flat list of weights into those of each level and direction."""
    size = len(weights) // count
    layers = []
    for start in range(0, len(weights), size):
        tensors: list[Any] = weights[start : start + size]
        if not has_biases:
            tensors[2:2] = [None, None]
        layers.append(recurrence.RecurrentLayer(*tensors))
    return layers
