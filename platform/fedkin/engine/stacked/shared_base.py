"""The stacked path for a frozen base with a few trained layers, such as LoRA's.

All clients' rows of a step are sorted by length, and pass the base in groups that need little
padding. A trained layer applies to each row its own client's weights. Each client has a
`LocalOptimiser`, as on the eager path.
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
from fedkin.engine import device_policy
from fedkin.engine.batch_order import BatchOrder
from fedkin.engine.client_ops import ClientOps
from fedkin.engine.compile.samples import perturbed
from fedkin.engine.device_policy import SHARED_BASE_VALUES, SHARED_BASE_WIDTH
from fedkin.engine.optimiser import LocalOptimiser, ProximalTerm
from fedkin.engine.refusals import Unstackable
from fedkin.engine.requests import Batch, Predict, Train, Trained
from fedkin.engine.stacked.route import Route
from fedkin.engine.workspace import Workspace
from fedkin.inspection import front
from fedkin.inspection.module_tools import set_mode

LARGE_MATRIX = 1 << 15
"""The size of a matrix from which a copy for each row costs more than a loop over the clients."""


class _SharedModule:
    """A copy of a model whose trained layers give each row the weights of its own client.

    Attributes:
        tensors: The trained layers' tensors, each [clients, ...], or [1, ...] where all clients
            have the very same one.
        owners: The slot of the client of each row in the next pass.
    """

    def __init__(self, space: Workspace, name: str, training: bool) -> None:
        self.model = space.models[name]
        self.module = self.model.copy().to(space.device)
        set_mode(self.module, training)
        for entry in self.model.layout.modules:
            layer = self.module.get_submodule(entry.name)
            layer.forward = partial(self._forward, entry.name, layer)
        self.tensors: dict[str, Tensor] = {}
        self.owners = torch.zeros(0)

    def load(self, models: Sequence[Mapping[str, Tensor]], device: torch.device) -> None:
        """Put these clients' weights into `tensors`."""
        self.tensors = {}
        for key, first in models[0].items():
            column = [model[key] for model in models]
            is_shared = all(tensor is first for tensor in column)
            stacked = first[None] if is_shared else torch.stack(column)
            self.tensors[key] = stacked.to(device)

    def groups(self, x: Tensor) -> Iterator[Tensor]:
        """Return the positions in `x` of each group of rows that should pass the base together."""
        if self.model.recalled:  # The rows are looked up, so their lengths do not matter.
            return iter([torch.arange(len(x))])
        return front.groups_by_length(
            front.lengths_of(self.module, x).cpu(), device_policy.pass_size(self.module, x.device)
        )

    def _forward(self, name: str, layer: nn.Module, x: Tensor) -> Tensor:
        weight = self.tensors[f"{name}.weight"]
        bias = self.tensors.get(f"{name}.bias")
        if len(x) != len(self.owners):
            raise Unstackable(
                f"its layer {name} is given something else than one entry for each row"
            )
        if isinstance(layer, nn.Conv2d):
            return self._convolve(layer, x, weight)
        y = self._multiply(x, weight)
        if bias is None:
            return y
        if len(bias) > 1:
            bias = bias.index_select(0, self.owners)
        middle_axes = [1] * (y.dim() - 2)
        return y + bias.view(-1, *middle_axes, y.shape[-1])

    def _convolve(self, layer: nn.Conv2d, x: Tensor, weight: Tensor) -> Tensor:
        convolve = partial(F.conv2d, stride=layer.stride, padding=layer.padding)
        if len(weight) == 1:
            return convolve(x, weight[0])
        # Each row becomes one group of a single grouped convolution.
        weight_by_row = weight.index_select(0, self.owners).flatten(0, 1)
        y = convolve(x.flatten(0, 1)[None], weight_by_row, groups=len(x))
        return y.view(len(x), -1, *y.shape[2:])

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        if len(weight) == 1:
            return F.linear(x, weight[0])
        if x.dim() == 2 and weight[0].numel() > LARGE_MATRIX:
            y = x.new_zeros(len(x), weight.shape[1])
            for owner in self.owners.unique().tolist():
                is_owned = self.owners == owner
                y[is_owned] = F.linear(x[is_owned], weight[owner]).to(y.dtype)
            return y
        y = x.reshape(len(x), -1, x.shape[-1]) @ weight.index_select(0, self.owners).mT
        return y.view(*x.shape[:-1], -1)


class _AdapterClient:
    """One client's batches, trained parameters and optimiser."""

    def __init__(self, space: Workspace, request: Train) -> None:
        self.order = BatchOrder(request, space)
        self._ops = ClientOps(space, request, self.order)
        self._start = request.carry[0]
        self.parameters = {
            key: self._start[key].to(space.device, copy=True).requires_grad_()
            for key in request.trained
        }
        self.tensors = dict(self._start) | self.parameters
        self._optimiser = LocalOptimiser(
            [self.parameters], space.optimiser(request), ProximalTerm.of(request, space.device)
        )
        self._total_loss = 0.0

    def batch(self, step: int) -> Batch:
        """Return the real rows of one step."""
        positions = self.order.order[step, : self.order.lengths[step]]
        return self._ops.take(self._ops.request.rows, positions)

    def descend(self, gradients: Mapping[str, Tensor], summed_loss: float) -> None:
        """Take one step of the optimiser, which may change `gradients`."""
        for key, parameter in self.parameters.items():
            parameter.grad = gradients[key]
        self._optimiser.step()
        self._total_loss += summed_loss

    def result(self) -> Trained:
        """Return the trained weights on the CPU, with the mean loss."""
        trained = {key: value.detach().cpu() for key, value in self.parameters.items()}
        weights = self._start | Weights(trained, self._start.layout)
        terms = (self._total_loss / sum(self.order.lengths),)
        return Trained((weights,), terms, trees.is_finite([terms, weights]))


