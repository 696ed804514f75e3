"""The gradient of each row or person, and the sum of those gradients after clipping."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedkin.core import trees
from fedkin.engine.requests import Batch

RowLoss = Callable[[Batch], Tensor]
"""A function that runs the model on a batch, and gives the loss of each row."""


class OuterProduct(NamedTuple):
    """A dense layer's gradient for each row, kept as the two factors of an outer product."""

    output_gradients: Tensor
    """[rows, outputs]"""
    inputs: Tensor
    """[rows, inputs]"""


Gradients = dict[str, Tensor | OuterProduct]
"""Each parameter's gradient for each row, [rows, *the parameter's shape]."""


class _LayerCall(NamedTuple):
    layer: nn.Module
    x: Tensor
    output: Tensor


def row_by_row(
    module: nn.Module, parameters: dict[str, Tensor], loss: RowLoss, batch: Batch
) -> tuple[Gradients, Tensor]:
    """Return each row's gradients and loss, from one pass for each row.

    This is the oracle for `by_layer`, and takes the same arguments.
    """
    losses = []
    gradients_by_row = []
    for x, y in zip(batch.x.split(1), batch.y.split(1)):
        row_loss = loss(Batch(x, y))
        losses.append(row_loss)
        gradients_by_row.append(_gradients_of(row_loss.sum(), parameters))
    stacked = [torch.stack(gradients) for gradients in zip(*gradients_by_row)]
    return dict(zip(parameters, stacked)), torch.cat(losses).detach()


def of_person(
    parameters: dict[str, Tensor], loss: RowLoss, batches: list[Batch]
) -> tuple[Gradients, Tensor]:
    """Return the gradients of the mean loss over all of one person's rows, and each row's loss.

    The gradients are shaped as those of a single row, [1, ...].
    """
    count = sum(len(batch.x) for batch in batches)
    totals = [torch.zeros_like(value) for value in parameters.values()]
    losses = []
    for batch in batches:
        batch_losses = loss(batch)
        losses.append(batch_losses)
        for total, gradient in zip(totals, _gradients_of(batch_losses.sum() / count, parameters)):
            total += gradient
    return {key: total[None] for key, total in zip(parameters, totals)}, torch.cat(losses).detach()


def _gradients_of(loss: Tensor, parameters: dict[str, Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)


def by_layer(
    module: nn.Module, parameters: dict[str, Tensor], loss: RowLoss, batch: Batch
) -> tuple[Gradients, Tensor]:
    """Return each row's gradients and loss, from one pass over the whole batch.

    Args:
        module: The model, which must keep rows apart.
        parameters: Those of its parameters that take a gradient, by name.
        loss: The function that runs the model.
        batch: The rows.

    Raises:
        ValueError: If a layer is not applied exactly once, to one entry for each row.
    """
    calls: dict[str, _LayerCall] = {}

    def record(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if name in calls or len(inputs) != 1:
            raise ValueError("a layer is applied twice, or to several inputs")
        if len(inputs[0]) != len(batch.x):
            raise ValueError("a layer's input does not have one entry for each row")
        calls[name] = _LayerCall(layer, inputs[0].detach(), output)
        return output.clone()  # The next layer may work in place.

    with ExitStack() as hooks:
        for name in {key.rpartition(".")[0] for key in parameters}:
            layer = module.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        losses = loss(batch)

    output_gradients = torch.autograd.grad(losses.sum(), [call.output for call in calls.values()])
    gradients: Gradients = {}
    for (name, call), output_gradient in zip(calls.items(), output_gradients):
        for key, value in _layer_gradients(call.layer, call.x, output_gradient).items():
            gradients[f"{name}.{key}".lstrip(".")] = value
    return {key: gradients[key] for key in parameters}, losses.detach()


def _layer_gradients(layer: Any, x: Tensor, output_gradients: Tensor) -> Gradients:
    """Return each row's gradients for one layer, from its input and the gradient at its output."""
    if type(layer) is nn.Linear and x.dim() == 2:
        return {"weight": OuterProduct(output_gradients, x), "bias": output_gradients}
    if _is_plain_convolution(layer):
        patches = F.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride)
        return {
            "weight": (output_gradients.flatten(2) @ patches.mT).view(-1, *layer.weight.shape),
            "bias": output_gradients.sum((2, 3)),
        }

    def inner_product(weights: dict[str, Tensor], row: Tensor, output_gradient: Tensor) -> Tensor:
        return (torch.func.functional_call(layer, weights, row[None]) * output_gradient).sum()

    weights = {name: value.detach() for name, value in layer.named_parameters(recurse=False)}
    for_each_row = torch.vmap(torch.func.grad(inner_product), in_dims=(None, 0, 0))
    return for_each_row(weights, x, output_gradients)


def _is_plain_convolution(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and layer.groups == 1
        and layer.padding_mode == "zeros"
        and type(layer.padding) is tuple
    )


def multiplied_out(gradients: Gradients) -> dict[str, Tensor]:
    """Return the gradients with every outer product multiplied out."""
    tensors = {}
    for key, gradient in gradients.items():
        if isinstance(gradient, OuterProduct):
            tensors[key] = gradient.output_gradients[:, :, None] * gradient.inputs[:, None]
        else:
            tensors[key] = gradient
    return tensors


def _squared_norms(gradient: Tensor | OuterProduct) -> Tensor:
    if isinstance(gradient, OuterProduct):
        return _squared_norms(gradient.output_gradients) * _squared_norms(gradient.inputs)
    flat = gradient.reshape(len(gradient), -1)
    return torch.linalg.vecdot(flat, flat)


def add_clipped(gradients: Gradients, clip: float, sums: dict[str, Tensor]) -> None:
    """Clip each row's whole gradient to the norm `clip`, and add it to `sums` in place.

    A row whose gradient is not finite adds nothing.
    """
    norms = torch.stack([_squared_norms(value) for value in gradients.values()]).sum(0).sqrt()
    factors = clip / norms.clamp_min(clip)
    finite = norms.isfinite()
    if not finite.is_cpu:  # Reading whether all are finite would wait for the device.
        factors = factors.where(finite, 0)
        gradients = trees.map_tensors(lambda value: value.nan_to_num(0, 0, 0), gradients)
    elif not finite.all():
        factors = factors[finite]
        gradients = trees.map_tensors(lambda value: value[finite], gradients)
    for key, gradient in gradients.items():
        if isinstance(gradient, OuterProduct):
            output_gradients, inputs = gradient
            sums[key].addmm_(output_gradients.T * factors.to(output_gradients), inputs)
        else:
            sums[key] += torch.tensordot(factors.to(gradient), gradient, 1)
