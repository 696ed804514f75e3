"""Runs a function, and writes down the ATen operations as it calls them.

An operation such as `linear` or `lstm` stays whole. torch's own `make_fx` would do, but it loads
the compiler and sympy, which takes longer than most small runs.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from fedkin.engine.refusals import Unstackable
from fedkin.engine.torch_internals import (
    DispatchMode,
    autograd_dispatch,
    is_any_autocast_enabled,
    tree_leaves,
    tree_map_only,
)

aten = torch.ops.aten
TYPE_QUERIES = (aten.result_type, aten.promote_types, aten.can_cast)
"""The operations that give no tensor, but depend on no tensor's values either."""


def record(function: Callable[[], Tensor], inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Call a function, and return the graph of what it did.

    Args:
        function: The function, which closes over `inputs`.
        inputs: The tensors that get a placeholder. The graph holds any other tensor that the
            function reads as a constant.

    Returns:
        The graph. A node's `meta` has `val`, a tensor like its value but without memory, and
        `grad`, the grad mode that it ran in.

    Raises:
        Unstackable: If the function does something that a graph cannot hold.
    """
    recorder = _OperationRecorder()
    for index, value in enumerate(inputs):
        recorder.bind(recorder.graph.placeholder(f"input{index}"), value)
    with autograd_dispatch(False), _ForbidAutocast(), recorder:
        result = function()
    recorder.graph.output(recorder.node_of(result))
    return fx.GraphModule(recorder.constants, recorder.graph)


def _without_memory(value: Tensor) -> Tensor:
    if value.layout != torch.strided:
        raise Unstackable("it uses a sparse tensor")
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


class _ForbidAutocast(TorchFunctionMode):
    """Refuses a pass that sets its own precision.

    Like any such mode, it also makes torch's Transformer layers leave out their fused kernels for
    inference, which the trace relies on.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_any_autocast_enabled():
            raise Unstackable("it sets its own precision")
        return func(*args, **(kwargs or {}))


class _OperationRecorder(DispatchMode):
    """Adds a node to `graph` for each operation."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.constants = nn.Module()
        self._nodes: dict[int, tuple[fx.Node, Tensor]] = {}
        """Each tensor's node by its `id`. The tensor is kept too, so that no `id` is used again."""

    def bind(self, node: fx.Node, value: Any) -> None:
        """Note that `node` stands for `value`. Each item of a sequence gets a node of its own."""
        node.meta["val"] = tree_map_only(Tensor, _without_memory, value)
        node.meta["grad"] = torch.is_grad_enabled()
        if isinstance(value, Tensor):
            self._nodes[id(value)] = (node, value)
        elif isinstance(value, tuple | list):
            for index, item in enumerate(value):
                self.bind(self.graph.call_function(operator.getitem, (node, index)), item)

    def node_of(self, value: Tensor) -> fx.Node:
        """Return the node that stands for a tensor. One that has none becomes a constant."""
        if id(value) not in self._nodes:
            name = f"constant{len(self._nodes)}"
            setattr(self.constants, name, value)
            self.bind(self.graph.create_node("get_attr", name), value)
        return self._nodes[id(value)][0]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.lift_fresh.default:
            func = aten.lift_fresh_copy.default
        kwargs = kwargs or {}
        node_args, node_kwargs = tree_map_only(Tensor, self.node_of, (tuple(args), kwargs))
        with autograd_dispatch(True):
            result = func(*args, **kwargs)
        if all(leaf is None or isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            self.bind(self.graph.call_function(func, node_args, node_kwargs), result)
        elif func.overloadpacket not in TYPE_QUERIES:
            raise Unstackable(
                f"it calls {func.overloadpacket.__name__}, which a trace does not follow"
            )
        return result
