"""A custom loss or step that runs once for a whole stack, for as long as it cannot tell.

Its batch holds every client's rows and their padding, as `RowWise` tensors. These allow only operations that are known
to treat each row by itself. Any other, and any look at the number of rows, raises `NotRowWise` before it has a result.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fedkin.engine.refusals import NotRowWise
from fedkin.engine.requests import Batch

PROPERTIES = {"dtype", "device", "ndim", "dim", "is_floating_point", "is_cuda", "requires_grad"}
ELEMENTWISE = set(
    """add sub rsub mul div truediv rdiv neg pow rpow square sqrt rsqrt reciprocal exp expm1 log log1p log2 xlogy abs
    sign clamp clamp_min clamp_max clip maximum minimum lerp eq ne lt le gt ge and or invert logical_not logical_and
    logical_or relu leaky_relu gelu silu softplus sigmoid log_sigmoid tanh sin cos acos nan_to_num masked_fill where
    float double long int bool detach clone contiguous zeros_like ones_like full_like""".split()  # noqa: SIM905
)
PAIRWISE = {"kl_div", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
PAIRWISE |= {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
# For each operation along an axis, the place of its argument `dim`.
ALONG = dict.fromkeys(
    ["softmax", "log_softmax", "logsumexp", "sum", "mean", "prod", "var", "std", "cumsum"], 1
)
ALONG |= dict.fromkeys(
    ["max", "min", "amax", "amin", "argmax", "argmin", "any", "all", "sort", "argsort"], 1
)
ALONG |= dict.fromkeys(
    ["gather", "scatter", "flatten", "squeeze", "unsqueeze", "cat", "stack", "size"], 1
)
ALONG |= dict.fromkeys(
    ["norm", "linalg_norm", "linalg_vector_norm", "normalize", "cosine_similarity"], 2
)
ALONG |= dict.fromkeys(["topk", "chunk", "split"], 2)


class _Shape:
    """A stack's shape, without the number of rows."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self._sizes = sizes

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, place: Any) -> Any:
        chosen = range(len(self._sizes))[place]
        if chosen == 0 or (isinstance(chosen, range) and 0 in chosen):
            raise NotRowWise("the batch's length")
        return self._sizes[place]

    def __eq__(self, other: object = None) -> Any:
        raise NotRowWise("the batch's length")

    __repr__ = __iter__ = __eq__


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _tensors(value)
        elif isinstance(value, Tensor):
            yield value


def _broadcasts(tensors: list[Tensor]) -> bool:
    """Whether rows meet only their own row of other tensors."""
    dims = max(x.dim() for x in tensors)
    return all(
        x.dim() == dims if isinstance(x, RowWise) else x.dim() < dims or len(x) == 1
        for x in tensors
    )


def _indexes_rows(x: Tensor, index: Any) -> bool:
    first, *rest = index if isinstance(index, tuple) else (index,)
    plain = all(part is None or part is ... or isinstance(part, int | slice) for part in rest)
    if isinstance(x, RowWise):
        whole = first is ... and sum(part is not None for part in rest) < x.dim()
        return plain and (whole or (isinstance(first, slice) and first == slice(None)))
    return plain and isinstance(first, RowWise) and first.dtype in (torch.int64, torch.int32)


def _keeps_rows_apart(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    tensors = list(_tensors([*args, *kwargs.values()]))
    first, bare = tensors[0], name.strip("_")
    if name in PROPERTIES:
        return True
    learned = (
        any(x.requires_grad and not isinstance(x, RowWise) for x in tensors)
        and torch.is_grad_enabled()
    )
    if learned or "out" in kwargs or name in ("__bool__", "__int__", "__float__"):
        return False
    if name == "__getitem__":
        return _indexes_rows(*args)
    if bare in ELEMENTWISE or (name in PAIRWISE and kwargs.get("reduction") == "none"):
        written = name == f"{bare}_" and not isinstance(first, RowWise)
        return not written and (name != "where" or len(args) == 3) and _broadcasts(tensors)
    if not isinstance(first, RowWise):
        return False
    if name in ALONG:
        given = (
            args[ALONG[name]]
            if len(args) > ALONG[name]
            else kwargs.get("dim", kwargs.get("start_dim"))
        )
        dims, count = (
            given if isinstance(given, tuple | list) else [given],
            first.dim() + (name in ("unsqueeze", "stack")),
        )
        along = bool(dims) and all(type(dim) is int and dim % count for dim in dims)
        return along and all(isinstance(x, RowWise) and x.dim() == first.dim() for x in tensors)
    if name in ("cross_entropy", "nll_loss"):
        return (
            kwargs.get("reduction") == "none"
            and first.dim() > 1
            and isinstance(tensors[1], RowWise)
        )
    if name in ("matmul", "mm", "linear", "cdist"):
        return first.dim() > 1 and all(
            not isinstance(x, RowWise) and x.dim() <= 2 for x in tensors[1:]
        )
    if name in ("view", "reshape"):
        sizes = args[1] if isinstance(args[1], tuple | list) else args[1:]
        return sizes[0] == -1 and torch.Size(sizes[1:]).numel() == first[0].numel()
    if name == "one_hot":
        return (args[1] if args[1:] else kwargs.get("num_classes", -1)) > 0
    return name in ("to", "type_as")


class RowWise(Tensor):
    """A tensor whose first axis is the rows of a whole stack."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        with torch._C.DisableTorchFunctionSubclass():
            if name == "shape":
                return _Shape(args[0].shape)
            if not _keeps_rows_apart(name, args, kwargs or {}):
                raise NotRowWise(
                    "the batch's length" if name in ("__len__", "size", "numel") else name
                )
            result = func(
                *map(_plain, args), **{key: _plain(value) for key, value in (kwargs or {}).items()}
            )
        if isinstance(result, tuple):
            return type(result)(list(map(guarded, result)))
        return guarded(result) if isinstance(result, Tensor) else result


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.as_subclass(Tensor) if isinstance(value, RowWise) else value


def guarded(x: Tensor) -> Tensor:
    return x.as_subclass(RowWise)


def unguarded(x: Any, like: Tensor | None = None) -> Tensor:
    """`like` is a batch whose shape it must have, without a gradient."""
    if not isinstance(x, RowWise):
        raise NotRowWise("a value that is not made from the batch's rows")
    plain = x.as_subclass(Tensor)
    if like is not None and (
        plain.requires_grad or (plain.shape, plain.dtype) != (like.shape, like.dtype)
    ):
        raise NotRowWise("an input that is not shaped like the batch")
    return plain


def row_wise(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A function of ours that treats each row by itself, for `RowWise` arguments."""
    return lambda *args, **kwargs: guarded(
        function(*map(unguarded, args), **{k: unguarded(x) for k, x in kwargs.items()})
    )


def terms(loss: Any) -> list[Tensor]:
    found = list(map(unguarded, loss if isinstance(loss, tuple) else (loss,)))
    if any(term.dim() != 1 for term in found):
        raise NotRowWise("a term with several values for a row")
    return found


def guarded_batch(batch: Batch) -> Batch:
    return Batch(*map(guarded, batch))
