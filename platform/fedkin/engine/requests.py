"""What a coroutine may await, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from fedkin.core.rows import Rows
from fedkin.core.settings import OptimiserSettings
from fedkin.core.weights import Weights
from fedkin.engine.context import Context, Network
from fedkin.engine.readout import Readout
from fedkin.inspection.head_split import View


class Batch(NamedTuple):
    x: Tensor
    y: Tensor


class Ops(Protocol):
    """What a custom `loss` or `step` may do. It is written for one client, and sees that client's real batch alone."""

    @property
    def lr(self) -> float:
        """The rate of this training."""

    @property
    def context(self) -> Any:
        """The constants that were passed as `context`."""

    @property
    def parts(self) -> range:
        """Stands for each of the `Weights` that are trained together, as the `of` of a pass."""

    def forward(self, x: Tensor, of: Network = 0) -> Tensor:
        """In a `loss`: the output of the model in training, of another part, or of frozen `Weights` in eval mode."""

    def features(self, x: Tensor, of: Network = 0) -> Tensor:
        """Likewise, what its last layer reads: [rows, width]."""

    def head(self, z: Tensor, of: Network = 0) -> Tensor:
        """Likewise, the logits for features. `of` needs only its last layer."""

    def criterion(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The task's loss of each row."""

    def link(self, logits: Tensor) -> Tensor:
        """The task's prediction from logits: probabilities, or a standardised measurement."""

    def augment(self, x: Tensor) -> Tensor:
        """A random variation of each row."""

    def draw(self) -> Batch:
        """Another random batch of the same length, from `extra` if that was given."""

    def grad(self, weights: Weights, batch: Batch, fixed: Weights | None = None) -> Weights:
        """In a `step` or `gradient`: the mean loss's gradient, which `train.short_batch` scales in a short step.

        `fixed` supplies the layers that `weights` lacks.
        """


Loss = Callable[[Batch, Ops], Tensor | tuple[Tensor | float, ...]]
Step = Callable[[Any, Batch, Ops], Any]


@dataclass(frozen=True)
class Trained:
    carry: tuple[Weights, ...]
    terms: tuple[float, ...]
    """The mean over all rows seen of each term of the loss."""
    finite: bool = True
    """Whether the weights and the loss are. `train` raises an error if not."""

    @property
    def weights(self) -> Weights:
        return self.carry[0]

    @property
    def loss(self) -> float:
        return sum(self.terms)


class DpSgdSettings(NamedTuple):
    """DP-SGD's C and z."""

    clip: float
    noise: float


class Request:
    def __await__(self) -> Generator[Any, Any, Any]:
        return (yield self)

    def kind(self) -> Hashable:
        """Requests of one kind can be served by one computation."""
        raise NotImplementedError


@dataclass(eq=False)
class Train(Request):
    start: Weights | tuple[Weights, ...]
    rows: Rows
    stream: tuple[object, ...]
    """The key of all its randomness."""
    epochs: range
    mu: float = 0.0
    anchor: Weights | None = None
    frozen: frozenset[str] = frozenset()
    loss: Loss | None = None
    step: Step | None = None
    extra: Rows | None = None
    only_steps: tuple[int, ...] | None = None
    """In a sample for verification, the steps that are taken."""
    context: Context = field(default_factory=Context)
    optimiser: OptimiserSettings | None = None
    descends: bool = False
    """Whether what `step` gives is a gradient for the optimiser, and not the next weights."""
    private: DpSgdSettings | None = None
    people: np.ndarray | None = None
    """Under DP-SGD, a number for the person of each row, unless each row is one."""

    verb = "trains"

    @property
    def carry(self) -> tuple[Weights, ...]:
        return (self.start,) if isinstance(self.start, Weights) else self.start

    @property
    def model(self) -> str:
        return self.carry[0].layout.model

    @cached_property
    def networks(self) -> list[Any]:
        """By their places. A step's parts together are the model."""
        model = self.carry[0]
        for part in self.carry[1:] if self.step else ():
            model = part | model if part.layout.model == self.model else model
        return [*([model] if self.step else self.carry), *self.context.leaves]

    @property
    def parts(self) -> range:
        return range(1 if self.step else len(self.carry))

    @property
    def trained(self) -> list[str]:
        """The parameters that the optimiser moves, by `name_in`."""
        names = (
            name_in(place, key)
            for place, part in enumerate(self.carry)
            for key in part.parameters()
        )
        return [name for name in names if name not in self.frozen]

    @property
    def anchors(self) -> dict[str, Tensor]:
        """For the first part of the anchor's model, by `name_in`."""
        if not self.anchor:
            return {}
        place = next(
            (
                i
                for i, part in enumerate(self.carry)
                if part.layout.model == self.anchor.layout.model
            ),
            0,
        )
        return {name_in(place, key): value for key, value in self.anchor.items()}

    def kind(self) -> Hashable:
        return self.subject(), self.mu, self.step, self.optimiser, self.private

    def subject(self) -> Hashable:
        """Its kind, less the numbers that may change from call to call. This is what is verified."""
        keys = (
            tuple((x.layout.model, frozenset(x)) for x in self.carry)
            if self.step or self.carry[1:]
            else None
        )
        targets = [
            (rows.labels.dtype, rows.labels.shape[1:])
            for rows in (self.rows, self.extra)
            if rows is not None
        ]
        code = _code_of(self.loss), _code_of(self.step), self.descends, self.context.form
        return (
            "train",
            self.model,
            keys,
            frozenset(self.anchors),
            self.frozen,
            (self.optimiser or ())[1:],
            code,
            *targets,
        )


def name_in(place: int, key: str) -> str:
    """A tensor's name among those of all parts."""
    return f"{place}/{key}" if place else key


def _code_of(function: Any) -> Any:
    if isinstance(function, partial):
        return _code_of(function.func)
    return getattr(function, "__code__", type(function))


@dataclass(eq=False)
class Predict(Request):
    """Logits, or features, in eval mode."""

    weights: Weights
    rows: Rows
    view: View = "whole"

    verb = "predicts"

    @property
    def model(self) -> str:
        return self.weights.layout.model

    def kind(self) -> Hashable:
        return "predict", self.model, self.view

    subject = kind


@dataclass(eq=False)
class Inspect(Request):
    """Whatever `function(module, inputs)` makes of a plain module in eval mode, and of each of `rows`."""

    weights: Weights
    rows: tuple[Rows, ...]
    function: Callable[..., Any]

    def kind(self) -> Hashable:
        return "inspect"


@dataclass(eq=False)
class Read(Request):
    """The logits that a method's readout makes of features."""

    weights: Weights
    features: Tensor
    readout: Readout
    context: Context

    def kind(self) -> Hashable:
        return "read"
