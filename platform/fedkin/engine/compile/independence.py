"""Shows that a traced pass keeps rows apart, so that a batch may be padded or share a pass."""

from typing import Any

import torch
from torch import Tensor, fx

from fedkin.engine.compile.nodes import (
    DROPOUTS,
    arguments_of,
    is_counter,
    mask_shape,
    name_of,
    shape_of,
    takes_statistics,
)
from fedkin.engine.refusals import Unstackable, first_line
from fedkin.engine.torch_internals import tree_leaves

REARRANGING = {"flatten", "unflatten", "unsqueeze", "squeeze", "permute", "stack", "tile"}
"""The operations that may name the rows' axis without combining anything along it."""

OPEN_END = 1 << 62
"""The end of a slice from which it means "to the end of the axis"."""


def _mixes_rows(node: fx.Node) -> Unstackable:
    return Unstackable(
        f"its output for a row depends on the other rows of the batch, through {name_of(node)}"
    )


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def growing_axes(small: tuple[int, ...], large: tuple[int, ...]) -> list[int]:
    """Return the axes along which two shapes differ."""
    return [axis for axis, (a, b) in enumerate(zip(small, large)) if a != b]


def require_row_axes(small: fx.Graph, large: fx.Graph, rows: int, training: bool) -> None:
    """Check by the shapes that a pass keeps rows apart.

    Every value that is made from the rows must keep one axis that counts them. Nothing may work
    along that axis, except BatchNorm in training.

    Args:
        small: The graph for a batch of `rows` rows.
        large: The graph for one more row, with the same nodes.
        rows: The batch size of `small`.
        training: Whether they were traced in training mode.

    Raises:
        Unstackable: If the pass may mix rows.
    """
    row_axes: dict[fx.Node, int | None] = {}
    for node, twin in zip(small.nodes, large.nodes):
        axis = _row_axis(node, twin, rows)
        row_axes[node] = axis
        source_axes = [row_axes[source] for source in _sources_of_values(node)]
        reads_rows = any(source_axis is not None for source_axis in source_axes)
        if node.op == "call_function" and reads_rows and axis is None:
            raise _mixes_rows(node)
        if source_axes and name_of(node) not in REARRANGING and _works_along(node, source_axes[0]):
            raise _mixes_rows(node)
        if takes_statistics(node) and not (training and axis == 0 and shape_of(node)[0] == rows):
            raise Unstackable(
                "its BatchNorm takes statistics in eval mode, or not over one entry for each row"
            )


def _row_axis(node: fx.Node, twin: fx.Node, rows: int) -> int | None:
    """Return the axis that counts the rows in a node's first tensor, if it has one.

    Each of its tensors may grow along one axis only, in proportion to the rows.
    """
    small_tensors = _tensors_in(node.meta.get("val"))
    large_tensors = _tensors_in(twin.meta.get("val"))
    if len(small_tensors) != len(large_tensors):
        raise _mixes_rows(node)
    row_axes = []
    for small, large in zip(small_tensors, large_tensors):
        axes = growing_axes(small.shape, large.shape)
        if len(axes) > 1:
            raise _mixes_rows(node)
        if axes and small.shape[axes[0]] * (rows + 1) != large.shape[axes[0]] * rows:
            raise _mixes_rows(node)
        row_axes.append(axes[0] if axes else None)
    return row_axes[0] if row_axes else None


def _sources_of_values(node: fx.Node) -> list[fx.Node]:
    """Return a node's inputs, less those of which it reads only the type and the device."""
    name = name_of(node)
    if name.startswith("new_"):
        return []
    if name in ("type_as", "to"):
        return node.all_input_nodes[:1]
    return node.all_input_nodes


def _works_along(node: fx.Node, axis: int | None) -> bool:
    """Say whether a node's `dim` or `dims` names this axis of its first input."""
    arguments = arguments_of(node)
    if axis is None or (name_of(node) == "slice" and _is_whole_slice(arguments)):
        return False
    dims = tree_leaves([arguments.get("dim"), arguments.get("dims")])
    rank = len(shape_of(node.all_input_nodes[0]))
    return any(isinstance(dim, int) and dim % rank == axis for dim in dims)


def _is_whole_slice(arguments: dict[str, Any]) -> bool:
    reaches_end = (arguments["end"] or OPEN_END) >= OPEN_END
    return not arguments["start"] and reaches_end and arguments["step"] == 1


class _DeterministicInterpreter(fx.Interpreter):
    """Runs a graph without the randomness and batch statistics for which the stacks have rules."""

    def run_node(self, node: fx.Node) -> Any:
        """Return the value of one node."""
        if is_counter(node) or name_of(node) in DROPOUTS:
            return self.env[node.all_input_nodes[0]]
        if takes_statistics(node):
            x = self.env[node.all_input_nodes[0]]
            return torch.layer_norm(x, x.shape[1:])
        if mask_shape(node):
            operation: Any = node.target
            arguments: Any = fx.node.map_arg(arguments_of(node), self.env.__getitem__)
            probability = "dropout_p" if "dropout_p" in arguments else "dropout"
            return operation(**(arguments | {probability: 0.0}))
        return super().run_node(node)


def _node_values(
    traced: fx.GraphModule, x: Tensor, weights: list[Tensor]
) -> dict[fx.Node, list[Tensor]]:
    interpreter = _DeterministicInterpreter(traced, garbage_collect_values=False)
    try:
        with torch.no_grad():
            interpreter.run(x, *weights)
    except (RuntimeError, IndexError) as error:
        raise Unstackable(f"its graph fails on other weights ({first_line(error)})") from error
    return {node: _tensors_in(value) for node, value in interpreter.env.items()}


def require_independent_values(traced: fx.GraphModule, x: Tensor, weights: list[Tensor]) -> None:
    """Check by the values that a pass keeps rows apart.

    Every element of every value must be what it is when one of the rows fills the whole batch. In
    the output, that must be the element's own row.

    Raises:
        Unstackable: If the pass mixes the rows of `x`.
    """
    together = _node_values(traced, x, weights)
    each_alone = [_node_values(traced, row.expand_as(x).contiguous(), weights) for row in x]
    for node, tensors in together.items():
        if node.op not in ("call_function", "output"):
            continue
        for value, *alone in zip(tensors, *(values[node] for values in each_alone)):
            matches = torch.stack(
                [value.isclose(other, 1e-5, 1e-12, equal_nan=True) for other in alone]
            )
            if node.op == "output" and not matches.diagonal().all():
                raise _mixes_rows(node.all_input_nodes[0])
            if node.op != "output" and not matches.any(0).all():
                raise _mixes_rows(node)
