"""One client at a time in plain PyTorch: the oracle for the stacked path, and the home of what cannot be stacked."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedkin.core import trees
from fedkin.core.seeding import default_generator, seeded
from fedkin.core.weights import Weights
from fedkin.engine.batch_order import BatchOrder
from fedkin.engine.context import require_keys, require_known
from fedkin.engine.one_client import OneClient, terms_of
from fedkin.engine.optimiser import LocalOptimiser
from fedkin.engine.readout import Reader
from fedkin.engine.requests import Batch, Inspect, Predict, Read, Train, Trained, name_in
from fedkin.engine.workspace import Workspace
from fedkin.inspection.handling import load, set_mode, tensors_of
from fedkin.inspection.head_split import View


def serve(space: Workspace, request: Train | Predict | Inspect | Read) -> Any:
    if isinstance(request, Train):
        with seeded(*request.stream, "globals", request.epochs.start, device=space.device):
            return _Training(space, request).run()
    with seeded("eval", device=space.device):  # for a model that is random even then
        if isinstance(request, Read):
            return _read(space, request)
        module = space.module(request.weights)
        if isinstance(request, Inspect):
            with space.without_cudnn():
                return request.function(
                    module, *(space.inputs.take(rows.index) for rows in request.rows)
                )
        chunks = torch.from_numpy(request.rows.index.copy()).split(space.task.prediction_batch)
        function = space.models[request.model].function(request.view, module)
        with torch.no_grad():
            return torch.cat([function(space.inputs.take(chunk)) for chunk in chunks]).cpu()


def _read(space: Workspace, request: Read) -> Tensor:
    def applied(place: int, weights: Weights, view: View) -> Callable[[Tensor], Tensor]:
        require_keys(weights, view)
        return space.models[weights.layout.model].function(view, space.module(weights, place))

    ops, chunks = (
        Reader(request.weights, request.context, applied),
        request.features.split(space.task.prediction_batch),
    )
    with torch.no_grad(), space.on_device():
        logits = torch.cat([request.readout(z.to(space.device), ops) for z in chunks]).float().cpu()
        few = chunks[0][:4].to(space.device)
        among, alone = (request.readout(z, ops)[0] for z in (few, few[:1].repeat(len(few), 1)))
    if not torch.allclose(among, alone, 1e-3, 1e-3, equal_nan=True):
        raise TypeError("A readout must give a row the same logits, whatever rows are beside it.")
    if logits.shape != (wanted := (len(request.features), space.task.classes)):
        raise TypeError(f"A readout must give logits of shape {wanted}, not {tuple(logits.shape)}.")
    request.context.require_unchanged()
    return logits


@contextmanager
def _frozen(module: nn.Module, wanted: bool) -> Iterator[None]:
    learned = [value for value in module.parameters() if value.requires_grad] if wanted else []
    try:
        for value in learned:
            value.requires_grad_(False)
        yield
    finally:
        for value in learned:
            value.requires_grad_()


class _Training(OneClient):
    """One call of `train`. It is also the `Ops` that a custom loss or step receives."""

    def __init__(self, space: Workspace, request: Train) -> None:
        super().__init__(space, request, BatchOrder(request, space))
        self.modules = {
            place: space.module(request.networks[place], place, True) for place in self.parts
        }
        self.module, self.layout = self.modules[0], request.carry[0].layout
        self.losses: list[Tensor] = []
        self.batch: Batch
        self.recorded = False
        self.batch_share = 1.0
        """The factor on the mean loss of the batch in hand, which is below 1 if that is short."""

    def run(self) -> Trained:
        carry, ends = self._custom_steps() if self.request.step else self._optimise(), []
        for place, part in enumerate(carry):
            own = tensors_of(
                self.modules[place if place in self.parts else 0]
            )  # anew: a pass may replace a buffer
            buffers = {key: own[key] for key in part if key in part.layout.buffers}
            tensors = {
                key: value.detach().to("cpu", copy=True)
                for key, value in (dict(part) | buffers).items()
            }
            ends.append(Weights(tensors, part.layout))
        terms = tuple(torch.cat(self.losses, 1).mean(1).tolist()) if self.losses else ()
        return Trained(tuple(ends), terms, trees.is_finite([terms, ends]))

    def _batches(self) -> Iterable[Batch]:
        single = None
        for step, (positions, length) in enumerate(zip(self.schedule.order, self.schedule.lengths)):
            if single != (length == 1):
                single = length == 1
                for place in self.parts:
                    set_mode(self.modules[place], True, single_row=single)
            default_generator(self.space.device).manual_seed(self.schedule.seed(step))
            self.batch, self.length, self.recorded = (
                self.take(self.request.rows, positions[:length]),
                length,
                False,
            )
            self.batch_share = length / self.schedule.divisors[step]
            yield self.batch

    def _terms(self, batch: Batch) -> Tensor:
        """Each term of the loss for each row: [terms, rows]."""
        if self.request.loss is None:
            return self.criterion(self.forward(batch.x), batch.y)[None]
        with self.space.on_device():
            return torch.stack(terms_of(self.request.loss(batch, self), batch))

    def _objective(self, terms: Tensor) -> Tensor:
        """What the step descends on, from each term of the loss for each row."""
        return terms.sum(0).mean() * self.batch_share

    def _optimise(self) -> tuple[Weights, ...]:
        request, names = self.request, set(self.request.trained)
        models = [
            {name: tensors[key] for key in part if (name := name_in(place, key)) in names}
            for place, (part, tensors) in enumerate(
                zip(request.carry, map(tensors_of, self.modules.values()))
            )
        ]
        trained = {name: value for own in models for name, value in own.items()}
        # A loss may hold parameters of its own, and a reentrant checkpoint allows no list of inputs.
        inputs = list(trained.values()) if request.frozen and not request.loss else None
        anchors = {
            name: value.to(self.space.device)
            for name, value in request.anchors.items()
            if name in trained
        }
        descent = LocalOptimiser(
            [list(own.values()) for own in models], self.space.optimiser(request)
        )
        for batch in self._batches():
            descent.zero_grad()
            terms = self._terms(batch)
            self._objective(terms).backward(inputs=inputs)
            for name, anchor in anchors.items():
                if (gradient := trained[name].grad) is not None:
                    gradient.add_(trained[name].detach() - anchor, alpha=request.mu)
            descent.step()
            self.losses.append(terms.detach())
        for module in self.modules.values():
            module.zero_grad()
        ends = zip(request.carry, map(tensors_of, self.modules.values()))
        return tuple(
            Weights({key: tensors[key] for key in part}, part.layout) for part, tensors in ends
        )

    def _custom_steps(self) -> tuple[Weights, ...]:
        request, single = self.request, isinstance(self.request.start, Weights)
        parts = trees.map_tensors(
            lambda value: value.to(self.space.device, copy=True), request.carry
        )
        moved = parts[0].parameters()
        descent = (
            LocalOptimiser([list(moved.values())], self.space.optimiser(request))
            if request.descends
            else None
        )
        assert request.step
        for batch in self._batches():
            with self.space.on_device():
                result = request.step(parts[0] if single else parts, batch, self)
            if descent:
                result = result.current() if isinstance(result, Weights) else result
                require_known(result, self.layout, "the gradient")
                for key, value in moved.items():
                    value.grad = result[key].to(value, copy=True) if key in result else None
                descent.step()
            else:
                parts = (result,) if single else tuple(result)
        return parts

    def _apply(self, place: int, view: View, x: Tensor) -> Tensor:
        weights = self.request.networks[place]
        if place:
            require_keys(weights, view)
        if place not in self.modules:
            self.modules[place] = self.space.module(weights, place)
        module = self.modules[place]
        # Frozen weights take no gradient, but pass one on to their input.
        with (
            self.space.model_pass(),
            self.space.plain_dropout(),
            _frozen(module, place not in self.parts),
        ):
            return self.space.models[weights.layout.model].function(view, module)(x).float()

    def grad(self, weights: Weights, batch: Batch, fixed: Weights | None = None) -> Weights:
        """Only the first gradient on a step's own batch moves the running statistics and counts in the mean loss."""
        if self.request.step is None:
            return super().grad(weights, batch, fixed)
        counts = batch is self.batch and not self.recorded
        wanted = weights.current().parameters()
        whole = self.request.networks[0]
        tensors = load(
            self.module, (whole if fixed is None else whole | fixed.current()).parameters() | wanted
        )
        kept = {} if counts else {key: tensors[key].clone() for key in self.layout.buffers}
        terms = self._terms(batch)
        leaves = [tensors[key] for key in wanted]
        gradients = torch.autograd.grad(self._objective(terms), leaves, materialize_grads=True)
        if counts:
            self.recorded = True
            self.losses.append(terms.detach())
        elif kept:
            load(self.module, kept)
        return weights | Weights(dict(zip(wanted, gradients)), self.layout)
