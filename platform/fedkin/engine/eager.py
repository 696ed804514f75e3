"""One client at a time in plain PyTorch: the oracle for the stacked path, and the home of what cannot be stacked."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedkin.architecture import set_mode, tensors_of
from fedkin.engine.requests import Batch, Inspect, Predict, Train, Trained
from fedkin.engine.schedule import Schedule
from fedkin.engine.workspace import Workspace
from fedkin.rows import Rows
from fedkin.settings import Training
from fedkin.weights import Weights

PREDICT_ROWS = 256


def load(module: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy `weights` into `module`, and return all of the module's own tensors."""
    tensors = tensors_of(module)
    with torch.no_grad():
        for key, value in weights.items():
            tensors[key].copy_(value)
    return tensors


def predict(space: Workspace, request: Predict) -> Tensor:
    module = space.module(request.weights.layout.model).eval()
    load(module, request.weights)
    chunks = torch.from_numpy(request.rows.index.copy()).split(PREDICT_ROWS)
    with torch.no_grad():
        return torch.cat([module(space.inputs.take(chunk)) for chunk in chunks]).cpu()


def inspect(space: Workspace, request: Inspect) -> Any:
    module = space.module(request.weights.layout.model).eval()
    load(module, request.weights)
    return request.function(module, *(space.inputs.take(rows.index) for rows in request.rows))


def train(space: Workspace, request: Train) -> Trained:
    with torch.random.fork_rng(devices=[space.device] if space.device.type == "cuda" else []):
        return _Training(space, request).run()


def _optimizer(parameters: Iterable[Tensor], settings: Training) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, settings.lr, settings.momentum, weight_decay=settings.weight_decay)
    kind = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW
    return kind(parameters, settings.lr, weight_decay=settings.weight_decay, amsgrad=settings.amsgrad)


class _Training:
    """One call of `train`. It is also the `Ops` that a custom loss or step receives."""

    def __init__(self, space: Workspace, request: Train) -> None:
        self.space, self.request = space, request
        self.lr, self.criterion = space.settings.lr, space.task.criterion
        self.schedule = Schedule(request, space)
        self.module = space.module(request.model)
        self.layout = request.carry[0].layout
        self.tensors = load(self.module, {k: v for part in reversed(request.carry) for k, v in part.items()})
        self.losses: list[Tensor] = []
        self.batch: Batch
        self.recorded = False

    def run(self) -> Trained:
        carry = self._custom_steps() if self.request.step else self._optimise()
        ends = []
        for part in carry:
            buffers = {key: self.tensors[key] for key in part if key in self.layout.buffers}
            tensors = {key: value.detach().to("cpu", copy=True) for key, value in (dict(part) | buffers).items()}
            ends.append(Weights(tensors, self.layout))
        return Trained(tuple(ends), tuple(torch.cat(self.losses, 1).mean(1).tolist()) if self.losses else ())

    def _batches(self) -> Iterable[Batch]:
        single = None
        for step, (positions, length) in enumerate(zip(self.schedule.order, self.schedule.lengths)):
            if single != (length == 1):
                single = length == 1
                set_mode(self.module, True, single_row=single)
            torch.default_generator.manual_seed(self.schedule.seed(step))
            if self.space.device.type == "cuda":
                torch.cuda.manual_seed(self.schedule.seed(step))
            self.batch, self.recorded = self._take(self.request.rows, positions[:length]), False
            yield self.batch

    def _take(self, rows: Rows, positions: np.ndarray) -> Batch:
        inputs, chosen = self.space.inputs, rows[positions]
        x, y = inputs.take(chosen.index), chosen.labels.to(self.space.device)
        if self.space.settings.augment:
            x, y = inputs.augment_pair(x, y, inputs.noise(self.schedule.noise, len(x)))
        return Batch(x, y)

    def _terms(self, batch: Batch) -> Tensor:
        """Each term of the loss for each row: [terms, rows]."""
        loss = self.request.loss(batch, self) if self.request.loss else self.criterion(self.forward(batch.x), batch.y)
        return torch.stack(loss) if isinstance(loss, tuple) else loss[None]

    def _optimise(self) -> tuple[Weights, ...]:
        request, start = self.request, self.request.carry[0]
        trained = {key: self.tensors[key] for key in start.parameters() if key not in request.frozen}
        anchors = {key: value.to(self.space.device) for key, value in (request.anchor or {}).items() if key in trained}
        optimizer = _optimizer(trained.values(), self.space.settings)
        for batch in self._batches():
            optimizer.zero_grad()
            terms = self._terms(batch)
            terms.sum(0).mean().backward(inputs=list(trained.values()))
            for key, anchor in anchors.items():
                if (gradient := trained[key].grad) is not None:
                    gradient.add_(trained[key].detach() - anchor, alpha=request.mu)
            optimizer.step()
            self.losses.append(terms.detach())
        optimizer.zero_grad()
        return (Weights({key: self.tensors[key] for key in start}, self.layout),)

    def _custom_steps(self) -> tuple[Weights, ...]:
        assert self.request.step
        device, single = self.space.device, isinstance(self.request.start, Weights)
        parts = tuple(Weights({k: v.to(device) for k, v in part.items()}, self.layout) for part in self.request.carry)
        for batch in self._batches():
            result = self.request.step(parts[0] if single else parts, batch, self)
            parts = (result,) if single else tuple(result)
        return parts

    def forward(self, x: Tensor) -> Tensor:
        with self.space.precision():
            return self.module(x).float()

    def augment(self, x: Tensor) -> Tensor:
        return self.space.inputs.augment(x, self.space.inputs.noise(self.schedule.noise, len(x)))

    def draw(self) -> Batch:
        return self._take(self.request.extra or self.request.rows, self.schedule.draw(len(self.batch.x)))

    def grad(self, weights: Weights, batch: Batch, fixed: Weights | None = None) -> Weights:
        """Only the first gradient on a step's own batch moves the running statistics and counts in the mean loss."""
        counts = batch is self.batch and not self.recorded
        wanted = weights.parameters()
        load(self.module, wanted if fixed is None else fixed.parameters() | wanted)
        kept = {} if counts else {key: self.tensors[key].clone() for key in self.layout.buffers}
        terms = self._terms(batch)
        leaves = [self.tensors[key] for key in wanted]
        gradients = torch.autograd.grad(terms.sum(0).mean(), leaves, materialize_grads=True)
        if counts:
            self.recorded = True
            self.losses.append(terms.detach())
        elif kept:
            load(self.module, kept)
        return weights | Weights(dict(zip(wanted, gradients)), self.layout)
