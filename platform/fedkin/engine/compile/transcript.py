"""What a forward pass does, call by call. Transcripts at two batch lengths show whether the length matters."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from fedkin.engine.compile.tracing import name_of
from fedkin.engine.refusals import Unstackable
from fedkin.inspection.handling import tensors_of

SIZES = {"shape", "size", "__len__", "numel", "nelement", "stride", "nbytes"}
PROPERTIES = {
    "dim",
    "ndim",
    "ndimension",
    "dtype",
    "device",
    "layout",
    "type",
    "element_size",
    "get_device",
}
PROPERTIES |= {
    "requires_grad",
    "is_floating_point",
    "is_complex",
    "is_contiguous",
    "is_nested",
    "is_sparse",
}
PROPERTIES |= {
    "is_cuda",
    "is_cpu",
    "is_meta",
    "is_mps",
    "is_xpu",
    "is_quantized",
    "result_type",
    "__hash__",
}
EFFECTS = {"__setitem__", "_set_grad_enabled"}
ESCAPES = {
    "__bool__": "it branches on a tensor's value",
    "register_hook": "it has a hook on a gradient",
    "data": "it uses a tensor's .data, which a trace does not follow",
}
SHAPING = {
    "view",
    "_unsafe_view",
    "reshape",
    "unflatten",
    "expand",
    "broadcast_to",
    "repeat",
    "tile",
}
SHAPING |= {"zeros", "ones", "new_zeros", "new_ones"}


class Transcript(NamedTuple):
    rows: int
    calls: list[tuple[str, list[Any]]]
    """Each call's name and arguments. A tensor appears as the name of its origin."""

    @property
    def reads_sizes(self) -> bool:
        return any(name in SIZES for name, _ in self.calls)

    def matches(self, other: "Transcript") -> bool:
        """Whether both do the same, but for shapes that grow with the rows."""

        def same(name: str, a: Any, b: Any) -> bool:
            return bool(a == b) or (
                name in SHAPING and type(a) is type(b) is int and a * other.rows == b * self.rows
            )

        return len(self.calls) == len(other.calls) and all(
            name == theirs and len(a) == len(b) and all(same(name, *pair) for pair in zip(a, b))
            for (name, a), (theirs, b) in zip(self.calls, other.calls)
        )


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | slice):
        value = (
            list(value.items())
            if isinstance(value, dict)
            else (value.start, value.stop, value.step)
        )
    if isinstance(value, tuple | list):
        for item in value:
            yield from _flat(item)
    else:
        yield (
            value.tobytes() if isinstance(value, np.ndarray) else "nan" if _is_nan(value) else value
        )


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and value != value


class _CallRecorder(TorchFunctionMode):
    def __init__(self, known: dict[str, Tensor]) -> None:
        super().__init__()
        self.origins: dict[int, tuple[str, Tensor]] = {
            id(value): (key, value) for key, value in known.items()
        }
        self.calls: list[tuple[str, list[Any]]] = []
        self.escapes: list[str] = []

    def _origin(self, value: Tensor) -> str:
        return self.origins.setdefault(id(value), (f"tensor {len(self.origins)}", value))[0]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", str(func)), func(*args, **(kwargs or {}))
        name = func.__self__.__name__ if name in ("__get__", "__set__") else name
        given = [self._origin(x) if isinstance(x, Tensor) else x for x in _flat((args, kwargs))]
        made = [self._origin(x) for x in _flat(result) if isinstance(x, Tensor)]
        self.calls.append((name, given))
        if name in ("data", "grad") or not (
            made or name in SIZES or name in PROPERTIES or name in EFFECTS
        ):
            self.escapes.append(name)
        return result


def of_pass(module: nn.Module, x: Tensor, training: bool) -> Transcript:
    """Raises `Unstackable` if the pass does anything that a trace would miss."""
    with (
        torch.set_grad_enabled(training),
        _CallRecorder(tensors_of(module) | {"input": x}) as recorder,
    ):
        logits = module(x)
    if recorder.escapes:
        how = recorder.escapes[0]
        raise Unstackable(
            ESCAPES.get(how, f"it calls {how.strip('_')}, which a trace does not follow")
        )
    if own := own_backward([logits]):
        raise Unstackable(f"it has a backward pass of its own ({own})")
    return Transcript(len(x), recorder.calls)


def own_backward(results: Iterable[Tensor], stop: Iterable[Any] = ()) -> str | None:
    """The name of a custom `autograd.Function` on the way to some results, from the nodes in `stop` on."""
    pending: list[Any] = [result.grad_fn for result in results]
    seen = {None, *stop}
    while pending:
        if (step := pending.pop()) not in seen:
            if isinstance(step, torch.autograd.function.BackwardCFunction):
                return type(step).__name__
            seen.add(step)
            pending += [source for source, _ in step.next_functions]
    return None


def of_graph(graph: fx.Graph, rows: int) -> Transcript:
    calls = [(name_of(node), _flat((node.args, node.kwargs))) for node in graph.nodes]
    return Transcript(
        rows,
        [(name, [x.name if isinstance(x, fx.Node) else x for x in given]) for name, given in calls],
    )
