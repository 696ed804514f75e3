"""Gives a method's code copies of all that it receives, so that what it writes reaches nobody else.

Copying a model for each client would cost as much as a short training, and the engine is faster
where it sees that clients start from the very same tensors. So `lend` copies a tensor of some
`Weights` only when the method's code reads it, and `take_back` gives the original again if the copy
is unchanged. The method sees what a deep copy would show.

Lent weights may lie on a GPU. They stay there through arithmetic and selection, and a tensor that
the method's code reads is a copy on the CPU. So a method never meets a device.
"""

# ruff: noqa: SLF001

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Container, ItemsView, Iterable, Iterator, KeysView, ValuesView
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from fedkin.core import trees, uploads
from fedkin.core.devices import to_cpu
from fedkin.core.weights import Scalar, Weights

IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})


def _copy_of(tensor: Tensor) -> Tensor:
    if tensor.requires_grad and tensor.is_leaf:
        return tensor.detach().clone().requires_grad_()
    return tensor.clone()


def same_values(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors have one type, device, shape and content. NaN equals itself."""
    if (first.dtype, first.device, first.shape) != (second.dtype, second.device, second.shape):
        return False
    return first.equal(second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


class _Loan:
    """A tensor that the method's code has been handed. Nobody ever writes to `original`."""

    __slots__ = ("as_lent", "copy", "original")

    def __init__(self, original: Tensor | None, as_lent: Tensor | None, copy: Tensor) -> None:
        self.original = original
        self.as_lent = as_lent
        """The original's values on the device of `copy`."""
        self.copy = copy

    def settled(self) -> Tensor:
        """Return the present value, as a tensor that the method's code cannot reach."""
        if (
            self.original is None
            or self.as_lent is None
            or not same_values(self.as_lent, self.copy)
        ):
            self.original = self.copy.detach().clone()
            self.as_lent = self.original
        return self.original


Book = dict[str, _Loan]
"""The tensors that have been handed out of one lent `Weights`, or out of any selection from it."""


class LentWeights(Weights):
    """Weights whose tensors are copied when they are first read.

    A selection, such as `weights.head()`, shares those copies with the weights that it is from.

    Args:
        source: The originals, which are never written to.
        books: For each key, the book in which its loan is noted. By default all share a new one.
    """

    __slots__ = ("_books", "_source")

    def __init__(self, source: Weights, books: dict[str, Book] | None = None) -> None:
        self._source = source
        self._books = books
        self.layout = source.layout

    def _book_of_each(self) -> dict[str, Book]:
        if self._books is None:
            book: Book = {}
            self._books = dict.fromkeys(self._source._tensors, book)
        return self._books

    def _loans(self) -> dict[str, _Loan]:
        if self._books is None or not any(self._books.values()):
            return {}
        return {key: book[key] for key, book in self._books.items() if key in book}

    def _handed_out(self) -> dict[str, Tensor]:
        self._lend(self._source._tensors)
        return {key: self[key] for key in self._source._tensors}

    def _lend(self, keys: Iterable[str]) -> None:
        """Make the copies of some tensors. Those on a GPU come back together."""
        books = self._book_of_each()
        originals = {key: self._source[key] for key in keys if key not in books[key]}
        for key, on_cpu in to_cpu(originals).items():
            books[key][key] = _Loan(originals[key], on_cpu, _copy_of(on_cpu))

    def readable(self) -> Weights:
        """Return the present values where the method's code would find them, without lending."""
        loans = self._loans()
        unread = {key: value for key, value in self._source.items() if key not in loans}
        return Weights(self.current()._tensors | to_cpu(unread), self.layout)

    def _is_held_on_a_device(self) -> bool:
        return not all(loan.copy.is_cpu for loan in self._loans().values())

    def current(self) -> Weights:
        """Return the present values without copying any, for fedkin to read at once."""
        copies = {key: loan.copy for key, loan in self._loans().items()}
        if not copies:
            return self._source
        return Weights(self._source._tensors | copies, self.layout)

    def settled(self) -> Weights:
        """Return the present values, as weights that the method's code cannot reach."""
        loans = self._loans()
        if not loans:
            return self._source
        values = {key: loan.settled() for key, loan in loans.items()}
        if all(value is self._source[key] for key, value in values.items()):
            return self._source
        return Weights(self._source._tensors | values, self.layout)

    def __getitem__(self, key: str) -> Tensor:
        book = self._book_of_each()[key]
        if key not in book:
            self._lend([key])
        return book[key].copy

    def __iter__(self) -> Iterator[str]:
        return iter(self._source._tensors)

    def __len__(self) -> int:
        return len(self._source._tensors)

    def __contains__(self, key: object) -> bool:
        return key in self._source._tensors

    def keys(self) -> KeysView[str]:
        return self._source._tensors.keys()

    def values(self) -> ValuesView[Tensor]:
        return self._handed_out().values()

    def items(self) -> ItemsView[str, Tensor]:
        return self._handed_out().items()

    def __deepcopy__(self, memo: dict[int, Any]) -> Weights:
        return LentWeights(self.settled())

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights, (self._handed_out(), self.layout)

    def _adopt(self, other: Weights) -> Weights:
        """Lend plain weights too. They are the method's own, so their tensors count as read."""
        if type(other) is not Weights:
            return other
        book = {key: _Loan(None, None, tensor) for key, tensor in other.items()}
        return LentWeights(other, dict.fromkeys(book, book))

    def _overlaid(self, other: Any) -> Weights:
        return LentWeights(
            self._source._overlaid(other._source), self._book_of_each() | other._book_of_each()
        )

    def _select(self, keys: Container[str]) -> Weights:
        books = {key: book for key, book in self._book_of_each().items() if key in keys}
        return LentWeights(self._source._select(keys), books)

    def vector(self) -> Tensor:
        return self.readable().vector()

    def _total(self) -> Tensor:
        return self.readable()._total()

    def with_vector(self, vector: Tensor) -> Weights:
        return self | self.current().with_vector(vector).parameters()

    def _map(self, function: Callable[..., Tensor], *others: Weights) -> Weights:
        for operand in (self, *others):
            if isinstance(operand, LentWeights):
                operand._lend(key for key in self if key not in self.layout.buffers)
        mapped = {
            key: function(self[key], *(other[key] for other in others))
            for key in self
            if key not in self.layout.buffers
        }
        return self | self._newer_buffers(others) | Weights(mapped, self.layout)

    def _update(self, operation: Callable[..., Any], *others: Weights | Scalar) -> Weights:
        """Arithmetic only reads its operands. Its results are new, and nobody has seen them yet."""
        operands = [other.current() if isinstance(other, Weights) else other for other in others]
        result = self.current()._update(operation, *operands)
        if self.layout.buffers:
            buffers = self.only(self.layout.buffers) | self._newer_buffers(others)
            result = result | take_back(buffers)
        if uploads.are_in_use() and self._comes_from_a_step(others):
            return LentWeights(result) | result.parameters()
        return LentWeights(result)

    def _comes_from_a_step(self, others: tuple[Weights | Scalar, ...]) -> bool:
        """Say whether the code holds an operand on a GPU, as a step does, and so its result too."""
        operands = [self._adopt(other) for other in (self, *others) if isinstance(other, Weights)]
        return any(isinstance(x, LentWeights) and x._is_held_on_a_device() for x in operands)

    def _newer_buffers(self, others: tuple[Weights | Scalar, ...]) -> Weights:
        """Return the buffers of another operand, if its BatchNorm has seen more batches."""
        rivals = [self._adopt(other) for other in others if isinstance(other, Weights)]
        buffers = [take_back(rival._select(self.layout.buffers)) for rival in rivals]
        newer = self.current()._newer(buffers)
        return LentWeights(Weights(newer, self.layout))


def _rebuilt(tree: Any, at_leaf: Callable[[Any], Any]) -> Any:
    """Return new containers of the same types, with `at_leaf` applied to each mutable leaf."""
    kind = type(tree)
    if kind is LentWeights or kind is Weights:
        return at_leaf(tree)
    if kind in IMMUTABLE:
        return tree
    if isinstance(tree, (list, tuple)):
        items = [item if type(item) in IMMUTABLE else _rebuilt(item, at_leaf) for item in tree]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if isinstance(tree, dict):
        rebuilt = dict(tree) if kind is dict else copy.copy(tree)
        return _with_rebuilt_values(rebuilt, at_leaf)
    if hasattr(kind, "__dataclass_fields__"):
        rebuilt = object.__new__(kind)
        if not hasattr(rebuilt, "__dict__"):  # it has slots
            return trees.record_of(kind, _with_rebuilt_values(trees.fields_of(tree), at_leaf))
        rebuilt.__dict__.update(_with_rebuilt_values(dict(vars(tree)), at_leaf))
        return rebuilt
    return at_leaf(tree)


def _with_rebuilt_values(mapping: dict[Any, Any], at_leaf: Callable[[Any], Any]) -> dict[Any, Any]:
    for key, value in mapping.items():
        if type(value) not in IMMUTABLE:
            mapping[key] = _rebuilt(value, at_leaf)
    return mapping


def _lent_leaf(leaf: Any) -> Any:
    if type(leaf) is LentWeights:
        return LentWeights(leaf.settled())
    if Weights in type(leaf).__mro__:  # `isinstance` is slow for a Mapping
        return LentWeights(leaf)
    if isinstance(leaf, Tensor):
        return _copy_of(leaf)
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if isinstance(leaf, nn.Module | SimpleNamespace | set | deque | bytearray):
        return copy.deepcopy(leaf)
    return leaf


def _settled_leaf(leaf: Any) -> Any:
    return leaf.settled() if type(leaf) is LentWeights else leaf


def lend(tree: Any) -> Any:
    """Return a copy of a message or a state, for a method's code to do with as it likes."""
    return _rebuilt(tree, _lent_leaf)


def take_back(tree: Any) -> Any:
    """Return what a method's code has given, with plain weights in place of lent ones."""
    # This is by far the commonest case, and the function runs several times for each client.
    if type(tree) is LentWeights:
        return tree.settled()
    return None if tree is None else _rebuilt(tree, _settled_leaf)


def detached(tree: Any) -> Any:
    """Do as `take_back`, for code that goes on running.

    Weights that the code has built itself are copied, since it could still write to them.
    """
    copies: dict[int, Tensor] = {}

    def at_leaf(leaf: Any) -> Any:
        if type(leaf) is not Weights:
            return _settled_leaf(leaf)
        for tensor in leaf.values():
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor.detach().clone()
        return Weights({key: copies[id(tensor)] for key, tensor in leaf.items()}, leaf.layout)

    return _rebuilt(tree, at_leaf)
