"""Trains many clients as one computation."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fedkin.engine.arithmetic import Stacked
from fedkin.engine.dense import Dense, LowRank
from fedkin.engine.feed import Feed
from fedkin.engine.optimizers import StackedOptimizer
from fedkin.engine.plan import Plan
from fedkin.engine.planner import Planner
from fedkin.engine.requests import Batch, Train, Trained, Unstackable
from fedkin.engine.slots import Ends, Slot
from fedkin.engine.stacks import split_evenly, stack, width_for
from fedkin.engine.workspace import Workspace
from fedkin.settings import Training
from fedkin.weights import Weights

LARGE_MODEL = 6 << 20  # bytes from which one client alone keeps a core busy
LOW_RANK_ROWS = 128  # below this many rows a step, the shared product is no faster than each client's own


def _steps(request: Train, settings: Training) -> int:
    return len(request.epochs) * settings.steps(len(request.rows))


def stacks(planner: Planner, requests: Sequence[Train]) -> Iterator["Stack"]:
    """Divide requests of one kind into stacks of similar length."""
    space, first = planner.space, requests[0]
    too_large = space.models[first.model].nbytes > LARGE_MODEL and space.device.type == "cpu"
    if too_large and space.settings.engine == "auto":
        raise Unstackable("it is too large for a CPU to gain from stacking")
    requests = sorted(requests, key=lambda request: -_steps(request, space.settings))
    longest = max(len(request.rows) for request in requests)
    plan = planner.plan(first.model, True, min(space.settings.batch, 1 << (longest - 1).bit_length()))
    copies = 1 if first.step or space.settings.plain_sgd else 3
    low_rank = _low_rank(space, plan, requests)
    own = sum(value.nbytes for key, value in space.models[first.model].initial.items() if key not in low_rank)
    width = width_for(copies * own + 4 * plan.activations, space.device)
    if low_rank and min(width, len(requests)) * plan.batch < LOW_RANK_ROWS:
        low_rank, width = {}, width_for(space.models[first.model].nbytes + 4 * plan.activations, space.device)
    for part in split_evenly(requests, width):
        yield CustomStack(space, plan, part) if first.step else OptimisedStack(space, plan, part, low_rank)


def _low_rank(space: Workspace, plan: Plan, requests: Sequence[Train]) -> dict[str, int]:
    """The matrices that are cheaper to keep as a shared start plus each client's updates, with their ranks."""
    first, settings = requests[0], space.settings
    plain = settings.plain_sgd and not settings.weight_decay and settings.precision == "float32"
    if not plain or first.step or first.loss or first.mu or space.device.type != "cpu":
        return {}
    start, steps = first.carry[0], _steps(first, settings)
    return {
        key: steps * rows
        for key, rows in plan.dense.items()
        if key not in first.frozen
        and LowRank.pays(start[key].shape, steps * rows)
        and all(request.carry[0][key] is start[key] for request in requests)
    }


class Stack:
    """Some clients' training. It is also the `Ops` that a custom loss or step receives."""

    def __init__(self, space: Workspace, plan: Plan, requests: Sequence[Train]) -> None:
        self.space, self.plan, self.requests = space, plan, requests
        self.lr, self.criterion = space.settings.lr, space.task.criterion
        self.layout = requests[0].carry[0].layout
        self.feed = Feed(space, plan, requests)
        self.model: dict[str, Any] = {}

    def train(self) -> None:
        """Take every step, without once waiting for the device."""
        raise NotImplementedError

    def _results(self) -> Iterator[Trained]:
        raise NotImplementedError

    def results(self) -> Iterator[tuple[Train, Trained]]:
        """Each client's result, on the CPU. Its tensors may be slices of the stack."""
        return zip(self.requests, self._results())

    def forward(self, x: Tensor) -> Tensor:
        with self.space.precision():
            logits = self.plan(self.feed.step, x.unflatten(0, (-1, self.plan.batch)), self.model)
        return logits.flatten(0, 1).float()

    def augment(self, x: Tensor) -> Tensor:
        return self.space.inputs.augment(x, self.feed.noise())

    def draw(self) -> Batch:
        return self.feed.draw()

    def grad(self, weights: Weights, batch: Batch, fixed: Weights | None = None) -> Weights:
        raise TypeError("ops.grad belongs in a step, not in a loss.")

    def _terms(self, batch: Batch) -> tuple[Tensor, ...]:
        custom = self.requests[0].loss
        loss = custom(batch, self) if custom else self.criterion(self.forward(batch.x), batch.y)
        return loss if isinstance(loss, tuple) else (loss,)

    def _gradients(self, terms: Sequence[Tensor], at: list[Tensor]) -> tuple[Any, ...]:
        return torch.autograd.grad(sum(terms[1:], terms[0]), at, self.feed.shares, allow_unused=True)


