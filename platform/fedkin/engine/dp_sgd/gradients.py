"""The gradient of each row or person, and their clipped sum."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedkin.core import trees
from fedkin.engine.requests import Batch

Loss = Callable[[Batch], Tensor]


class Outer(NamedTuple):
    """A dense layer's gradient for each row, which is never formed."""

    slopes: Tensor
    inputs: Tensor


Gradients = dict[str, Tensor | Outer]
"""[rows, ...] for each parameter."""


def row_by_row(
    module: nn.Module, wanted: dict[str, Tensor], loss: Loss, batch: Batch
) -> tuple[Gradients, Tensor]:
    losses, found = [], []
    for x, y in zip(batch.x.split(1), batch.y.split(1)):
        losses.append(loss(Batch(x, y)))
        found.append(
            torch.autograd.grad(losses[-1].sum(), list(wanted.values()), materialize_grads=True)
        )
    return dict(zip(wanted, map(torch.stack, zip(*found)))), torch.cat(losses).detach()


def of_person(
    wanted: dict[str, Tensor], loss: Loss, batches: list[Batch]
) -> tuple[Gradients, Tensor]:
    """Return the gradient of the mean loss over all of one person's rows, as that of a single row."""
    count = sum(len(batch.x) for batch in batches)
    totals = [torch.zeros_like(value) for value in wanted.values()]
    losses = []
    for batch in batches:
        losses.append(loss(batch))
        gradients = torch.autograd.grad(
            losses[-1].sum() / count, list(wanted.values()), materialize_grads=True
        )
        for total, gradient in zip(totals, gradients):
            total += gradient
    return {key: total[None] for key, total in zip(wanted, totals)}, torch.cat(losses).detach()


def _of_layer(layer: Any, x: Tensor, slopes: Tensor) -> Gradients:
    if type(layer) is nn.Linear and x.dim() == 2:
        return {"weight": Outer(slopes, x), "bias": slopes}
    if type(layer) is nn.Conv2d and (layer.groups, layer.padding_mode, type(layer.padding)) == (
        1,
        "zeros",
        tuple,
    ):
        patches = F.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride)  # type: ignore[arg-type]
        return {
            "weight": (slopes.flatten(2) @ patches.mT).view(-1, *layer.weight.shape),
            "bias": slopes.sum((2, 3)),
        }

    def product(own: dict[str, Tensor], row: Tensor, slope: Tensor) -> Tensor:
        return (torch.func.functional_call(layer, own, row[None]) * slope).sum()

    own = {name: value.detach() for name, value in layer.named_parameters(recurse=False)}
    return torch.vmap(torch.func.grad(product), (None, 0, 0))(own, x, slopes)


def by_layer(
    module: nn.Module, wanted: dict[str, Tensor], loss: Loss, batch: Batch
) -> tuple[Gradients, Tensor]:
    calls: dict[str, tuple[nn.Module, Tensor, Tensor]] = {}

    def record(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if name in calls or len(inputs) != 1:
            raise ValueError("a layer is applied twice, or to several inputs")
        if len(inputs[0]) != len(batch.x):
            raise ValueError("a layer's input does not have one entry for each row")
        calls[name] = layer, inputs[0].detach(), output
        return output.clone()  # the next layer may work in place

    with ExitStack() as hooks:
        for name in {key.rpartition(".")[0] for key in wanted}:
            hooks.enter_context(
                module.get_submodule(name).register_forward_hook(partial(record, name))
            )
        losses = loss(batch)
    slopes, found = (
        torch.autograd.grad(losses.sum(), [output for *_, output in calls.values()]),
        Gradients(),
    )
    for (name, (layer, x, _)), slope in zip(calls.items(), slopes):
        found |= {
            f"{name}.{key}".lstrip("."): value for key, value in _of_layer(layer, x, slope).items()
        }
    return {key: found[key] for key in wanted}, losses.detach()


def formed(gradients: Gradients) -> dict[str, Tensor]:
    return {
        k: x.slopes[:, :, None] * x.inputs[:, None] if isinstance(x, Outer) else x
        for k, x in gradients.items()
    }


def _squares(own: Tensor | Outer) -> Tensor:
    if isinstance(own, Outer):
        return _squares(own.slopes) * _squares(own.inputs)
    return torch.linalg.vecdot(flat := own.reshape(len(own), -1), flat)


def add_clipped(gradients: Gradients, clip: float, sums: dict[str, Tensor]) -> None:
    """A row whose gradient is not finite adds nothing."""
    norms = torch.stack(list(map(_squares, gradients.values()))).sum(0).sqrt()
    factors = clip / norms.clamp_min(clip)
    if not (fine := norms.isfinite()).all():
        factors, gradients = factors[fine], trees.map_tensors(lambda value: value[fine], gradients)
    for key, own in gradients.items():
        if isinstance(own, Outer):
            sums[key].addmm_(own.slopes.T * factors.to(own.slopes), own.inputs)
        else:
            sums[key] += torch.tensordot(factors.to(own), own, 1)
