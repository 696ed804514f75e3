"""The stacked path for a frozen base with a few trained layers, such as LoRA's.

All clients' rows of a step are sorted by length, and pass the base in groups that need little padding. A trained layer
applies to each row its own client's weights. Each client keeps torch's own optimiser.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedkin.core import trees
from fedkin.core.weights import Weights
from fedkin.engine.batch_order import BatchOrder
from fedkin.engine.compile.samples import shaken
from fedkin.engine.one_client import OneClient
from fedkin.engine.optimiser import LocalOptimiser
from fedkin.engine.refusals import Unstackable
from fedkin.engine.requests import Predict, Train, Trained
from fedkin.engine.stacked.route import Route
from fedkin.engine.workspace import Workspace
from fedkin.inspection import front
from fedkin.inspection.handling import set_mode

WIDTH, VALUES_AT_ONCE = 32, 1 << 24
LARGE_MATRIX = 1 << 15  # from which a copy for each row costs more than a loop over the clients


class _Shared:
    """A copy of a model whose layers take their weights from `tensors`, for each row by `owners`."""

    def __init__(self, space: Workspace, name: str, training: bool) -> None:
        self.model = space.models[name]
        self.module = self.model.copy().to(space.device)
        set_mode(self.module, training)
        for layer in self.model.layout.modules:
            own = self.module.get_submodule(layer.name)
            own.forward = partial(self._apply, layer.name, own)
        self.tensors: dict[str, Tensor] = {}
        """[clients, ...], or [1, ...] where all have the very same."""
        self.owners = torch.zeros(0)

    def load(self, models: Sequence[Mapping[str, Tensor]], device: torch.device) -> None:
        columns = {key: [own[key] for own in models] for key in models[0]}
        self.tensors = {
            key: (own[0][None] if all(x is own[0] for x in own) else torch.stack(own)).to(device)
            for key, own in columns.items()
        }

    def groups(self, x: Tensor) -> Iterator[Tensor]:
        return iter([torch.arange(len(x))]) if self.model.recalled else front.alike(self.module, x)

    def _apply(self, name: str, layer: Any, x: Tensor) -> Tensor:
        weight, bias, rows = (
            self.tensors[f"{name}.weight"],
            self.tensors.get(f"{name}.bias"),
            len(x),
        )
        if rows != len(self.owners):
            raise Unstackable(
                f"its layer {name} is given something else than one entry for each row"
            )
        if isinstance(layer, nn.Conv2d):
            convolve = partial(F.conv2d, stride=layer.stride, padding=layer.padding)
            if len(weight) == 1:
                return convolve(x, weight[0])
            y = convolve(
                x.flatten(0, 1)[None],
                weight.index_select(0, self.owners).flatten(0, 1),
                groups=rows,
            )
            return y.view(rows, -1, *y.shape[2:])
        if len(weight) == 1:
            y = F.linear(x, weight[0])
        elif x.dim() == 2 and weight[0].numel() > LARGE_MATRIX:
            y = x.new_zeros(rows, weight.shape[1])
            for owner in self.owners.unique().tolist():
                y[self.owners == owner] = F.linear(x[self.owners == owner], weight[owner]).to(
                    y.dtype
                )
        else:
            y = (x.reshape(rows, -1, x.shape[-1]) @ weight.index_select(0, self.owners).mT).view(
                *x.shape[:-1], -1
            )
        if bias is None:
            return y
        return y + (bias if len(bias) == 1 else bias.index_select(0, self.owners)).view(
            -1, *[1] * (y.dim() - 2), y.shape[-1]
        )


class _Learner:
    """One client's side of a stack."""

    def __init__(self, space: Workspace, request: Train) -> None:
        self.request, self.client = request, OneClient(space, request, BatchOrder(request, space))
        start = request.carry[0]
        self.own = {
            key: start[key].to(space.device, copy=True).requires_grad_() for key in request.trained
        }
        self.tensors = dict(start) | self.own
        self.anchors = {
            key: value.to(space.device) for key, value in request.anchors.items() if key in self.own
        }
        self.descent, self.loss = (
            LocalOptimiser([list(self.own.values())], space.optimiser(request)),
            0.0,
        )

    def step(self, gradients: Mapping[str, Tensor]) -> None:
        for key, value in self.own.items():
            value.grad = gradients[key]
            if key in self.anchors:
                value.grad = value.grad.add(
                    value.detach() - self.anchors[key], alpha=self.request.mu
                )
        self.descent.step()

    def result(self) -> Trained:
        start, terms = self.request.carry[0], (self.loss / sum(self.client.schedule.lengths),)
        end = start | Weights(
            {key: value.detach().cpu() for key, value in self.own.items()}, start.layout
        )
        return Trained((end,), terms, trees.is_finite([terms, end]))


