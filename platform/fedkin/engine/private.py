"""DP-SGD: Poisson batches, each row's gradient clipped as a whole, and noise on their sum.

The oracle takes the rows one at a time, so no model can mix them. The quick way makes one pass for the batch, and works
each layer's share out from its input and its output's gradient. It serves a model only once it has matched the oracle.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedkin.core import trees
from fedkin.core.seeding import default_generator, rng, seed_of, seeded
from fedkin.core.weights import Weights
from fedkin.engine.batch_order import BatchOrder
from fedkin.engine.descent import Descent
from fedkin.engine.one_client import OneClient
from fedkin.engine.requests import Batch, Train, Trained
from fedkin.engine.workspace import Workspace
from fedkin.modules.handling import set_mode, tensors_of

TOLERANCE, SAMPLE_ROWS = 2e-3, 4
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
Loss = Callable[[Batch], Tensor]


class Outer(NamedTuple):
    """A dense layer's gradient for each row, which is never formed."""

    slopes: Tensor
    inputs: Tensor


Gradients = dict[str, Tensor | Outer]
"""[rows, ...] for each parameter."""


def row_by_row(module: nn.Module, wanted: dict[str, Tensor], loss: Loss, batch: Batch) -> tuple[Gradients, Tensor]:
    losses, found = [], []
    for x, y in zip(batch.x.split(1), batch.y.split(1)):
        losses.append(loss(Batch(x, y)))
        found.append(torch.autograd.grad(losses[-1].sum(), list(wanted.values()), materialize_grads=True))
    return dict(zip(wanted, map(torch.stack, zip(*found)))), torch.cat(losses).detach()


def _of_layer(layer: Any, x: Tensor, slopes: Tensor) -> Gradients:
    if type(layer) is nn.Linear and x.dim() == 2:
        return {"weight": Outer(slopes, x), "bias": slopes}
    if type(layer) is nn.Conv2d and (layer.groups, layer.padding_mode, type(layer.padding)) == (1, "zeros", tuple):
        patches = F.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride)  # type: ignore[arg-type]
        return {"weight": (slopes.flatten(2) @ patches.mT).view(-1, *layer.weight.shape), "bias": slopes.sum((2, 3))}

    def product(own: dict[str, Tensor], row: Tensor, slope: Tensor) -> Tensor:
        return (torch.func.functional_call(layer, own, row[None]) * slope).sum()

    own = {name: value.detach() for name, value in layer.named_parameters(recurse=False)}
    return torch.vmap(torch.func.grad(product), (None, 0, 0))(own, x, slopes)


def by_layer(module: nn.Module, wanted: dict[str, Tensor], loss: Loss, batch: Batch) -> tuple[Gradients, Tensor]:
    calls: dict[str, tuple[nn.Module, Tensor, Tensor]] = {}

    def record(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if name in calls or len(inputs) != 1:
            raise ValueError("a layer is applied twice, or to several inputs")
        calls[name] = layer, inputs[0].detach(), output
        return output.clone()  # the next layer may work in place

    with ExitStack() as hooks:
        for name in {key.rpartition(".")[0] for key in wanted}:
            hooks.enter_context(module.get_submodule(name).register_forward_hook(partial(record, name)))
        losses = loss(batch)
    slopes, found = torch.autograd.grad(losses.sum(), [output for *_, output in calls.values()]), Gradients()
    for (name, (layer, x, _)), slope in zip(calls.items(), slopes):
        found |= {f"{name}.{key}".lstrip("."): value for key, value in _of_layer(layer, x, slope).items()}
    return {key: found[key] for key in wanted}, losses.detach()


def formed(gradients: Gradients) -> dict[str, Tensor]:
    return {k: x.slopes[:, :, None] * x.inputs[:, None] if isinstance(x, Outer) else x for k, x in gradients.items()}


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
            sums[key].addmm_(own.slopes.T * factors, own.inputs)
        else:
            sums[key] += torch.tensordot(factors, own, 1)


class PrivateTraining:
    """One engine's."""

    def __init__(self, space: Workspace, say: Callable[[str], None]) -> None:
        self.space, self._say, self._quick = space, say, dict[Any, bool]()

    def _agree(self, module: nn.Module, wanted: dict[str, Tensor], loss: Loss, model: str) -> bool:
        """On rows that are nobody's in particular: no private row may decide which way is taken."""
        x = self.space.models[model].example[:SAMPLE_ROWS].to(self.space.device)
        with torch.no_grad():
            x = torch.randn_like(x) if x.is_floating_point() else torch.randint_like(x, 2) + 1
        for part in (part for part in module.modules() if isinstance(part, DROPOUTS)):
            part.eval()
        with suppress(Exception):  # whatever the quick way cannot do, the oracle does
            quick, plain = (formed(way(module, wanted, loss, Batch(x, x))[0]) for way in (by_layer, row_by_row))
            whole = float(torch.stack([value.norm() for value in plain.values()]).norm())
            return all((quick[key] - x).norm() <= TOLERANCE * (x.norm() + 1e-3 * whole) for key, x in plain.items())
        return False

    def train(self, request: Train) -> Trained:
        space, start, private = self.space, request.carry[0], request.private
        assert private
        with seeded(*request.stream, "globals", device=space.device):
            module, client = space.module(start, training=True), OneClient(space, request, BatchOrder(request, space))
            tensors, forward = tensors_of(module), space.models[request.model].function("whole", module)
            wanted = {key: tensors[key] for key in request.trained}
            if (key := (request.model, request.frozen)) not in self._quick:
                with seeded("sample", device=space.device):
                    set_mode(module, True)
                    self._quick[key] = space.settings.engine != "eager" and self._agree(
                        module, wanted, lambda batch: forward(batch.x).sin().flatten(1).sum(1), request.model
                    )
                if not self._quick[key] and space.settings.engine != "eager":
                    self._say(
                        f"Under DP-SGD, {request.model} trains a row at a time: its layers hide the rows' gradients."
                    )
            set_mode(module, True)
            way, count = by_layer if self._quick[key] else row_by_row, len(request.rows)
            batch, descent = (
                min(space.settings.batch, count),
                Descent([list(wanted.values())], space.optimiser(request)),
            )
            anchors = {name: value.to(space.device) for name, value in request.anchors.items() if name in wanted}
            sums, losses = {name: torch.empty_like(value) for name, value in wanted.items()}, []
            draws, generator = rng(*request.stream, "rows"), torch.Generator(default_generator(space.device).device)
            generator.manual_seed(seed_of(*request.stream, "noise"))
            for _ in range(len(request.epochs) * space.settings.steps(count)):
                for total in sums.values():
                    total.normal_(0, private.noise * private.clip, generator=generator)
                if len(chosen := np.flatnonzero(draws.random(count) < batch / count)):
                    rows = client.take(request.rows, chosen)
                    gradients, own = way(module, wanted, lambda b: client.criterion(forward(b.x).float(), b.y), rows)
                    add_clipped(gradients, private.clip, sums)
                    losses.append(own)
                for name, value in wanted.items():
                    value.grad = sums[name].div_(batch)
                    if name in anchors:
                        value.grad.add_(value.detach() - anchors[name], alpha=request.mu)
                descent.step()
        module.zero_grad()
        end = Weights({key: tensors[key].detach().to("cpu", copy=True) for key in start}, start.layout)
        return Trained((end,), (float(torch.cat(losses).nanmean()),) if losses else (), trees.is_finite(end))
