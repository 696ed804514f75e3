"""Turns a traced graph into a program that runs a whole stack of clients."""

import math
import operator
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from fedkin.engine import rules
from fedkin.engine.pooled import pooled_convolution
from fedkin.engine.requests import Unstackable
from fedkin.engine.tracing import is_counter, shape_of, trace

Form = Enum("Form", "SHARED ROWS MAPS")
"""SHARED is one value for all clients. For the others, see `rules`."""

ACTIVATIONS = {"relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus", "hardtanh"}
ACTIVATIONS |= {"hardswish", "hardsigmoid", "log_sigmoid", "sigmoid", "tanh"}
POOLS = {
    f"{kind}{dims}d": dims
    for kind in ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")
    for dims in (1, 2, 3)
} | {"upsample_nearest2d": 2, "upsample_bilinear2d": 2}
CONVOLUTIONS = {f"conv{kind}{dims}d": dims for kind in ("", "_transpose") for dims in (1, 2, 3)}
DROPOUTS = ("dropout", "feature_dropout")
ATTENTION = "scaled_dot_product_attention"


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").split(".")[0]


def _arguments(node: fx.Node) -> list[Any]:
    """Every argument of an ATen operation in order, with the defaults filled in."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    return [*node.args, *(node.kwargs.get(item.name, item.default_value) for item in schema[len(node.args) :])]


def _drawn_shape(node: fx.Node) -> tuple[int, ...] | None:
    """The shape of the dropout mask that a node draws, if it draws one."""
    if _name(node) in DROPOUTS and all(_arguments(node)[1:]):
        return shape_of(node)
    if _name(node) == ATTENTION and _arguments(node)[4]:
        return (*shape_of(node.args[0])[:-1], shape_of(node.args[1])[-2])
    return None


def _only_pooled(node: fx.Node) -> fx.Node | None:
    """The max-pooling that is all that uses a convolution of images, if it leaves well under half of the positions."""
    if node.target != torch.ops.aten.conv2d.default or len(node.users) != 1 or len(shape_of(node)) != 4:
        return None
    (pool,) = node.users
    return pool if _name(pool) == "max_pool2d" and 3 * math.prod(shape_of(pool)) <= math.prod(shape_of(node)) else None


def _mask_of(node: fx.Node) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape, strides = shape_of(node), node.all_input_nodes[0].meta["val"].stride()
    if _name(node) == "dropout":
        return shape, tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    return (*shape[:2], *[1] * (len(shape) - 2)), tuple(range(len(shape)))


class Plan:
    """One architecture, mode and batch size. Call it with a `Pass`, inputs and weights, all in ROWS form."""

    def __init__(self, module: nn.Module, keys: list[str], example: Tensor, batch: int, training: bool) -> None:
        def traced_with(rows: int) -> fx.GraphModule:
            return trace(module, keys, example[torch.arange(rows) % len(example)], training)

        traced = traced_with(batch)
        nodes = list(traced.graph.nodes)
        self.keys, self.batch = keys, batch
        drawing = {node: shape for node in nodes if (shape := _drawn_shape(node))}
        self.random = bool(drawing)
        # The axis of a dropout mask that counts rows is the one that grows with the batch.
        grown = filter(None, map(_drawn_shape, traced_with(batch + 1).graph.nodes)) if drawing else ()
        self._row_axis = {
            node: next((axis for axis, (a, b) in enumerate(zip(shape, larger)) if a != b), None)
            for (node, shape), larger in zip(drawing.items(), grown)
        }
        placeholders = dict(zip(keys, nodes[1:]))
        self.dense = {key: uses for key, node in placeholders.items() if (uses := _dense_rows(node))}
        """For each matrix that only dense layers use, the rows that one step multiplies it with."""
        self.kernels = {key for key, node in placeholders.items() if any(_name(x) == "conv2d" for x in node.users)}
        self.activations = sum(math.prod(shape_of(node)) for node in nodes if node.op == "call_function")
        """Elements that one client's forward pass produces."""

        self._graph = fx.Graph()
        self._step = self._graph.placeholder("step")
        self._values: dict[fx.Node, dict[Form, fx.Node]] = {}
        self._pooled: set[fx.Node] = set()
        for node in nodes:
            self._translate(node)
        self._program = fx.GraphModule(traced, self._graph).forward
        del self._values, self._row_axis, self._pooled

    def __call__(self, step: rules.Pass, x: Tensor, weights: Mapping[str, Any]) -> Tensor:
        return self._program(step, x, *(weights[key] for key in self.keys))

    def _form(self, node: fx.Node) -> Form:
        return next(iter(self._values[node]))

    def _as(self, value: Any, form: Form) -> Any:
        """`value` with its nodes replaced by their stacked counterparts in `form`, converted once."""

        def convert(node: fx.Node) -> fx.Node:
            known = self._values[node]
            if form not in known:
                if Form.ROWS not in known:
                    source = known.get(Form.MAPS) or known[Form.SHARED]
                    known[Form.ROWS] = self._emit(_unmap if Form.MAPS in known else _spread, self._step, source)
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

    def _rule(self, rule: Callable[..., Tensor], node: fx.Node, form: Form, **options: Any) -> tuple[Form, fx.Node]:
        """Apply a rule to the first argument in `form` and the others in ROWS."""
        first, *rest = _arguments(node)
        return form, self._emit(rule, self._step, self._as(first, form), *self._as(rest, Form.ROWS), **options)

    def _unchanged(self, node: fx.Node, form: Form) -> tuple[Form, fx.Node]:
        """Apply the operation itself, to values in `form`."""
        return form, self._graph.node_copy(node, lambda source: self._as(source, form))

    def _operation(self, node: fx.Node) -> tuple[Form, fx.Node]:
        name, sources = _name(node), node.all_input_nodes
        forms = [self._form(source) for source in sources]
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
        if name == ATTENTION:
            return self._rule(rules.attention, node, Form.ROWS, row_axis=self._row_axis.get(node))
        if torch.Tag.nondeterministic_seeded in node.target.tags:
            raise Unstackable(f"it draws random numbers with {name}")
        if set(forms) <= {Form.SHARED}:
            return self._unchanged(node, Form.SHARED)
        if is_counter(node):
            return self._rule(rules.count_batch, node, Form.ROWS)
        if Form.SHARED not in forms and (found := self._specialised(node, forms)):
            return found
        return Form.ROWS, self._vectorised(node)

    def _specialised(self, node: fx.Node, forms: list[Form]) -> tuple[Form, fx.Node] | None:
        name, shape, sources = _name(node), shape_of(node.all_input_nodes[0]), node.all_input_nodes
        assert isinstance(node.target, torch._ops.OpOverload)
        if name in ACTIVATIONS or torch.Tag.pointwise in node.target.tags:
            if all(shape_of(source) == shape for source in sources):
                return self._unchanged(node, Form.MAPS if Form.MAPS in forms else Form.ROWS)
        elif sources[0] in self._pooled:
            return Form.MAPS, self._as(sources[0], Form.MAPS)
        elif pool := _only_pooled(node):
            self._pooled.add(node)
            options = {"pool": tuple(_arguments(pool)[1:]), "shape": shape_of(pool)[2:]}
            return self._rule(pooled_convolution, node, Form.MAPS, **options)
        elif name in POOLS and len(shape) == POOLS[name] + 2:
            return self._unchanged(node, Form.MAPS)
        elif name in CONVOLUTIONS and len(shape) == CONVOLUTIONS[name] + 2:
            groups_at = [item.name for item in node.target._schema.arguments].index("groups") - 3
            return self._rule(rules.convolution(node.target, groups_at), node, Form.MAPS)
        elif name == "batch_norm":
            if shape[0] != self.batch:
                raise Unstackable("its BatchNorm does not see one entry for each row")
            return self._rule(rules.batch_norm, node, Form.MAPS)
        elif name == "group_norm":
            return self._rule(rules.group_norm, node, Form.MAPS)
        elif name == "cat" and Form.MAPS in forms and _arguments(node)[1] == 1:
            return self._rule(rules.concatenate_channels, node, Form.MAPS)
        elif name == "embedding" and not any(_arguments(node)[3:]):
            return self._rule(rules.embedding, node, Form.ROWS)
        elif name == "linear":
            return self._rule(rules.linear, node, Form.ROWS)
        elif node.target == torch.ops.aten.flatten.using_ints and shape:
            return self._rule(rules.flatten, node, Form.ROWS)
        return None

    def _vectorised(self, node: fx.Node) -> fx.Node:
        # Stacked values are strided as no single client's are, so a view may have to copy.
        target: Any = torch.ops.aten.reshape.default if _name(node) in ("view", "_unsafe_view") else node.target
        sources = node.all_input_nodes
        forms = [Form.SHARED if self._form(source) is Form.SHARED else Form.ROWS for source in sources]
        flat, structure = pytree.tree_flatten((node.args, node.kwargs))
        slots = [sources.index(item) if isinstance(item, fx.Node) else None for item in flat]
        fixed = [None if isinstance(item, fx.Node) else item for item in flat]
        function = partial(_apply, target, slots, fixed, structure)
        mapped = torch.vmap(function, in_dims=tuple(None if form is Form.SHARED else 0 for form in forms))
        return self._emit(mapped, *map(self._as, sources, forms))


def _apply(target: Any, slots: list[int | None], fixed: list[Any], structure: Any, *tensors: Tensor) -> Any:
    flat = [item if slot is None else tensors[slot] for slot, item in zip(slots, fixed)]
    args, kwargs = pytree.tree_unflatten(flat, structure)
    return target(*args, **kwargs)


def _spread(step: rules.Pass, shared: Tensor) -> Tensor:
    return shared.expand(step.width, *shared.shape)


def _unmap(step: rules.Pass, maps: Tensor) -> Tensor:
    return rules.to_rows(maps, step.width)


def _dense_rows(weight: fx.Node) -> int:
    def by_rule(user: fx.Node) -> bool:
        return _name(user) == "linear" and user.args[1] is weight and all(map(_per_client, user.all_input_nodes))

    if not all(map(by_rule, weight.users)):
        return 0
    return sum(math.prod(shape_of(user)[:-1]) for user in weight.users)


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
