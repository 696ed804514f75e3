"""Turns a traced graph into a program that runs a whole stack of clients."""

import math
import operator
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor, fx

from fedkin.engine.compile import chains, rules
from fedkin.engine.compile.mapping import Mapped, Operand
from fedkin.engine.compile.tracing import (
    ATTENTION,
    DROPOUTS,
    RECURRENT,
    arguments_of,
    drawn_shape,
    is_counter,
    name_of,
    shape_of,
    takes_statistics,
)
from fedkin.engine.refusals import Unstackable

Form = Enum("Form", "SHARED ROWS MAPS")
"""SHARED is one value for all clients. For the others, see `rules`."""

ACTIVATIONS = {
    "relu",
    "relu6",
    "leaky_relu",
    "elu",
    "selu",
    "celu",
    "gelu",
    "silu",
    "mish",
    "softplus",
    "hardtanh",
}
ACTIVATIONS |= {"hardswish", "hardsigmoid", "log_sigmoid", "sigmoid", "tanh"}
POOLS = {
    f"{kind}{dims}d": dims
    for kind in ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")
    for dims in (1, 2, 3)
} | {"upsample_nearest2d": 2, "upsample_bilinear2d": 2}
MANY_ENTRIES = (
    1024  # from which a table's whole gradient costs more than finding those that a batch has
)
UNSTACKED_OPTIONS = ("sparse", "sparse_grad", "scale_grad_by_freq", "enable_gqa")
CONVOLUTIONS = {f"conv{kind}{dims}d": dims for kind in ("", "_transpose") for dims in (1, 2, 3)}


def _only_pooled(node: fx.Node) -> fx.Node | None:
    """The max-pooling that is all that uses a convolution of images, if it leaves well under half of the positions."""
    if (
        node.target != torch.ops.aten.conv2d.default
        or len(node.users) != 1
        or len(shape_of(node)) != 4
    ):
        return None
    (pool,) = node.users
    return (
        pool
        if name_of(pool) == "max_pool2d"
        and 3 * math.prod(shape_of(pool)) <= math.prod(shape_of(node))
        else None
    )


def _only_clamped(node: fx.Node) -> tuple[float, float] | None:
    """The limits of the activation that is all that uses a value, if it only clamps."""
    (user, *others), limits = node.users or [node], {"relu": (0, math.inf), "relu6": (0, 6)}
    if name_of(user) == "hardtanh":
        limits["hardtanh"] = arguments_of(user)["min_val"], arguments_of(user)["max_val"]
    return None if others else limits.get(name_of(user))


def _produced(node: fx.Node) -> int:
    """A recurrent layer keeps its gates and states, at every level. A view takes no memory."""
    if node.target in RECURRENT:
        return 6 * arguments_of(node)["num_layers"] * node.meta["val"][0].numel()
    return 0 if getattr(node.target, "is_view", False) else math.prod(shape_of(node))


def _mask_of(node: fx.Node) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape, strides = shape_of(node), node.all_input_nodes[0].meta["val"].stride()
    if name_of(node) == "dropout":
        return shape, tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    return (*shape[:2], *[1] * (len(shape) - 2)), tuple(range(len(shape)))


