"""Changes to a traced graph, each made in place, that leave its results as they are."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from fedkin.core.seeding import seeded
from fedkin.engine.compile.nodes import (
    aten,
    dtype_of,
    is_counter,
    name_of,
    shape_of,
    tags_of,
    takes_statistics,
)
from fedkin.engine.refusals import Unstackable
from fedkin.engine.torch_internals import is_aten_operation, is_in_place, storage_id, tree_leaves

MAX_POOLS = (aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default)


def detach_without_grad(graph: fx.Graph) -> None:
    """Replace `torch.no_grad()` by detaching each tensor that is computed under it."""
    detached_nodes = set()
    for node in list(graph.nodes):
        if node.op != "call_function" or node.meta["grad"]:
            continue
        if not isinstance(node.meta["val"], Tensor):
            continue
        writes = name_of(node).endswith("_") and not is_counter(node)
        if writes and node.args[0] not in detached_nodes:
            written = node.all_input_nodes[0].meta.get("key") or "a tensor"
            raise Unstackable(f"its forward pass writes to {written} under no_grad")
        with graph.inserting_after(node):
            detached = graph.call_function(aten.detach.default)
        node.replace_all_uses_with(detached)
        detached.args = (node,)
        detached.meta = dict(node.meta)
        detached_nodes.add(detached)


def make_functional(traced: fx.GraphModule, inputs: list[Tensor]) -> None:
    """Replace in-place operations by ones that return a new tensor.

    Any value may then be kept for the backward pass, or be shared by two layouts.

    Raises:
        Unstackable: If that would change what the graph computes.
    """
    nodes = list(traced.graph.nodes)
    writes = [
        node
        for node in nodes
        if is_aten_operation(node.target) and is_in_place(node.target) and not is_counter(node)
    ]
    storages = _storages(traced, inputs) if writes else {}
    for node in writes:
        name, overload = node.target.__name__.split(".")
        functional = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
        if functional is None or not name.endswith("_") or not isinstance(node.args[0], fx.Node):
            raise Unstackable(f"it changes a tensor in place with {name}")
        written = storages[node.args[0]]
        aliases = [other for other in nodes if other < node and storages[other] & written]
        _require_unobserved(node, aliases, model_input=nodes[0])
        node.target = functional


def _require_unobserved(write: fx.Node, aliases: list[fx.Node], model_input: fx.Node) -> None:
    """Raise `Unstackable` unless an in-place operation acts only through the value it returns.

    `aliases` are the earlier nodes that share memory with the tensor that it writes to.
    """
    name = name_of(write)
    for alias in aliases:
        if alias.op != "call_function" and alias is not model_input:
            raise Unstackable(f"its forward pass writes to {alias.meta.get('key', 'a constant')}")
    if any(user > write for alias in aliases for user in alias.users):
        raise Unstackable(f"it changes a view of a tensor in place with {name}")
    if any(dtype_of(operand) == torch.float64 for operand in write.all_input_nodes[1:]):
        raise Unstackable(f"it may change a value's type in place with {name}")


def _storages(traced: fx.GraphModule, inputs: list[Tensor]) -> dict[fx.Node, set[int]]:
    """Run the graph, and return the memory in which each node's tensors lie.

    The values in a node's `meta` cannot tell, since they share no memory even where they are views.
    """
    interpreter = fx.Interpreter(traced, garbage_collect_values=False)
    with seeded("trace", device=inputs[0].device), torch.no_grad():
        interpreter.run(*inputs)
    return {
        node: {storage_id(leaf) for leaf in tree_leaves(value) if isinstance(leaf, Tensor)}
        for node, value in interpreter.env.items()
    }


def remove_dead_code(graph: fx.Graph) -> None:
    """Remove the nodes that have no effect, and that the output does not depend on."""
    graph.eliminate_dead_code(_has_effect)


def _has_effect(node: fx.Node) -> bool:
    if not is_aten_operation(node.target):
        return node.op != "get_attr" and node.target is not operator.getitem
    is_random = torch.Tag.nondeterministic_seeded in tags_of(node)
    return is_random or is_counter(node) or takes_statistics(node)


def pool_before_relu(graph: fx.Graph) -> None:
    """Move a ReLU behind the max-pooling that follows it, where it has less to do."""
    for pool in [node for node in graph.nodes if node.target in MAX_POOLS]:
        relu = pool.args[0]
        if relu.target == aten.relu.default and len(relu.users) == 1:
            pool.update_arg(0, relu.args[0])
            pool.append(relu)
            pool.replace_all_uses_with(relu)
            relu.update_arg(0, pool)
            relu.meta["val"] = pool.meta["val"]


def select_at_once(graph: fx.Graph) -> None:
    """Where a short axis is taken apart by `select`, use one `unbind`.

    That saves a gradient of the whole tensor's size for each part.
    """
    for node in list(graph.nodes):
        parts = [user for user in node.users if user.target == aten.select.int]
        axes: set[Any] = {part.args[1] for part in parts}
        if len(axes) != 1 or len(parts) != len(node.users):
            continue
        (axis,) = axes
        if len(parts) == 1 or len(parts) != shape_of(node)[axis]:
            continue
        with graph.inserting_before(min(parts)):
            unbound = graph.call_function(aten.unbind.int, (node, axis))
        unbound.meta["val"] = [parts[0].meta["val"]] * len(parts)
        for part in parts:
            part.target = operator.getitem
            part.args = (unbound, part.args[2])
