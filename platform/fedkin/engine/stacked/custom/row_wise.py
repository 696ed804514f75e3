"""A custom loss or step that runs once for a whole stack, for as long as it cannot tell.

Its batch holds every client's rows and their padding, as `RowWise` tensors. These allow only
operations that are known to treat each row by itself. Any other operation, and any look at the
number of rows, raises `NotRowWise` before it has a result.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fedkin.engine.refusals import NotRowWise
from fedkin.engine.requests import Batch
from fedkin.engine.torch_internals import without_tensor_subclasses

BATCH_LENGTH = "the batch's length"

PROPERTIES = {
    "dtype",
    "device",
    "ndim",
    "dim",
    "is_floating_point",
    "is_cpu",
    "is_cuda",
    "requires_grad",
}

# fmt: off
ELEMENTWISE = {
    "add", "sub", "rsub", "mul", "div", "truediv", "rdiv", "neg", "pow", "rpow", "square", "sqrt",
    "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p", "log2", "xlogy", "abs", "sign", "clamp",
    "clamp_min", "clamp_max", "clip", "maximum", "minimum", "lerp", "eq", "ne", "lt", "le", "gt",
    "ge", "and", "or", "invert", "logical_not", "logical_and", "logical_or", "relu", "leaky_relu",
    "gelu", "silu", "softplus", "sigmoid", "log_sigmoid", "tanh", "sin", "cos", "acos",
    "nan_to_num", "masked_fill", "where", "float", "double", "long", "int", "bool", "detach",
    "clone", "contiguous", "zeros_like", "ones_like", "full_like",
}
ELEMENTWISE_LOSSES = {
    "kl_div", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
}
_DIM_IS_SECOND = (
    "softmax", "log_softmax", "logsumexp", "sum", "mean", "prod", "var", "std", "cumsum", "max",
    "min", "amax", "amin", "argmax", "argmin", "any", "all", "sort", "argsort", "gather", "scatter",
    "flatten", "squeeze", "unsqueeze", "cat", "stack", "size",
)
_DIM_IS_THIRD = (
    "norm", "linalg_norm", "linalg_vector_norm", "normalize", "cosine_similarity", "topk", "chunk",
    "split",
)
# fmt: on

DIM_POSITIONS = dict.fromkeys(_DIM_IS_SECOND, 1) | dict.fromkeys(_DIM_IS_THIRD, 2)
"""For each operation along an axis, the index of `dim` among its arguments."""


class RowWise(Tensor):
    """A tensor whose first axis is the rows of a whole stack."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":  # It is a property.
            name = func.__self__.__name__
        with without_tensor_subclasses():
            if name == "shape":
                return _ShapeWithoutRows(args[0].shape)
            if not _keeps_rows_apart(name, args, kwargs):
                raise NotRowWise(BATCH_LENGTH if name in ("__len__", "size", "numel") else name)
            plain_kwargs = {key: _plain(value) for key, value in kwargs.items()}
            result = func(*map(_plain, args), **plain_kwargs)
        if isinstance(result, tuple):
            return type(result)([guarded(item) for item in result])
        return guarded(result) if isinstance(result, Tensor) else result


def guarded(x: Tensor) -> Tensor:
    """Return a tensor as a `RowWise` one."""
    return x.as_subclass(RowWise)


def guarded_batch(batch: Batch) -> Batch:
    """Return a batch of `RowWise` tensors."""
    return Batch(guarded(batch.x), guarded(batch.y))


def unguarded(x: Any, like: Tensor | None = None) -> Tensor:
    """Return a `RowWise` tensor as a plain one.

    Raises:
        NotRowWise: If it is not `RowWise`. With `like`, also if it has a gradient, or has another
            shape or type than that tensor.
    """
    if not isinstance(x, RowWise):
        raise NotRowWise("a value that is not made from the batch's rows")
    plain = x.as_subclass(Tensor)
    if like is None:
        return plain
    if plain.requires_grad or plain.shape != like.shape or plain.dtype != like.dtype:
        raise NotRowWise("an input that is not shaped like the batch")
    return plain


