"""A module's forward pass as a torch.fx graph of ATen operations, for one mode and one batch size."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from fedkin.core.seeding import seeded
from fedkin.engine.compile.recording import record
from fedkin.engine.refusals import Unstackable, first_line, out_of_memory
from fedkin.inspection.architecture import Architecture
from fedkin.inspection.handling import load, set_mode

aten = torch.ops.aten
MAX_POOLS = (aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default)
DROPOUTS = ("dropout", "feature_dropout")
ATTENTION = "scaled_dot_product_attention"
RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)


def trace(
    model: Architecture, training: bool, x: Tensor, weights: Mapping[str, Tensor] | None = None
) -> fx.GraphModule:
    """The graph's placeholders are the input and then the model's weights. Its other tensors are constants."""
    module = model.copy().to(x.device)
    set_mode(module, training)
    before = load(module, weights or {})
    inputs = [x.clone(), *(before[key] for key in model.initial)]
    try:
        with seeded("trace", device=x.device), torch.set_grad_enabled(training):
            traced = record(lambda: module(inputs[0]), inputs)
    except Exception as error:
        if out_of_memory(error) or isinstance(error, Unstackable):
            raise
        raise Unstackable(f"its forward pass cannot be traced ({first_line(error)})") from error
    for node, key in zip(traced.graph.find_nodes(op="placeholder"), [None, *model.initial]):
        node.meta["key"] = key
    if replaced := [key for key, value in load(module, {}).items() if value is not before.get(key)]:
        raise Unstackable(f"its forward pass writes to {replaced[0]}")
    if training:
        _detach_without_grad(traced.graph)
    _make_functional(traced, inputs)
    traced.graph.eliminate_dead_code(_has_effect)
    _pool_before_relu(traced.graph)
    _select_at_once(traced.graph)
    return traced


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").split(".")[0]


def shape_of(node: object) -> tuple[int, ...]:
    """The shape that one client's value has at a node."""
    return tuple(getattr(node.meta.get("val"), "shape", ())) if isinstance(node, fx.Node) else ()


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Every argument of an ATen operation in order, with the defaults filled in."""
    schema = node.target._schema.arguments if isinstance(node.target, OpOverload) else []
    given = dict(zip((item.name for item in schema), node.args)) | node.kwargs
    return {item.name: given.get(item.name, item.default_value) for item in schema}


def is_counter(node: fx.Node) -> bool:
    """Whether this node is BatchNorm counting its batches."""
    first = node.args[0] if node.target == aten.add_.Tensor else None
    return isinstance(first, fx.Node) and (
        str(first.meta.get("key")).endswith(".num_batches_tracked") or is_counter(first)
    )


def takes_statistics(node: fx.Node) -> bool:
    return name_of(node) == "batch_norm" and bool(arguments_of(node)["training"])


def drawn_shape(node: fx.Node) -> tuple[int, ...] | None:
    """The shape of the dropout mask that a node draws, if it draws one."""
    if name_of(node) in DROPOUTS and all(node.args[1:]):
        return shape_of(node)
    if name_of(node) == ATTENTION and arguments_of(node)["dropout_p"]:
        return (*shape_of(node.args[0])[:-1], shape_of(node.args[1])[-2])
    if node.target in RECURRENT and (given := arguments_of(node))["train"] and given["dropout"]:
        first, second, width = node.meta["val"][0].shape
        return (second, first, width) if given["batch_first"] else (first, second, width)
    return None


def _has_effect(node: fx.Node) -> bool:
    """Whether a node matters even if the logits do not depend on it."""
    if not isinstance(node.target, OpOverload):
        return node.op != "get_attr" and node.target is not operator.getitem
    return (
        is_counter(node)
        or takes_statistics(node)
        or torch.Tag.nondeterministic_seeded in node.target.tags
    )


def _detach_without_grad(graph: fx.Graph) -> None:
    """Replace `torch.no_grad()` by detaching what is computed under it."""
    made = set()
    for node in list(graph.nodes):
        if (
            node.op == "call_function"
            and not node.meta["grad"]
            and isinstance(node.meta["val"], Tensor)
        ):
            if name_of(node).endswith("_") and not is_counter(node) and node.args[0] not in made:
                written = node.all_input_nodes[0].meta.get("key") or "a tensor"
                raise Unstackable(f"its forward pass writes to {written} under no_grad")
            with graph.inserting_after(node):
                detached = graph.call_function(aten.detach.default)
            node.replace_all_uses_with(detached)
            detached.args, detached.meta = (node,), dict(node.meta)
            made.add(detached)


def _make_functional(traced: fx.GraphModule, inputs: list[Tensor]) -> None:
    """Replace in-place operations, so that any value may be kept for the backward pass or shared by two layouts."""
    source, *_ = nodes = list(traced.graph.nodes)
    writes = [
        x
        for x in nodes
        if isinstance(x.target, OpOverload) and x.target._schema.is_mutable and not is_counter(x)
    ]
    storages = _storages(traced, inputs) if writes else {}
    for node in writes:
        name, overload = node.target.__name__.split(".")
        pure = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
        if pure is None or not name.endswith("_") or not isinstance(node.args[0], fx.Node):
            raise Unstackable(f"it changes a tensor in place with {name}")
        aliases = [
            alias for alias in nodes if alias < node and storages[alias] & storages[node.args[0]]
        ]
        if held := [
            alias for alias in aliases if alias.op != "call_function" and alias is not source
        ]:
            raise Unstackable(f"its forward pass writes to {held[0].meta.get('key', 'a constant')}")
        if any(user > node for alias in aliases for user in alias.users):
            raise Unstackable(f"it changes a view of a tensor in place with {name}")
        if any(
            getattr(x.meta["val"], "dtype", None) == torch.float64 for x in node.all_input_nodes[1:]
        ):
            raise Unstackable(f"it may change a value's type in place with {name}")
        node.target = pure


def _storages(traced: fx.GraphModule, inputs: list[Tensor]) -> dict[fx.Node, set[int]]:
    """Where each node's tensors lie when the graph runs. A trace's own values share no memory, even as views."""
    interpreter = fx.Interpreter(traced, garbage_collect_values=False)
    with seeded("trace", device=inputs[0].device), torch.no_grad():
        interpreter.run(*inputs)
    return {
        node: {x.untyped_storage()._cdata for x in tree_leaves(value) if isinstance(x, Tensor)}
        for node, value in interpreter.env.items()
    }


def _pool_before_relu(graph: fx.Graph) -> None:
    """Max-pooling and ReLU commute, and ReLU costs less on the pooled maps."""
    for pool in [node for node in graph.nodes if node.target in MAX_POOLS]:
        relu = pool.args[0]
        if relu.target == aten.relu.default and len(relu.users) == 1:
            pool.update_arg(0, relu.args[0])
            pool.append(relu)
            pool.replace_all_uses_with(relu)
            relu.update_arg(0, pool)
            relu.meta["val"] = pool.meta["val"]


def _select_at_once(graph: fx.Graph) -> None:
    """Where a short axis is taken apart, one `unbind` saves a gradient of the whole size for each part."""
    for node in list(graph.nodes):
        parts = [user for user in node.users if user.target == aten.select.int]
        axes: set[Any] = {part.args[1] for part in parts}
        if (
            len(axes) == 1
            and len(parts) == len(node.users) == shape_of(node)[axis := axes.pop()] > 1
        ):
            with graph.inserting_before(min(parts)):
                together = graph.call_function(aten.unbind.int, (node, axis))
            together.meta["val"] = [parts[0].meta["val"]] * len(parts)
            for part in parts:
                part.target, part.args = operator.getitem, (together, part.args[2])