class SharedBasePath:
    def __init__(self, space: Workspace, requests: Sequence[Any], route: Route) -> None:
        first = requests[0]
        if isinstance(first, Train) and (first.loss or first.step):
            raise Unstackable(
                "clients share a pretrained base only under the task's own loss and step"
            )
        if isinstance(first, Train) and not space.task.by_row:
            raise Unstackable(f"the loss of {space.task.name} needs each client's batch by itself")
        self.space, self.requests, self.width = (
            space,
            requests,
            min(WIDTH, route.widest, len(requests)),
        )

    def traits(self) -> Hashable:
        return self.width > 1

    def sample(self) -> list[Any]:
        """Two clients with a few rows each, and weights of which none is zero."""
        few = [
            replace(request, rows=request.rows[: 2 + place])
            for place, request in enumerate(self.requests[:2])
        ]
        if isinstance(few[0], Predict):
            return [replace(request, weights=shaken(request.weights)) for request in few]
        return [
            replace(request, start=shaken(request.carry[0]), epochs=range(2)) for request in few
        ]

    def serve(self, requests: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        training = isinstance(requests[0], Train)
        shared, part = _Shared(self.space, requests[0].model, training), list[Any]()
        size = max(
            math.prod(shared.model.output_shape), math.prod(self.space.inputs.stored.shape[1:])
        )
        for request in requests:
            part.append(request)
            held = size * sum(len(own.rows) for own in part)
            if (
                request is requests[-1]
                or len(part) == self.width
                or (not training and held > VALUES_AT_ONCE)
            ):
                yield from zip(
                    part, self._train(shared, part) if training else self._predict(shared, part)
                )
                part = []

    def _predict(self, shared: _Shared, requests: Sequence[Predict]) -> Sequence[Tensor]:
        space, sizes = self.space, [len(request.rows) for request in requests]
        shared.load([request.weights for request in requests], space.device)
        index = torch.from_numpy(np.concatenate([request.rows.index for request in requests]))
        owners = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        function = shared.model.function(requests[0].view, shared.module)
        found = torch.empty(len(index), *shared.model.view(requests[0].view).output_shape)
        with torch.no_grad():
            for block in torch.arange(len(index)).split(
                max(1, VALUES_AT_ONCE // math.prod(space.inputs.stored.shape[1:]))
            ):
                for group in shared.groups(x := space.inputs.take(index[block])):
                    shared.owners = owners[block[group]].to(space.device)
                    found[block[group]] = function(x[group]).cpu()
        return found.split(sizes)

    def _train(self, shared: _Shared, requests: Sequence[Train]) -> list[Trained]:
        space, step = self.space, 0
        learners = [_Learner(space, request) for request in requests]
        while active := [own for own in learners if step < len(own.client.schedule.lengths)]:
            lengths = [own.client.schedule.lengths[step] for own in active]
            batches = [
                x.client.take(x.request.rows, x.client.schedule.order[step, :n])
                for x, n in zip(active, lengths)
            ]
            x, y = (torch.cat(column) for column in zip(*batches))
            sizes = torch.tensor(lengths, device=space.device)
            divisors = torch.tensor(
                [own.client.schedule.divisors[step] for own in active], device=space.device
            )
            owners, losses = (
                torch.arange(len(active), device=space.device).repeat_interleave(sizes),
                sizes * 0.0,
            )
            with torch.no_grad():
                shared.load([own.tensors for own in active], space.device)
            leaves = {key: shared.tensors[key].detach().requires_grad_() for key in active[0].own}
            shared.tensors |= leaves
            for group in shared.groups(x):
                shared.owners = owners[group]
                with space.model_pass():
                    logits = shared.module(x[group])
                each = space.task.criterion(logits.float(), y[group])
                (each / divisors[shared.owners]).sum().backward()
                losses.index_add_(0, shared.owners, each.detach())
            for place, (own, loss) in enumerate(zip(active, losses.tolist())):
                own.step({key: leaf.grad[place] for key, leaf in leaves.items()})  # type: ignore[index]
                own.loss += loss
            step += 1
        return [own.result() for own in learners]
