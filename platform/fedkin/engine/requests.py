"""What a coroutine may await, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from fedkin.core.rows import Rows
from fedkin.core.weights import Weights


class Batch(NamedTuple):
    x: Tensor
    y: Tensor


class Ops(Protocol):
    """What a custom `loss` or `step` may do. It is written for one client, and sees that client's real batch alone."""

    @property
    def lr(self) -> float:
        """`train.lr`."""

    def forward(self, x: Tensor) -> Tensor:
        """In a `loss`: the logits of the model in training."""

    def criterion(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The task's loss of each row."""

    def link(self, logits: Tensor) -> Tensor:
        """The task's prediction from logits: probabilities, or a standardised measurement."""

    def augment(self, x: Tensor) -> Tensor:
        """A random variation of each row."""

    def draw(self) -> Batch:
        """Another random batch of the same length, from `extra` if that was given."""

    def grad(self, weights: Weights, batch: Batch, fixed: Weights | None = None) -> Weights:
        """In a `step`: the gradient of the mean loss. `fixed` supplies the layers that `weights` lacks."""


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

    verb = "trains"

    @property
    def carry(self) -> tuple[Weights, ...]:
        return (self.start,) if isinstance(self.start, Weights) else self.start

    @property
    def model(self) -> str:
        return self.carry[0].layout.model

    @property
    def trained(self) -> list[str]:
        """The parameters that the optimiser moves."""
        return [key for key in self.carry[0].parameters() if key not in self.frozen]

    def kind(self) -> Hashable:
        return self.subject(), self.mu, self.step

    def subject(self) -> Hashable:
        """Its kind, less the numbers that may change from call to call. This is what is verified."""
        keys = tuple(frozenset(part) for part in self.carry) if self.step else None
        targets = [(rows.labels.dtype, rows.labels.shape[1:]) for rows in (self.rows, self.extra) if rows is not None]
        anchored = frozenset(self.anchor or ())
        return "train", self.model, keys, anchored, self.frozen, _code_of(self.loss), _code_of(self.step), *targets


def _code_of(function: Any) -> Any:
    if isinstance(function, partial):
        return _code_of(function.func)
    return getattr(function, "__code__", type(function))


@dataclass(eq=False)
class Predict(Request):
    """Logits in eval mode."""

    weights: Weights
    rows: Rows

    verb = "predicts"

    @property
    def model(self) -> str:
        return self.weights.layout.model

    def kind(self) -> Hashable:
        return "predict", self.model

    subject = kind


@dataclass(eq=False)
class Inspect(Request):
    """Whatever `function(module, inputs)` makes of a plain module in eval mode, and of each of `rows`."""

    weights: Weights
    rows: tuple[Rows, ...]
    function: Callable[..., Any]

    def kind(self) -> Hashable:
        return "inspect"
