"""One client at a time in plain PyTorch: the oracle for the stacked path, and the home of what cannot be stacked."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fedkin.core import trees
from fedkin.core.seeding import default_generator, seeded
from fedkin.core.settings import Training
from fedkin.core.weights import Weights
from fedkin.engine.batch_order import BatchOrder
from fedkin.engine.one_client import OneClient, terms_of
from fedkin.engine.requests import Batch, Inspect, Predict, Train, Trained
from fedkin.engine.workspace import Workspace
from fedkin.modules.handling import load, set_mode, tensors_of

PREDICT_ROWS = 256


def serve(space: Workspace, request: Train | Predict | Inspect) -> Any:
    if isinstance(request, Train):
        with seeded(*request.stream, "globals", request.epochs.start, device=space.device):
            return _Training(space, request).run()
    module = space.module(request.weights.layout.model)
    load(module, request.weights)
    set_mode(module, False)
    with seeded("eval", device=space.device):  # for a model that is random even then
        if isinstance(request, Inspect):
            return request.function(module, *(space.inputs.take(rows.index) for rows in request.rows))
        chunks = torch.from_numpy(request.rows.index.copy()).split(PREDICT_ROWS)
        with torch.no_grad():
            return torch.cat([module(space.inputs.take(chunk)) for chunk in chunks]).cpu()


def _optimizer(parameters: Iterable[Tensor], settings: Training) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, settings.lr, settings.momentum, weight_decay=settings.weight_decay)
    kind = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW
    return kind(parameters, settings.lr, weight_decay=settings.weight_decay, amsgrad=settings.amsgrad)


class _Training(OneClient):
    """One call of `train`. It is also the `Ops` that a custom loss or step receives."""

    def __init__(self, space: Workspace, request: Train) -> None:
        super().__init__(space, request, BatchOrder(request, space))
        self.module = space.module(request.model)
        self.layout = request.carry[0].layout
        self.start = {key: value for part in reversed(request.carry) for key, value in part.items()}
        load(self.module, self.start)
        self.losses: list[Tensor] = []
        self.batch: Batch
        self.recorded = False

    def run(self) -> Trained:
        carry = self._custom_steps() if self.request.step else self._optimise()
        ends, own = [], tensors_of(self.module)  # anew, since a pass may have replaced a buffer
        for part in carry:
            buffers = {key: own[key] for key in part if key in self.layout.buffers}
            tensors = {key: value.detach().to("cpu", copy=True) for key, value in (dict(part) | buffers).items()}
            ends.append(Weights(tensors, self.layout))
        terms = tuple(torch.cat(self.losses, 1).mean(1).tolist()) if self.losses else ()
        return Trained(tuple(ends), terms, trees.is_finite([terms, ends]))

    def _batches(self) -> Iterable[Batch]:
        single = None
        for step, (positions, length) in enumerate(zip(self.schedule.order, self.schedule.lengths)):
            if single != (length == 1):
                single = length == 1
                set_mode(self.module, True, single_row=single)
            default_generator(self.space.device).manual_seed(self.schedule.seed(step))
            self.batch, self.length, self.recorded = self.take(self.request.rows, positions[:length]), length, False
            yield self.batch

    def _terms(self, batch: Batch) -> Tensor:
        """Each term of the loss for each row: [terms, rows]."""
        if self.request.loss is None:
            return self.criterion(self.forward(batch.x), batch.y)[None]
        with self.space.on_device():
            return torch.stack(terms_of(self.request.loss(batch, self), batch))

    def _optimise(self) -> tuple[Weights, ...]:
        request, tensors = self.request, tensors_of(self.module)
        trained = {key: tensors[key] for key in request.trained}
        # A loss may hold parameters of its own, and a reentrant checkpoint allows no list of inputs.
        inputs = list(trained.values()) if request.frozen and not request.loss else None
        anchors = {key: value.to(self.space.device) for key, value in (request.anchor or {}).items() if key in trained}
        optimizer = _optimizer(trained.values(), self.space.settings)
        for batch in self._batches():
            optimizer.zero_grad()
            terms = self._terms(batch)
            terms.sum(0).mean().backward(inputs=inputs)
            for key, anchor in anchors.items():
                if (gradient := trained[key].grad) is not None:
                    gradient.add_(trained[key].detach() - anchor, alpha=request.mu)
            optimizer.step()
            self.losses.append(terms.detach())
        self.module.zero_grad()
        tensors = tensors_of(self.module)
        return (Weights({key: tensors[key] for key in request.carry[0]}, self.layout),)

    def _custom_steps(self) -> tuple[Weights, ...]:
        assert self.request.step
        device, single = self.space.device, isinstance(self.request.start, Weights)
        parts = tuple(Weights({k: v.to(device) for k, v in part.items()}, self.layout) for part in self.request.carry)
        for batch in self._batches():
            with self.space.on_device():
                result = self.request.step(parts[0] if single else parts, batch, self)
            parts = (result,) if single else tuple(result)
        return parts

    def forward(self, x: Tensor) -> Tensor:
        with self.space.model_pass():
            return self.module(x).float()

    def grad(self, weights: Weights, batch: Batch, fixed: Weights | None = None) -> Weights:
        """Only the first gradient on a step's own batch moves the running statistics and counts in the mean loss."""
        if self.request.step is None:
            return super().grad(weights, batch, fixed)
        counts = batch is self.batch and not self.recorded
        wanted, whole = weights.parameters(), Weights(self.start, self.layout)
        tensors = load(self.module, (whole if fixed is None else whole | fixed).parameters() | wanted)
        kept = {} if counts else {key: tensors[key].clone() for key in self.layout.buffers}
        terms = self._terms(batch)
        leaves = [tensors[key] for key in wanted]
        gradients = torch.autograd.grad(terms.sum(0).mean(), leaves, materialize_grads=True)
        if counts:
            self.recorded = True
            self.losses.append(terms.detach())
        elif kept:
            load(self.module, kept)
        return weights | Weights(dict(zip(wanted, gradients)), self.layout)
