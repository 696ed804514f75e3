"""Serves a sample through a stacked path and eagerly, and compares what each made of it."""

import statistics
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fedkin.core import trees
from fedkin.core.weights import Weights
from fedkin.engine import eager
from fedkin.engine.refusals import Unstackable, UnverifiedStack, first_line, out_of_memory
from fedkin.engine.requests import Predict, Train
from fedkin.engine.stacked.results import SlotSum
from fedkin.engine.workspace import Workspace
from fedkin.user_code.snapshot import Snapshot


class Precision(NamedTuple):
    tolerance: float
    """As a share of a tensor's own update, or of the logits."""
    nudge: float
    """Some roundings' worth, as a share of a weight."""


PRECISIONS = {"float32": Precision(2e-3, 1e-6), "bfloat16": Precision(5e-2, 4e-3)}
STORED = 3e-7  # the share of a value itself that storing it in float32 may cost
CANCELLED = 1e-4  # what is left where sums cancel, as in a bias before BatchNorm, as a share of a typical change
NUDGES, NOISES = 3, 4


class StackedPath(Protocol):
    """A way to serve some requests of one kind as stacks."""

    width: int

    @property
    def requests(self) -> Sequence[Any]: ...

    def traits(self) -> Hashable: ...

    def sample(self) -> Sequence[Any]: ...

    def serve(self, requests: Sequence[Any]) -> Iterator[tuple[Any, Any]]: ...


class Mismatch(Unstackable):
    pass


class Effect(NamedTuple):
    change: Tensor
    rounding: float
    """The gap that rounding explains, even where the true change is nothing."""


Effects = dict[tuple[object, ...], Effect]


def _effect(value: Tensor, before: Tensor | float) -> Effect:
    value = value.double().nan_to_num(1e30, 1e30, -1e30)
    before = before.double().nan_to_num(1e30, 1e30, -1e30) if isinstance(before, Tensor) else before
    return Effect(value - before, STORED * float(value.where(value.abs() < 1e30, 0).norm()))


def effects_of(requests: Sequence[Train | Predict], answers: Sequence[Any]) -> Effects:
    """What each request did, with a name for it last. Updates are also summed, as those that are sent are."""
    found: Effects = {}

    def add(place: object, end: Weights, start: Weights) -> None:
        for keys in (list(end.parameters()), [key for key in end if key in end.layout.buffers]):
            own = {key: _effect(end[key], start.get(key, 0.0)) for key in keys}
            typical = statistics.fmean(
                [float(x.change.square().mean().sqrt().nan_to_num()) for x in own.values()] or [0]
            )
            for key, (change, rounding) in own.items():
                found[place, key] = Effect(
                    change, rounding + CANCELLED * typical * change.numel() ** 0.5
                )

    for place, (request, answer) in enumerate(zip(requests, answers)):
        if isinstance(request, Predict):
            found[place, "the logits"] = _effect(answer, 0.0)
            continue
        found[place, "the loss"] = _effect(torch.tensor(answer.terms), 0.0)
        for part, (end, start) in enumerate(zip(answer.carry, request.carry)):
            add((place, part), end, start)
    if trained := [request.carry[0] for request in requests if isinstance(request, Train)]:
        add("sum", _mean([answer.weights for answer in answers]), _mean(trained))
    return found


def _mean(models: Sequence[Weights]) -> Weights:
    total = SlotSum(models[0].layout)
    for share, model in enumerate(models, 1):
        total.add(model, share)
    total.settle()
    return total.mean()


def gaps(found: Effects, expected: Effects) -> dict[Any, float]:
    return {
        name: float((found[name].change - effect.change).norm()) if name in found else float("inf")
        for name, effect in expected.items()
    }


def _nudged(request: Train | Predict, amount: float, generator: torch.Generator) -> Train | Predict:
    def nudge(weights: Weights) -> Weights:
        return weights.map(
            lambda value: value * (1 + amount * torch.randn(value.shape, generator=generator))
        )

    if isinstance(request, Predict):
        return replace(request, weights=nudge(request.weights))
    start = request.start
    return replace(
        request, start=nudge(start) if isinstance(start, Weights) else tuple(map(nudge, start))
    )


def _eagerly(space: Workspace, requests: Sequence[Train | Predict]) -> Effects:
    try:
        answers = [eager.serve(space, request) for request in requests]
    except Exception as error:
        if out_of_memory(error):
            raise
        raise UnverifiedStack(f"a sample of it fails ({first_line(error)})") from error
    if isinstance(requests[0], Train) and not trees.is_finite(answers):
        raise UnverifiedStack("a sample of it diverges")
    return effects_of(requests, answers)


def verify(space: Workspace, path: StackedPath) -> None:
    """Raise `Mismatch` unless the path gives the eager one's updates, buffers, losses and logits. Nothing changes."""
    sample = path.sample()
    state = Snapshot(
        code
        for request in sample
        if isinstance(request, Train)
        for code in (request.loss, request.step)
    )
    precision = PRECISIONS[space.settings.precision if isinstance(sample[0], Train) else "float32"]
    try:
        found = effects_of(sample, [answer for _, answer in path.serve(sample)])
        state.restore()
        expected = _eagerly(space, sample)
        errors, noise = gaps(found, expected), dict.fromkeys(expected, 0.0)
        allowed = {
            k: precision.tolerance * float(e.change.norm()) + e.rounding
            for k, e in expected.items()
        }
        # A ReLU at its corner, BatchNorm on a few rows, or Adam on a gradient that is only rounding, each magnifies
        # rounding. A gap is allowed if the eager path opens one like it to itself when its weights are nudged.
        for attempt in range(NUDGES + 1):
            wrong = [
                name
                for name, error in errors.items()
                if not error <= allowed[name] + NOISES * noise[name]
            ]
            if not wrong:
                return
            if attempt < NUDGES:
                state.restore()
                generator = torch.Generator().manual_seed(attempt)
                nudged = [
                    _nudged(request, precision.nudge * 3**attempt, generator) for request in sample
                ]
                noise = {
                    k: max(gap, noise[k])
                    for k, gap in gaps(_eagerly(space, nudged), expected).items()
                }
    finally:
        state.restore()
    raise Mismatch(
        f"on a sample, stacking it gave other values than plain PyTorch for {wrong[0][-1]}"
    )