class Plan:
    """One architecture, mode and batch size. Call it with a `Pass`, inputs and weights, all in ROWS form."""

    def __init__(self, traced: fx.GraphModule, batch: int, mask_axes: list[int | None]) -> None:
        """`mask_axes` has, for each dropout mask, the axis that counts rows."""
        nodes = list(traced.graph.nodes)
        placeholders = {
            node.meta["key"]: node for node in traced.graph.find_nodes(op="placeholder")[1:]
        }
        self.keys, self.batch, self.random = list(placeholders), batch, bool(mask_axes)
        self.used = {key for key, node in placeholders.items() if node.users}
        self._row_axis = dict(zip(filter(drawn_shape, nodes), mask_axes))
        self.dense = {
            key: uses for key, node in placeholders.items() if (uses := _dense_rows(node))
        }
        """For each matrix that only dense layers use, the rows that one step multiplies it with."""
        self.tables = {key for key, node in placeholders.items() if _is_table(node)}
        self.kernels = {
            key
            for key, node in placeholders.items()
            if any(name_of(x) == "conv2d" for x in node.users)
        }
        self.activations = sum(_produced(node) for node in nodes if node.op == "call_function")
        """Elements that one client's forward pass produces."""
        self.links = chains.links_of(traced.graph)

        self._graph = fx.Graph()
        self._step = self._graph.placeholder("step")
        self._values: dict[fx.Node, dict[Form, fx.Node]] = {}
        self._absorbed: set[fx.Node] = set()  # done by the rule of the operation before
        for node in nodes:
            self._translate(node)
        self._program = fx.GraphModule(traced, self._graph).forward
        del self._values, self._row_axis, self._absorbed

    def __call__(self, step: rules.Pass, x: Tensor, weights: Mapping[str, Any]) -> Tensor:
        return self._program(
            step, x, *(weights[key] if key in self.used else None for key in self.keys)
        )

    def _form(self, node: fx.Node) -> Form:
        return next(iter(self._values[node]))

    def _as(self, value: Any, form: Form) -> Any:
        """`value` with its nodes replaced by their stacked counterparts in `form`, converted once."""

        def convert(node: fx.Node) -> fx.Node:
            known = self._values[node]
            if form not in known:
                if Form.ROWS not in known:
                    source = known.get(Form.MAPS) or known[Form.SHARED]
                    known[Form.ROWS] = self._emit(
                        _unmap if Form.MAPS in known else _spread, self._step, source
                    )
                if form is Form.MAPS:
                    known[form] = self._emit(rules.to_maps, known[Form.ROWS])
            return known[form]

        return fx.map_arg(value, convert)

    def _emit(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        def operation(*values: Any, **options: Any) -> Any:
            return function(*values, **options)

        return self._graph.call_function(operation, args, kwargs)

    def _translate(self, node: fx.Node) -> None:
        if node.op == "placeholder":
            self._values[node] = {Form.ROWS: self._graph.placeholder(node.name)}
        elif node.op == "output":
            self._graph.output(self._as(node.args[0], Form.ROWS))
        elif node.op == "get_attr":
            self._values[node] = {Form.SHARED: self._graph.node_copy(node)}
        else:
            form, result = self._operation(node)
            self._values[node] = {form: result}

    def _rule(
        self, rule: Callable[..., Any], node: fx.Node, form: Form, **options: Any
    ) -> tuple[Form, fx.Node]:
        """Apply a rule to the first argument in `form` and the others in ROWS."""
        first, *rest = arguments_of(node).values()
        return form, self._emit(
            rule, self._step, self._as(first, form), *self._as(rest, Form.ROWS), **options
        )

    def _unchanged(self, node: fx.Node, form: Form) -> tuple[Form, fx.Node]:
        """Apply the operation itself, to values in `form`."""
        return form, self._graph.node_copy(node, lambda source: self._as(source, form))

    def _operation(self, node: fx.Node) -> tuple[Form, fx.Node]:
        name, sources = name_of(node), node.all_input_nodes
        forms = [self._form(source) for source in sources]
        if node in self._absorbed:
            return Form.MAPS, self._as(sources[0], Form.MAPS)
        if node.target is operator.getitem:
            return self._unchanged(node, forms[0])
        if not isinstance(node.target, torch._ops.OpOverload):
            raise Unstackable(f"it calls {name}")
        if name in DROPOUTS:
            if node not in self._row_axis:
                return forms[0], self._as(sources[0], forms[0])
            options = {"row_axis": self._row_axis[node], "mask": _mask_of(node)}
            x = self._as(sources[0], Form.ROWS)
            return Form.ROWS, self._emit(rules.dropout, self._step, x, node.args[1], **options)
        if option := next(
            (option for option in UNSTACKED_OPTIONS if arguments_of(node).get(option)), None
        ):
            raise Unstackable(f"it uses {name} with {option}")
        if name == ATTENTION:
            return self._rule(rules.attention, node, Form.ROWS, row_axis=self._row_axis.get(node))
        if node.target in RECURRENT:
            return self._rule(
                rules.recurrent, node, Form.ROWS, cell=name, row_axis=self._row_axis.get(node)
            )
        if takes_statistics(node):
            limits = _only_clamped(node)
            self._absorbed.update(node.users if limits else ())
            return self._rule(
                rules.batch_norm, node, Form.MAPS, **({"limits": limits} if limits else {})
            )
        if set(forms) <= {Form.SHARED}:
            return self._unchanged(node, Form.SHARED)
        if is_counter(node):
            return self._rule(rules.count_batch, node, Form.ROWS)
        if Form.SHARED not in forms and (found := self._specialised(node, forms)):
            return found
        return Form.ROWS, self._vectorised(node)

    def _specialised(self, node: fx.Node, forms: list[Form]) -> tuple[Form, fx.Node] | None:
        name, shape, sources = (
            name_of(node),
            shape_of(node.all_input_nodes[0]),
            node.all_input_nodes,
        )
        assert isinstance(node.target, torch._ops.OpOverload)
        if name in ACTIVATIONS or torch.Tag.pointwise in node.target.tags:
            if all(shape_of(source) == shape for source in sources):
                return self._unchanged(node, Form.MAPS if Form.MAPS in forms else Form.ROWS)
        elif name == "embedding":
            return self._rule(rules.embedding, node, Form.ROWS)
        elif not all(map(_is_float32, sources)):
            return None
        elif pool := _only_pooled(node):
            self._absorbed.add(pool)
            options = {"pool": tuple(arguments_of(pool).values())[1:], "shape": shape_of(pool)[2:]}
            return self._rule(rules.pooled_convolution, node, Form.MAPS, **options)
        elif name in POOLS and len(shape) == POOLS[name] + 2:
            return self._unchanged(node, Form.MAPS)
        elif name in CONVOLUTIONS and len(shape) == CONVOLUTIONS[name] + 2:
            groups_at = [item.name for item in node.target._schema.arguments].index("groups") - 3
            return self._rule(rules.convolution(node.target, groups_at), node, Form.MAPS)
        elif name == "batch_norm":
            return self._rule(rules.batch_norm, node, Form.MAPS)
        elif name == "group_norm":
            return self._rule(rules.group_norm, node, Form.MAPS)
        elif name == "layer_norm" and None not in arguments_of(node).values():
            return self._rule(rules.layer_norm, node, Form.ROWS)
        elif name == "cat" and Form.MAPS in forms and arguments_of(node)["dim"] == 1:
            return self._rule(rules.concatenate_channels, node, Form.MAPS)
        elif _is_dense(node):
            return self._rule(rules.linear, node, Form.ROWS)
        elif node.target == torch.ops.aten.flatten.using_ints and shape:
            return self._rule(rules.flatten, node, Form.ROWS)
        return None

    def _vectorised(self, node: fx.Node) -> fx.Node:
        # Stacked values are strided as no single client's are, so a view may have to copy.
        target: Any = (
            torch.ops.aten.reshape.default
            if name_of(node) in ("view", "_unsafe_view")
            else node.target
        )
        sources = node.all_input_nodes
        forms = [
            Form.SHARED if self._form(source) is Form.SHARED else Form.ROWS for source in sources
        ]
        template = fx.map_arg(
            (node.args, node.kwargs), lambda source: Operand(sources.index(source))
        )  # type: ignore
        mapped = Mapped(target, template, [form is Form.ROWS for form in forms])
        return self._emit(mapped, self._step, *map(self._as, sources, forms))


def _spread(step: rules.Pass, shared: Tensor) -> Tensor:
    return shared.expand(step.width, *shared.shape)


def _unmap(step: rules.Pass, maps: Tensor) -> Tensor:
    return rules.to_rows(maps, step.width)


def _is_float32(node: fx.Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.float32


def _is_dense(node: fx.Node) -> bool:
    """A float32 matrix, with one bias for each output or none."""
    if name_of(node) != "linear" or not all(map(_is_float32, node.all_input_nodes)):
        return False
    _, weight, bias = arguments_of(node).values()
    return len(shape_of(weight)) == 2 and (bias is None or shape_of(bias) == shape_of(weight)[:1])


def _dense_rows(weight: fx.Node) -> int:
    def by_rule(user: fx.Node) -> bool:
        only_as_matrix = user.args[1:2] == (weight,) and user.args.count(weight) == 1
        return _is_dense(user) and only_as_matrix and all(map(_per_client, user.all_input_nodes))

    if not all(map(by_rule, weight.users)):
        return 0
    return sum(math.prod(shape_of(user)[:-1]) for user in weight.users)


def _is_table(weight: fx.Node) -> bool:
    """Whether a large matrix is only looked up in."""
    looked_up = all(
        name_of(user) == "embedding" and _per_client(user.all_input_nodes[1])
        for user in weight.users
    )
    return (
        looked_up
        and _is_float32(weight)
        and bool(weight.users)
        and shape_of(weight)[0] >= MANY_ENTRIES
    )


def _per_client(node: fx.Node) -> bool:
    """Whether a value depends on the input or the weights, and so differs between clients."""
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        if node.op == "placeholder":
            return True
        pending += [source for source in node.all_input_nodes if source not in seen]
        seen.update(node.all_input_nodes)
    return False
