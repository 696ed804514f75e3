"""What a coroutine may await, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from fedkin.rows import Rows
from fedkin.weights import Weights


class Batch(NamedTuple):
    x: Tensor
    y: Tensor


class Ops(Protocol):
    """What a custom `loss` or `step` may do. Rows are independent: never reduce over a batch."""

    @property
    def lr(self) -> float:
        """`train.lr`."""

    def forward(self, x: Tensor) -> Tensor:
        """In a `loss`: the logits of the model in training."""

    def criterion(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The task's loss of each row."""

    def augment(self, x: Tensor) -> Tensor:
        """A random variation of each row."""

    def draw(self) -> Batch:
        """Another random batch of the same length, from `extra` if that was given."""

    def grad(self, weights: Weights, batch: Batch, fixed: Weights | None = None) -> Weights:
        """In a `step`: the gradient of the mean loss. `fixed` supplies the layers that `weights` lacks."""


Loss = Callable[[Batch, Ops], Tensor | tuple[Tensor, ...]]
Step = Callable[[Any, Batch, Ops], Any]


@dataclass(frozen=True)
class Trained:
    carry: tuple[Weights, ...]
    terms: tuple[float, ...]
    """The mean over all rows seen of each term of the loss."""
    _checked: bool = False
    """Whether the engine has already found the weights finite."""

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

    @property
    def carry(self) -> tuple[Weights, ...]:
        return (self.start,) if isinstance(self.start, Weights) else self.start

    @property
    def model(self) -> str:
        return self.carry[0].layout.model

    def kind(self) -> Hashable:
        keys = tuple(frozenset(part) for part in self.carry) if self.step else None
        targets = [(rows.labels.dtype, rows.labels.shape[1:]) for rows in (self.rows, self.extra) if rows is not None]
        anchored = frozenset(self.anchor or ())
        return "train", self.model, keys, self.mu, anchored, self.frozen, self.loss, self.step, *targets


@dataclass(eq=False)
class Predict(Request):
    """Logits in eval mode."""

    weights: Weights
    rows: Rows

    def kind(self) -> Hashable:
        return "predict", self.weights.layout.model


@dataclass(eq=False)
class Inspect(Request):
    """Whatever `function(module, inputs)` makes of a plain module in eval mode, and of each of `rows`."""

    weights: Weights
    rows: tuple[Rows, ...]
    function: Callable[..., Any]

    def kind(self) -> Hashable:
        return "inspect"


class Unstackable(Exception):
    """Says why something must run on the eager path."""