def row_wise(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let a function of fedkin's that treats each row by itself take `RowWise` arguments."""

    def wrapper(*args: Tensor, **kwargs: Tensor) -> Tensor:
        plain_args = [unguarded(value) for value in args]
        plain_kwargs = {key: unguarded(value) for key, value in kwargs.items()}
        return guarded(function(*plain_args, **plain_kwargs))

    return wrapper


def terms(loss: Any) -> list[Tensor]:
    """Return each term of what a row-wise loss gave, as a plain tensor [rows]."""
    guarded_terms = loss if isinstance(loss, tuple) else (loss,)
    plain_terms = [unguarded(term) for term in guarded_terms]
    if any(term.dim() != 1 for term in plain_terms):
        raise NotRowWise("a term with several values for a row")
    return plain_terms


class _ShapeWithoutRows:
    """The shape of a `RowWise` tensor, which gives out every size but the number of rows."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self._sizes = sizes

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: Any) -> Any:
        axes = range(len(self._sizes))[index]
        if axes == 0 or (isinstance(axes, range) and 0 in axes):
            raise NotRowWise(BATCH_LENGTH)
        return self._sizes[index]

    def __eq__(self, other: object = None) -> Any:
        raise NotRowWise(BATCH_LENGTH)

    __repr__ = __iter__ = __eq__


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.as_subclass(Tensor) if isinstance(value, RowWise) else value


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _tensors_in(value)
        elif isinstance(value, Tensor):
            yield value


def _keeps_rows_apart(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Say whether a call is known to make each row of its result from that row alone."""
    if name in PROPERTIES:
        return True
    tensors = list(_tensors_in([*args, *kwargs.values()]))
    if "out" in kwargs or name in ("__bool__", "__int__", "__float__") or _has_parameter(tensors):
        return False
    if name == "__getitem__":
        return _indexes_within_rows(*args)

    is_unreduced = kwargs.get("reduction") == "none"
    if name.strip("_") in ELEMENTWISE or (name in ELEMENTWISE_LOSSES and is_unreduced):
        return _is_elementwise_call(name, args, tensors)

    first = tensors[0]
    if not isinstance(first, RowWise):
        return False
    if name in DIM_POSITIONS:
        all_row_wise = all(isinstance(x, RowWise) and x.dim() == first.dim() for x in tensors)
        return all_row_wise and _names_other_axes(name, args, kwargs, first.dim())
    if name in ("cross_entropy", "nll_loss"):
        return is_unreduced and first.dim() > 1 and isinstance(tensors[1], RowWise)
    if name in ("matmul", "mm", "linear", "cdist"):
        are_matrices = all(not isinstance(x, RowWise) and x.dim() <= 2 for x in tensors[1:])
        return first.dim() > 1 and are_matrices
    if name in ("view", "reshape"):
        sizes = args[1] if isinstance(args[1], tuple | list) else args[1:]
        return sizes[0] == -1 and torch.Size(sizes[1:]).numel() == first[0].numel()
    if name == "one_hot":  # Without a number of classes, it would take the largest of all rows.
        classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
        return classes > 0
    return name in ("to", "type_as")


def _has_parameter(tensors: list[Tensor]) -> bool:
    """Say whether a tensor of the method's own would collect the gradients of all clients."""
    return torch.is_grad_enabled() and any(
        x.requires_grad and not isinstance(x, RowWise) for x in tensors
    )


def _is_elementwise_call(name: str, args: tuple[Any, ...], tensors: list[Tensor]) -> bool:
    is_in_place = name == f"{name.strip('_')}_"
    if is_in_place and not isinstance(tensors[0], RowWise):
        return False
    if name == "where" and len(args) != 3:  # With one argument, it gives positions.
        return False
    # In broadcasting, a row must meet only its own row, or something that all rows share.
    rank = max(x.dim() for x in tensors)
    for x in tensors:
        has_first_axis = x.dim() == rank
        if isinstance(x, RowWise):
            if not has_first_axis:
                return False
        elif has_first_axis and len(x) != 1:
            return False
    return True


def _names_other_axes(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], rank: int) -> bool:
    """Say whether a call names the axes that it works along, and the rows' is not among them."""
    position = DIM_POSITIONS[name]
    dim = args[position] if len(args) > position else kwargs.get("dim", kwargs.get("start_dim"))
    axes = dim if isinstance(dim, tuple | list) else [dim]
    if name in ("unsqueeze", "stack"):  # They count the axes of their result.
        rank += 1
    return bool(axes) and all(type(axis) is int and axis % rank != 0 for axis in axes)


def _indexes_within_rows(x: Tensor, index: Any) -> bool:
    """Say whether indexing keeps all rows, or looks each row's number up in a shared table."""
    first, *rest = index if isinstance(index, tuple) else (index,)
    if not all(part is None or part is ... or isinstance(part, int | slice) for part in rest):
        return False
    if not isinstance(x, RowWise):
        return isinstance(first, RowWise) and first.dtype in (torch.int64, torch.int32)
    if first is ...:
        return sum(part is not None for part in rest) < x.dim()
    return isinstance(first, slice) and first == slice(None)
