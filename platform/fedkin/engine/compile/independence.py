"""Shows that a traced pass keeps rows apart, so that a batch may be padded, or shared with other rows."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from fedkin.engine.compile.tracing import (
    DROPOUTS,
    arguments_of,
    drawn_shape,
    is_counter,
    name_of,
    shape_of,
    takes_statistics,
)
from fedkin.engine.refusals import Unstackable, first_line

REARRANGING = {"flatten", "unflatten", "unsqueeze", "squeeze", "permute", "stack", "tile"}
ENDLESS = 1 << 62


def _mixing(node: fx.Node) -> Unstackable:
    return Unstackable(
        f"its output for a row depends on the other rows of the batch, through {name_of(node)}"
    )


def growing(small: tuple[int, ...], large: tuple[int, ...]) -> list[int]:
    return [axis for axis, (a, b) in enumerate(zip(small, large)) if a != b]


def require_row_axes(small: fx.Graph, large: fx.Graph, rows: int, training: bool) -> None:
    """Given the graphs for `rows` and for one more: every value made from the rows keeps one axis that counts them,
    and nothing works along that axis but BatchNorm in training.
    """
    axes: dict[fx.Node, int | None] = {}
    for node, twin in zip(small.nodes, large.nodes):
        values = [
            [x.shape for x in tree_leaves(n.meta.get("val")) if isinstance(x, Tensor)]
            for n in (node, twin)
        ]
        grown = [(a, b, growing(a, b)) for a, b in zip(*values)]
        if len(values[0]) != len(values[1]) or any(
            len(own) > 1 or any(a[axis] * (rows + 1) != b[axis] * rows for axis in own)
            for a, b, own in grown
        ):
            raise _mixing(node)
        axes[node] = grown[0][2][0] if grown and grown[0][2] else None
        name, sources = name_of(node), node.all_input_nodes
        sources = (
            [] if name.startswith("new_") else sources[:1] if name in ("type_as", "to") else sources
        )
        if (
            node.op == "call_function"
            and axes[node] is None
            and any(axes[source] is not None for source in sources)
        ):
            raise _mixing(node)
        if sources and name not in REARRANGING and _works_along(node, axes[sources[0]]):
            raise _mixing(node)
        if takes_statistics(node) and not (
            training and axes[node] == 0 and shape_of(node)[0] == rows
        ):
            raise Unstackable(
                "its BatchNorm takes statistics in eval mode, or not over one entry for each row"
            )


def _works_along(node: fx.Node, axis: int | None) -> bool:
    given = arguments_of(node)
    if (
        name_of(node) == "slice"
        and not given["start"]
        and (given["end"] or ENDLESS) >= ENDLESS
        and given["step"] == 1
    ):
        return False
    dims = [
        dim for dim in tree_leaves([given.get("dim"), given.get("dims")]) if isinstance(dim, int)
    ]
    return axis is not None and any(
        dim % len(shape_of(node.all_input_nodes[0])) == axis for dim in dims
    )


class _Unmixed(fx.Interpreter):
    """Runs a graph without the randomness and the batch statistics for which the stacked path has rules."""

    def run_node(self, node: fx.Node) -> Any:
        if is_counter(node) or name_of(node) in DROPOUTS:
            return self.env[node.all_input_nodes[0]]
        if takes_statistics(node):
            x = self.env[node.all_input_nodes[0]]
            return torch.layer_norm(x, x.shape[1:])
        if drawn_shape(node):
            given: Any = fx.node.map_arg(arguments_of(node), self.env.__getitem__)
            return node.target(**given | {"dropout_p" if "dropout_p" in given else "dropout": 0.0})  # type: ignore[operator]
        return super().run_node(node)


def require_independent_values(traced: fx.GraphModule, x: Tensor, weights: list[Tensor]) -> None:
    """Every element of every value must be what it is when one of the rows fills the whole batch."""

    def values(batch: Tensor) -> dict[fx.Node, Any]:
        interpreter = _Unmixed(traced, garbage_collect_values=False)
        try:
            with torch.no_grad():
                interpreter.run(batch, *weights)
        except (RuntimeError, IndexError) as error:
            raise Unstackable(f"its graph fails on other weights ({first_line(error)})") from error
        return {
            node: [y for y in tree_leaves(value) if isinstance(y, Tensor)]
            for node, value in interpreter.env.items()
        }

    together, *alone = map(values, [x, *(row.expand_as(x).contiguous() for row in x)])
    for node, found in together.items():
        for value, *others in (
            zip(found, *(own[node] for own in alone))
            if node.op in ("call_function", "output")
            else ()
        ):
            same = torch.stack(
                [value.isclose(other, 1e-5, 1e-12, equal_nan=True) for other in others]
            )
            if not (same.diagonal() if node.op == "output" else same.any(0)).all():
                raise _mixing(node.all_input_nodes[0] if node.op == "output" else node)
