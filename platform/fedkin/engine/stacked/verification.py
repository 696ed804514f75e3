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
    """How closely two paths must agree in one floating-point format."""

    tolerance: float
    """The gap that is allowed, as a share of a tensor's own update or of the logits."""
    nudge: float
    """A few roundings' worth, as a share of a weight."""


PRECISIONS = {
    "float32": Precision(2e-3, 1e-6),
    "tf32": Precision(1e-2, 5e-4),
    "bfloat16": Precision(5e-2, 4e-3),
}

STORAGE_ERROR = 3e-7
"""The share of a value that storing it in float32 may cost."""

CANCELLATION_ERROR = 1e-4
"""What is left where sums cancel, as in a bias before BatchNorm, as a share of a typical change."""

NUDGES = 3
"""How often the eager path is tried with nudged weights, each time by three times as much."""

NOISE_FACTOR = 4
"""How many times the gap that a nudge opens is allowed between the two paths."""

HUGE = 1e30
"""The number that stands for NaN and infinity, so that they can be subtracted."""


class StackedPath(Protocol):
    """A way to serve some requests of one kind as stacks."""

    width: int
    """The most clients in one stack."""

    @property
    def requests(self) -> Sequence[Any]:
        """The requests, in the order in which they are best served."""

    def traits(self) -> Hashable:
        """Return all that sends requests of one kind through other code. Each value is verified."""

    def sample(self) -> Sequence[Any]:
        """Return a few small requests that reach all the code that the real ones will."""

    def serve(self, requests: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        """Yield each of `requests` with its answer. They are the path's own, or its sample."""


class Mismatch(Unstackable):
    """A stacked path gave other values than the eager one."""


class Effect(NamedTuple):
    """What a request did to one tensor, or the loss or logits that it gave."""

    change: Tensor
    rounding: float
    """The gap that rounding explains, even where the true change is nothing."""


Effects = dict[tuple[object, str], Effect]
"""Effects by whose they are, and by a name for them that a message can show."""


def verify(space: Workspace, path: StackedPath) -> None:
    """Check that a path gives the eager one's updates, buffers, losses and logits on its sample.

    Any state that a method's loss or step changes is put back.

    Raises:
        Mismatch: If the paths disagree.
        UnverifiedStack: If the sample fails or diverges on the eager path.
    """
    sample = path.sample()
    trainings = [request for request in sample if isinstance(request, Train)]
    state = Snapshot(code for request in trainings for code in (request.loss, request.step))
    precision = _precision_of(space, is_training=bool(trainings))
    try:
        actual = _effects_of(space, sample, [answer for _, answer in path.serve(sample)])
        state.restore()
        expected = _eager_effects(space, sample)
        errors = _gaps(actual, expected)
        allowed = {
            name: precision.tolerance * float(effect.change.norm()) + effect.rounding
            for name, effect in expected.items()
        }
        noise = dict.fromkeys(expected, 0.0)
        wrong = _beyond(errors, allowed, noise)

        # Rounding is magnified by a ReLU at its corner, by BatchNorm on a few rows, and by Adam on
        # a gradient that is only rounding. So a gap is allowed if the eager path opens a similar
        # one to itself when its weights are nudged.
        for attempt in range(NUDGES):
            if not wrong:
                break
            state.restore()
            nudged = _nudged(sample, precision.nudge * 3**attempt, seed=attempt)
            for name, gap in _gaps(_eager_effects(space, nudged), expected).items():
                noise[name] = max(gap, noise[name])
            wrong = _beyond(errors, allowed, noise)
    finally:
        state.restore()
    if wrong:
        raise Mismatch(
            f"on a sample, stacking it gave other values than plain PyTorch for {wrong[0]}"
        )


def _precision_of(space: Workspace, is_training: bool) -> Precision:
    """Return the format in which a request is computed. Only training runs under autocast."""
    name = space.settings.precision
    applies = space.device.type != "cpu" if name == "tf32" else is_training
    return PRECISIONS[name if applies else "float32"]


def _beyond(
    errors: dict[Any, float], allowed: dict[Any, float], noise: dict[Any, float]
) -> list[str]:
    """Return the names of the effects whose error is too large, or is NaN."""
    return [
        key[1]
        for key, error in errors.items()
        if not error <= allowed[key] + NOISE_FACTOR * noise[key]
    ]


def _gaps(actual: Effects, expected: Effects) -> dict[Any, float]:
    """Return the distance to each expected effect, which is infinite for one that is missing."""
    gaps = dict.fromkeys(expected, float("inf"))
    for key, effect in expected.items():
        if key in actual:
            gaps[key] = float((actual[key].change - effect.change).norm())
    return gaps


def _eager_effects(space: Workspace, requests: Sequence[Train | Predict]) -> Effects:
    try:
        answers = [eager.serve(space, request) for request in requests]
    except Exception as error:
        if out_of_memory(error):
            raise
        raise UnverifiedStack(f"a sample of it fails ({first_line(error)})") from error
    if isinstance(requests[0], Train) and not trees.is_finite(answers):
        raise UnverifiedStack("a sample of it diverges")
    return _effects_of(space, requests, answers)


def _effects_of(
    space: Workspace, requests: Sequence[Train | Predict], answers: Sequence[Any]
) -> Effects:
    """Return what each request did. The updates are also summed, as those that are sent will be."""
    effects: Effects = {}
    for client, (request, answer) in enumerate(zip(requests, answers)):
        if isinstance(request, Predict):
            effects[client, "the logits"] = _effect(answer)
            continue
        effects[client, "the loss"] = _effect(torch.tensor(answer.terms))
        for part, (end, start) in enumerate(zip(answer.carry, request.carry)):
            effects |= _weight_effects((client, part), end, start)

    starts = [request.carry[0] for request in requests if isinstance(request, Train)]
    if starts:
        ends = [answer.weights for answer in answers]
        means = (_uneven_mean(models, space.device) for models in (ends, starts))
        effects |= _weight_effects("sum", *means)
    return effects


def _weight_effects(owner: object, end: Weights, start: Weights) -> Effects:
    end, start = trees.on_cpu([end, start])
    effects: Effects = {}
    parameters = list(end.parameters())
    buffers = [key for key in end if key in end.layout.buffers]
    for keys in (parameters, buffers):
        by_key = {key: _effect(end[key], start.get(key)) for key in keys}
        sizes = [float(x.change.square().mean().sqrt().nan_to_num()) for x in by_key.values()]
        typical_change = statistics.fmean(sizes or [0])
        for key, (change, rounding) in by_key.items():
            cancellation = CANCELLATION_ERROR * typical_change * change.numel() ** 0.5
            effects[owner, key] = Effect(change, rounding + cancellation)
    return effects


def _effect(after: Tensor, before: Tensor | None = None) -> Effect:
    after = _comparable(after)
    change = after if before is None else after - _comparable(before)
    size = float(after.where(after.abs() < HUGE, 0).norm())
    return Effect(change, STORAGE_ERROR * size)


def _comparable(value: Tensor) -> Tensor:
    return value.double().nan_to_num(HUGE, HUGE, -HUGE)


def _uneven_mean(models: Sequence[Weights], device: torch.device) -> Weights:
    """Return the mean with the shares 1, 2, 3, ..., which would show clients that were swapped."""
    total = SlotSum(models[0].layout, device)
    for share, model in enumerate(models, 1):
        total.add(model, share)
    total.settle()
    return total.mean()


def _nudged(requests: Sequence[Train | Predict], amount: float, seed: int) -> list[Train | Predict]:
    """Return the requests with each weight changed at random, by about this share of itself."""
    generator = torch.Generator().manual_seed(seed)

    def nudge(value: Tensor) -> Tensor:
        return value.cpu() * (1 + amount * torch.randn(value.shape, generator=generator))

    nudged: list[Train | Predict] = []
    for request in requests:
        if isinstance(request, Predict):
            nudged.append(replace(request, weights=request.weights.map(nudge)))
        elif isinstance(request.start, Weights):
            nudged.append(replace(request, start=request.start.map(nudge)))
        else:
            nudged.append(replace(request, start=tuple(part.map(nudge) for part in request.start)))
    return nudged