class SharedBasePath:
    """The `StackedPath` for training and predicting with a model that has a pretrained base."""

    def __init__(self, space: Workspace, requests: Sequence[Any], route: Route) -> None:
        first = requests[0]
        if isinstance(first, Train) and (first.loss or first.step):
            raise Unstackable(
                "clients share a pretrained base only under the task's own loss and step"
            )
        if isinstance(first, Train) and not space.task.by_row:
            raise Unstackable(f"the loss of {space.task.name} needs each client's batch by itself")
        self._space = space
        self._row_size = math.prod(space.inputs.stored.shape[1:])
        self.requests = requests
        self.width = min(SHARED_BASE_WIDTH, route.max_width, len(requests))

    def traits(self) -> Hashable:
        """Return all that sends requests of one kind through other code."""
        return self.width > 1

    def sample(self) -> list[Any]:
        """Return two clients with a few rows each, and weights of which none is zero."""
        sample = []
        for request, count in zip(self.requests, (2, 3)):
            rows = request.rows[:count]
            if isinstance(request, Predict):
                sample.append(replace(request, rows=rows, weights=perturbed(request.weights)))
            else:
                start = perturbed(request.carry[0])
                sample.append(replace(request, rows=rows, start=start, epochs=range(2)))
        return sample

    def serve(self, requests: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        """Yield each request with its answer, one stack after another."""
        training = isinstance(requests[0], Train)
        shared = _SharedModule(self._space, requests[0].model, training)
        values_per_row = max(math.prod(shared.model.output_shape), self._row_size)
        stack = []
        for request in requests:
            stack.append(request)
            values = values_per_row * sum(len(member.rows) for member in stack)
            is_full = len(stack) == self.width or (not training and values > SHARED_BASE_VALUES)
            if is_full or request is requests[-1]:
                answers = self._train(shared, stack) if training else self._predict(shared, stack)
                yield from zip(stack, answers)
                stack = []

    def _predict(self, shared: _SharedModule, requests: Sequence[Predict]) -> Sequence[Tensor]:
        space = self._space
        view = requests[0].view
        sizes = [len(request.rows) for request in requests]
        rows = torch.from_numpy(np.concatenate([request.rows.index for request in requests]))
        owners = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        shared.load([request.weights for request in requests], space.device)
        network = shared.model.function(view, shared.module)

        outputs = torch.empty(len(rows), *shared.model.view(view).output_shape)
        rows_at_once = max(1, SHARED_BASE_VALUES // self._row_size)
        with torch.no_grad():
            for block in torch.arange(len(rows)).split(rows_at_once):
                x = space.inputs.take(rows[block])
                for group in shared.groups(x):
                    shared.owners = owners[block[group]].to(space.device)
                    outputs[block[group]] = network(x[group]).cpu()
        return outputs.split(sizes)

    def _train(self, shared: _SharedModule, requests: Sequence[Train]) -> list[Trained]:
        clients = [_AdapterClient(self._space, request) for request in requests]
        for step in range(max(len(client.order.lengths) for client in clients)):
            active = [client for client in clients if step < len(client.order.lengths)]
            gradients, losses = self._gradients(shared, active, step)
            for slot, (client, loss) in enumerate(zip(active, losses)):
                client.descend({key: value[slot] for key, value in gradients.items()}, loss)
        return [client.result() for client in clients]

    def _gradients(
        self, shared: _SharedModule, clients: Sequence[_AdapterClient], step: int
    ) -> tuple[dict[str, Any], list[float]]:
        """Return one step's gradients, each [clients, ...], and each client's summed loss."""
        space = self._space
        device = space.device
        batches = [client.batch(step) for client in clients]
        x = torch.cat([batch.x for batch in batches])
        y = torch.cat([batch.y for batch in batches])
        lengths = torch.tensor([client.order.lengths[step] for client in clients], device=device)
        divisors = torch.tensor([client.order.divisors[step] for client in clients], device=device)
        owners = torch.arange(len(clients), device=device).repeat_interleave(lengths)

        with torch.no_grad():
            shared.load([client.tensors for client in clients], device)
        trained = clients[0].parameters
        leaves = {key: shared.tensors[key].detach().requires_grad_() for key in trained}
        shared.tensors |= leaves

        summed_losses = torch.zeros(len(clients), device=device)
        for group in shared.groups(x):
            shared.owners = owners[group]
            with space.model_pass():
                logits = shared.module(x[group])
            losses = space.task.criterion(logits.float(), y[group])
            (losses / divisors[shared.owners]).sum().backward()
            summed_losses.index_add_(0, shared.owners, losses.detach())
        return {key: leaf.grad for key, leaf in leaves.items()}, summed_losses.tolist()
