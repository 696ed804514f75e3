"""Runs a function, and writes down its ATen operations as it calls them: `linear` stays whole, as does `lstm`.

torch's own `make_fx` would do, but it loads the compiler and sympy, which takes longer than most small runs.
"""
# ruff: noqa: SLF001

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fedkin.engine.refusals import Unstackable

aten = torch.ops.aten
_KEYS: Any = torch._C.DispatchKey
AUTOGRAD = (_KEYS.AutogradFunctionality, _KEYS.ADInplaceOrView)
"""Where torch takes an operation apart. Without these, it reaches a dispatch mode whole."""


def _autograd(enabled: bool) -> Any:
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in AUTOGRAD:
        excluded = excluded.remove(key) if enabled else excluded.add(key)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def _outline(value: Tensor) -> Tensor:
    if value.layout != torch.strided:
        raise Unstackable("it uses a sparse tensor")
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


class _Plainly(TorchFunctionMode):
    """Under any such mode, torch's Transformer layers leave out their fused kernels for inference."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch._C._is_any_autocast_enabled():
            raise Unstackable("it sets its own precision")
        return func(*args, **(kwargs or {}))


class _OperationRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph, self.constants = fx.Graph(), nn.Module()
        self._nodes: dict[int, tuple[fx.Node, Tensor]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would load its compiler, only to tell it to stay out

    def bind(self, node: fx.Node, value: Any) -> None:
        node.meta |= {
            "val": tree_map_only(Tensor, _outline, value),
            "grad": torch.is_grad_enabled(),
        }
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node, value
        for place, part in enumerate(value) if isinstance(value, tuple | list) else ():
            self.bind(self.graph.call_function(operator.getitem, (node, place)), part)

    def node_of(self, value: Tensor) -> fx.Node:
        if id(value) not in self._nodes:
            setattr(self.constants, name := f"constant{len(self._nodes)}", value)
            self.bind(self.graph.create_node("get_attr", name), value)
        return self._nodes[id(value)][0]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = aten.lift_fresh_copy.default if func is aten.lift_fresh.default else func
        sources, options = tree_map_only(Tensor, self.node_of, (tuple(args), kwargs or {}))
        with _autograd(True):
            result = func(*args, **(kwargs or {}))
        if all(part is None or isinstance(part, Tensor) for part in tree_leaves(result)):
            self.bind(self.graph.call_function(func, sources, options), result)
        elif func.overloadpacket not in (aten.result_type, aten.promote_types, aten.can_cast):
            raise Unstackable(
                f"it calls {func.overloadpacket.__name__}, which a trace does not follow"
            )
        return result


def record(function: Callable[[], Tensor], inputs: Sequence[Tensor]) -> fx.GraphModule:
    """The graph has a placeholder for each of `inputs`, and holds any other tensor that `function` reads.

    A node's `meta` has `val`, a tensor like its value but without memory, and `grad`, the grad mode that it ran in.
    """
    recorder = _OperationRecorder()
    for place, value in enumerate(inputs):
        recorder.bind(recorder.graph.placeholder(f"input{place}"), value)
    with _autograd(False), _Plainly(), recorder:
        result = function()
    recorder.graph.output(recorder.node_of(result))
    return fx.GraphModule(recorder.constants, recorder.graph)
