"""What a forward pass does, call by call.

The transcripts at two batch lengths show whether the length matters to the pass.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from fedkin.engine.compile.nodes import name_of
from fedkin.engine.refusals import Unstackable
from fedkin.engine.torch_internals import SET_GRAD_ENABLED, UNSAFE_VIEW
from fedkin.inspection.module_tools import tensors_of

SIZE_QUERIES = {"shape", "size", "__len__", "numel", "nelement", "stride", "nbytes"}

# fmt: off
PROPERTY_QUERIES = {
    "dim", "ndim", "ndimension", "dtype", "device", "layout", "type", "element_size", "get_device",
    "requires_grad", "is_floating_point", "is_complex", "is_contiguous", "is_nested", "is_sparse",
    "is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu", "is_quantized", "result_type", "__hash__",
}
SHAPING = {
    "view", UNSAFE_VIEW, "reshape", "unflatten", "expand", "broadcast_to", "repeat", "tile",
    "zeros", "ones", "new_zeros", "new_ones",
}
"""The calls whose arguments are sizes, which may grow with the number of rows."""
# fmt: on

HARMLESS = SIZE_QUERIES | PROPERTY_QUERIES | {"__setitem__", SET_GRAD_ENABLED}
"""The calls that give no tensor, but take no tensor's values out of torch either."""

ESCAPE_REASONS = {
    "__bool__": "it branches on a tensor's value",
    "register_hook": "it has a hook on a gradient",
    "data": "it uses a tensor's .data, which a trace does not follow",
}


class TranscriptEntry(NamedTuple):
    """One call with its arguments in a flat list. A tensor appears as the name of its origin."""

    name: str
    arguments: list[Any]


class Transcript(NamedTuple):
    """The calls of one pass over a batch of `rows` rows."""

    rows: int
    calls: list[TranscriptEntry]

    @property
    def reads_sizes(self) -> bool:
        """Whether the pass looked at the size of any tensor."""
        return any(call.name in SIZE_QUERIES for call in self.calls)

    def matches(self, other: "Transcript") -> bool:
        """Say whether both make the same calls, but for sizes that grow with the rows."""

        def same_argument(name: str, a: Any, b: Any) -> bool:
            if a == b:
                return True
            are_sizes = name in SHAPING and type(a) is int and type(b) is int
            return are_sizes and a * other.rows == b * self.rows

        def same_call(a: TranscriptEntry, b: TranscriptEntry) -> bool:
            if a.name != b.name or len(a.arguments) != len(b.arguments):
                return False
            return all(same_argument(a.name, *pair) for pair in zip(a.arguments, b.arguments))

        return len(self.calls) == len(other.calls) and all(map(same_call, self.calls, other.calls))


def of_pass(module: nn.Module, x: Tensor, training: bool) -> Transcript:
    """Run a module on a batch, and return the transcript of its calls to torch.

    Raises:
        Unstackable: If the pass does anything that a trace would miss.
    """
    recorder = _CallRecorder(tensors_of(module) | {"input": x})
    with torch.set_grad_enabled(training), recorder:
        logits = module(x)
    if recorder.escapes:
        name = recorder.escapes[0]
        unfollowed = f"it calls {name.strip('_')}, which a trace does not follow"
        raise Unstackable(ESCAPE_REASONS.get(name, unfollowed))
    function = custom_backward([logits])
    if function:
        raise Unstackable(f"it has a backward pass of its own ({function})")
    return Transcript(len(x), recorder.calls)


def of_graph(graph: fx.Graph, rows: int) -> Transcript:
    """Return the transcript of a graph that was traced on `rows` rows."""
    calls = []
    for node in graph.nodes:
        arguments = _flatten((node.args, node.kwargs))
        comparable = [value.name if isinstance(value, fx.Node) else value for value in arguments]
        calls.append(TranscriptEntry(name_of(node), comparable))
    return Transcript(rows, calls)


def custom_backward(results: Iterable[Tensor], stop: Iterable[Any] = ()) -> str | None:
    """Return the name of a custom `autograd.Function` that some results depend on, if any.

    The search goes back through autograd's graph, as far as the nodes in `stop`.
    """
    pending: list[Any] = [result.grad_fn for result in results]
    visited = {None, *stop}
    while pending:
        node = pending.pop()
        if node in visited:
            continue
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return type(node).__name__
        visited.add(node)
        pending += [source for source, _ in node.next_functions]
    return None


def _flatten(value: Any) -> Iterator[Any]:
    """Yield the items of nested arguments, in a form that `==` can compare."""
    if isinstance(value, dict):
        yield from _flatten(list(value.items()))
    elif isinstance(value, slice):
        yield from _flatten((value.start, value.stop, value.step))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _flatten(item)
    elif isinstance(value, np.ndarray):
        yield value.tobytes()
    elif isinstance(value, float) and value != value:
        yield "nan"
    else:
        yield value


class _CallRecorder(TorchFunctionMode):
    """Writes down each call to torch, and the names of those that a trace would not follow."""

    def __init__(self, named_tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self._origins = {id(value): (key, value) for key, value in named_tensors.items()}
        """Each tensor's name by its `id`. The tensor is kept too, so that no `id` is used again."""
        self.calls: list[TranscriptEntry] = []
        self.escapes: list[str] = []

    def _origin(self, value: Tensor) -> str:
        if id(value) not in self._origins:
            self._origins[id(value)] = (f"tensor {len(self._origins)}", value)
        return self._origins[id(value)][0]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", str(func))
        if name in ("__get__", "__set__"):  # It is a property.
            name = func.__self__.__name__
        arguments = [
            self._origin(value) if isinstance(value, Tensor) else value
            for value in _flatten((args, kwargs))
        ]
        outputs = [self._origin(value) for value in _flatten(result) if isinstance(value, Tensor)]
        self.calls.append(TranscriptEntry(name, arguments))
        if name in ("data", "grad") or not (outputs or name in HARMLESS):
            self.escapes.append(name)
        return result