class OptimisedStack(Stack):
    """Training by the run's optimiser."""

    def __init__(self, space: Workspace, plan: Plan, requests: Sequence[Train], low_rank: dict[str, int]) -> None:
        super().__init__(space, plan, requests)
        first, starts = requests[0], [request.carry[0] for request in requests]
        self.tensors = {key: stack(plan, key, starts, space.device) for key in starts[0] if key not in low_rank}
        trained = [key for key in starts[0].parameters() if key not in first.frozen]
        self.dense: dict[str, Dense] = {k: LowRank(starts[0][k], len(starts), rank) for k, rank in low_rank.items()}
        if space.settings.plain_sgd:
            self.dense |= {
                key: Dense(self.tensors[key]) for key in trained if key in plan.dense and key not in low_rank
            }
        self.leaves = [key for key in trained if key not in self.dense]
        anchors = [request.anchor for request in requests if request.anchor]
        if all(anchor is anchors[0] for anchor in anchors):
            anchors = anchors[:1]
        self.anchors = {key: stack(plan, key, anchors, space.device) for key in first.anchor or () if key in trained}

    def train(self) -> None:
        settings, mu, width = self.space.settings, self.requests[0].mu, 0
        optimizer = StackedOptimizer(settings, mu, self.anchors)
        for batch in self.feed:
            if width != self.feed.step.width:
                width = self.feed.step.width
                self.model = {key: value[:width].detach() for key, value in self.tensors.items()} | self.dense
                leaves = [self.model[key].requires_grad_() for key in self.leaves]
            terms = self._terms(batch)
            self.feed.record(terms)
            gradients = iter(self._gradients(terms, leaves + [y for d in self.dense.values() for y in d.outputs]))
            with torch.no_grad():
                reached = {key: gradient for key, gradient in zip(self.leaves, gradients) if gradient is not None}
                optimizer.step({key: self.model[key] for key in reached}, list(reached.values()))
                for key, dense in self.dense.items():
                    pull = self.lr * mu if key in self.anchors else 0.0
                    keep = 1 - self.lr * settings.weight_decay - pull
                    dense.descend([next(gradients) for _ in dense.outputs], self.lr, keep)
                    if pull:
                        dense.weight[:width].add_(self.anchors[key][:width], alpha=pull)

    def _results(self) -> Iterator[Trained]:
        frozen = self.requests[0].frozen - self.layout.buffers
        low_rank = {key: dense for key, dense in self.dense.items() if isinstance(dense, LowRank)}
        for matrix in low_rank.values():
            matrix.close()
        changed = {key: value for key, value in self.tensors.items() if key not in frozen}
        ends = Ends([request.carry[0] for request in self.requests], changed, low_rank)
        for slot, (terms, finite) in enumerate(zip(self.feed.mean_losses(), ends.surely_finite())):
            yield Trained((Slot(ends, slot),), terms, finite)


class CustomStack(Stack):
    """Training by a method's own step."""

    def __init__(self, space: Workspace, plan: Plan, requests: Sequence[Train]) -> None:
        super().__init__(space, plan, requests)
        self.parts = tuple(
            Stacked({key: stack(plan, key, column, space.device) for key in column[0]}, self.layout)
            for column in zip(*(request.carry for request in requests))
        )
        given = {key: value for part in reversed(self.parts) for key, value in part._tensors.items()}
        self.buffers = {key: given[key] for key in self.layout.buffers}
        self.finished: dict[int, tuple[Stacked, ...]] = {}
        self.pending: Batch | None = None

    def train(self) -> None:
        step, single, width = self.requests[0].step, isinstance(self.requests[0].start, Weights), len(self.requests)
        assert step
        for batch in self.feed:
            if width != self.feed.step.width:
                self.finished |= dict.fromkeys(range(self.feed.step.width, width), self.parts)
                width = self.feed.step.width
                self.parts = tuple(part.narrow(width) for part in self.parts)
            self.pending = batch
            result = step(self.parts[0] if single else self.parts, batch, self)
            self.parts = tuple(Stacked(part._tensors, part.layout) for part in ((result,) if single else result))

    def grad(self, weights: Weights, batch: Batch, fixed: Weights | None = None) -> Weights:
        counts, width = batch is self.pending, self.feed.step.width
        leaves = {key: value.detach().requires_grad_() for key, value in weights.parameters()._tensors.items()}
        buffers = {key: value[:width] if counts else value[:width].clone() for key, value in self.buffers.items()}
        self.model = ({} if fixed is None else fixed._tensors) | leaves | buffers
        terms = self._terms(batch)
        if counts:
            self.pending = None
            self.feed.record(terms)
        gradients = zip(leaves.items(), self._gradients(terms, list(leaves.values())))
        return weights | Stacked({k: torch.zeros_like(v) if g is None else g for (k, v), g in gradients}, self.layout)

    def _results(self) -> Iterator[Trained]:
        for slot, terms in enumerate(self.feed.mean_losses()):
            parts = (part._tensors.items() for part in self.finished.get(slot, self.parts))
            ends = ({key: self.buffers.get(key, value)[slot].cpu() for key, value in part} for part in parts)
            yield Trained(tuple(Weights(tensors, self.layout) for tensors in ends), terms)
