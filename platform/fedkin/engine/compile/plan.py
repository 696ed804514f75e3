"""Turns a traced graph into a program that runs a whole stack of clients."""

import math
import operator
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fedkin.engine.compile import chains, patterns, rules
from fedkin.engine.compile.nodes import (
    ATTENTION,
    DROPOUTS,
    RECURRENT,
    argument_values,
    arguments_of,
    aten,
    is_counter,
    is_float32,
    mask_shape,
    name_of,
    shape_of,
    tags_of,
    takes_statistics,
)
from fedkin.engine.compile.rules import StackStep
from fedkin.engine.compile.vectorised import Operand, VectorisedOperation
from fedkin.engine.refusals import Unstackable
from fedkin.engine.torch_internals import UNSAFE_VIEW, is_aten_operation

# fmt: off
ACTIVATIONS = {
    "relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus",
    "hardtanh", "hardswish", "hardsigmoid", "log_sigmoid", "sigmoid", "tanh",
}
# fmt: on

# The operations on feature maps, each with its number of spatial axes.
CONVOLUTIONS = {f"conv{kind}{axes}d": axes for kind in ("", "_transpose") for axes in (1, 2, 3)}
RESAMPLINGS = {
    f"{kind}{axes}d": axes
    for kind in ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")
    for axes in (1, 2, 3)
} | {"upsample_nearest2d": 2, "upsample_bilinear2d": 2}

UNSUPPORTED_OPTIONS = ("sparse", "sparse_grad", "scale_grad_by_freq", "enable_gqa")


class Plan:
    """The program for a stack of one architecture, in one mode and for one batch size.

    Args:
        traced: The graph of one client's pass, from `trace`.
        batch: The number of rows that it was traced on.
        mask_axes: For each dropout mask, the axis that counts the rows.

    Attributes:
        keys: The names of the model's tensors.
        used: Those of them that the pass reads.
        dense_rows: For each matrix that only dense layers use, the number of rows that one
            client's step multiplies it with.
        embeddings: The large matrices whose only use is to look entries up.
        convolution_weights: The tensors that 2D convolutions read.
        is_random: Whether the pass draws dropout masks.
        lstm_width: The units of its widest LSTM, or 0 if it has none.
        activations: The number of elements that one client's forward pass produces.
        chain_layers: The layers for the chain kernel, or none if the model is not a plain chain.
    """

    def __init__(self, traced: fx.GraphModule, batch: int, mask_axes: list[int | None]) -> None:
        graph = traced.graph
        weights = {node.meta["key"]: node for node in graph.find_nodes(op="placeholder")[1:]}
        self.batch = batch
        self.keys = list(weights)
        self.used = {key for key, node in weights.items() if node.users}
        dense_rows = {key: patterns.dense_rows(node) for key, node in weights.items()}
        self.dense_rows = {key: rows for key, rows in dense_rows.items() if rows}
        self.embeddings = {key for key in weights if patterns.is_large_embedding(weights[key])}
        self.convolution_weights = {
            key for key, node in weights.items() if patterns.is_convolution_weight(node)
        }
        self.is_random = bool(mask_axes)
        lstms = graph.find_nodes(op="call_function", target=aten.lstm.input)
        self.lstm_width = max((node.meta["val"][2].shape[-1] for node in lstms), default=0)
        self.activations = sum(map(_elements_produced, graph.nodes))
        self.chain_layers = chains.chain_layers(graph)
        self._program = fx.GraphModule(traced, _Translator(graph, mask_axes).translate()).forward

    def __call__(self, step: StackStep, x: Tensor, weights: Mapping[str, Any]) -> Tensor:
        """Return the outputs [clients, batch, ...] for inputs and weights in the ROWS form."""
        return self._program(
            step, x, *(weights[key] if key in self.used else None for key in self.keys)
        )


def _elements_produced(node: fx.Node) -> int:
    if node.op != "call_function" or getattr(node.target, "is_view", False):
        return 0
    if node.target in RECURRENT:  # It keeps its gates and states, at every level.
        return 6 * arguments_of(node)["num_layers"] * node.meta["val"][0].numel()
    return math.prod(shape_of(node))


class StackedForm(Enum):
    """How a value of the stacked program lies. `rules` describes ROWS and MAPS."""

    SHARED = auto()
    """One value for all clients."""
    ROWS = auto()
    MAPS = auto()


SHARED = StackedForm.SHARED
ROWS = StackedForm.ROWS
MAPS = StackedForm.MAPS


class _StackedValue(NamedTuple):
    form: StackedForm
    node: fx.Node


class _Translator:
    """Builds the stacked program's graph, choosing a rule for each node of one client's graph."""

    def __init__(self, source: fx.Graph, mask_axes: list[int | None]) -> None:
        self._source = source
        self._mask_axes = dict(zip(filter(mask_shape, source.nodes), mask_axes))
        self._graph = fx.Graph()
        self._step = self._graph.placeholder("step")
        self._values: dict[fx.Node, dict[StackedForm, fx.Node]] = {}
        """For each source node, its stacked value in each form. The first is the one computed."""
        self._fused: set[fx.Node] = set()
        """The source nodes whose work is done by the rule of the operation before them."""

    def translate(self) -> fx.Graph:
        """Return the graph, whose placeholders are the step and then those of the source."""
        for node in self._source.nodes:
            if node.op == "placeholder":
                self._values[node] = {ROWS: self._graph.placeholder(node.name)}
            elif node.op == "get_attr":
                self._values[node] = {SHARED: self._graph.node_copy(node)}
            elif node.op == "output":
                self._graph.output(self._in_form(node.args[0], ROWS))
            else:
                value = self._operation(node)
                self._values[node] = {value.form: value.node}
        return self._graph

    def _operation(self, node: fx.Node) -> _StackedValue:
        name = name_of(node)
        forms = [self._form_of(source) for source in node.all_input_nodes]
        if node in self._fused:
            return self._first_input(node, MAPS)
        if node.target is operator.getitem:
            return self._unchanged(node, forms[0])
        if not is_aten_operation(node.target):
            raise Unstackable(f"it calls {name}")
        if name in DROPOUTS:
            return self._dropout(node, forms[0])
        for option in UNSUPPORTED_OPTIONS:
            if arguments_of(node).get(option):
                raise Unstackable(f"it uses {name} with {option}")

        # These may draw masks or take statistics, so they need their rules even on shared values.
        if name == ATTENTION:
            return self._by_rule(rules.attention, node, ROWS, row_axis=self._mask_axes.get(node))
        if node.target in RECURRENT:
            row_axis = self._mask_axes.get(node)
            return self._by_rule(rules.recurrent, node, ROWS, cell=name, row_axis=row_axis)
        if takes_statistics(node):
            return self._training_batch_norm(node)

        if all(form is SHARED for form in forms):
            return self._unchanged(node, SHARED)
        if is_counter(node):
            return self._by_rule(rules.count_batch, node, ROWS)
        if SHARED in forms:
            return self._vectorised(node)
        return self._specialised(node, forms) or self._vectorised(node)

    def _dropout(self, node: fx.Node, form: StackedForm) -> _StackedValue:
        if node not in self._mask_axes:  # It is switched off.
            return self._first_input(node, form)
        x = self._in_form(node.all_input_nodes[0], ROWS)
        options = {"row_axis": self._mask_axes[node], "layout": _mask_layout(node)}
        result = self._emit(rules.dropout, self._step, x, node.args[1], **options)
        return _StackedValue(ROWS, result)

    def _training_batch_norm(self, node: fx.Node) -> _StackedValue:
        limits = patterns.sole_clamp(node)
        if not limits:
            return self._by_rule(rules.batch_norm, node, MAPS)
        self._fused.update(node.users)
        return self._by_rule(rules.batch_norm, node, MAPS, limits=limits)

    def _specialised(self, node: fx.Node, forms: list[StackedForm]) -> _StackedValue | None:
        """Translate an operation on stacked values by a rule of its own, if it has one."""
        name = name_of(node)
        sources = node.all_input_nodes
        if name in ACTIVATIONS or torch.Tag.pointwise in tags_of(node):
            if any(shape_of(source) != shape_of(sources[0]) for source in sources):
                return None
            return self._unchanged(node, MAPS if MAPS in forms else ROWS)
        if name == "embedding":
            return self._by_rule(rules.embedding, node, ROWS)
        if not all(map(is_float32, sources)):
            return None
        return self._on_maps(node, forms) or self._on_rows(node)

    def _on_maps(self, node: fx.Node, forms: list[StackedForm]) -> _StackedValue | None:
        name = name_of(node)
        spatial_axes = len(shape_of(node.all_input_nodes[0])) - 2
        pool = patterns.sole_pool(node)
        if pool:
            self._fused.add(pool)
            options = {"pool": argument_values(pool)[1:], "shape": shape_of(pool)[2:]}
            return self._by_rule(rules.pooled_convolution, node, MAPS, **options)
        if RESAMPLINGS.get(name) == spatial_axes:
            return self._unchanged(node, MAPS)
        if CONVOLUTIONS.get(name) == spatial_axes:
            operation: Any = node.target
            option_names = list(arguments_of(node))[3:]  # They follow the input, weight and bias.
            rule = rules.convolution(operation, option_names.index("groups"))
            return self._by_rule(rule, node, MAPS)
        if name == "batch_norm":
            return self._by_rule(rules.batch_norm, node, MAPS)
        if name == "group_norm":
            return self._by_rule(rules.group_norm, node, MAPS)
        if name == "cat" and MAPS in forms and arguments_of(node)["dim"] == 1:
            return self._by_rule(rules.concatenate_channels, node, MAPS)
        return None

    def _on_rows(self, node: fx.Node) -> _StackedValue | None:
        if name_of(node) == "layer_norm" and None not in argument_values(node):
            return self._by_rule(rules.layer_norm, node, ROWS)
        if patterns.is_dense_layer(node):
            return self._by_rule(rules.linear, node, ROWS)
        if node.target == aten.flatten.using_ints and shape_of(node.all_input_nodes[0]):
            return self._by_rule(rules.flatten, node, ROWS)
        return None

    def _vectorised(self, node: fx.Node) -> _StackedValue:
        """Translate an operation that has no rule into one that runs under vmap."""
        # Stacked values are strided as no single client's are, so a view may have to copy.
        is_view = name_of(node) in ("view", UNSAFE_VIEW)
        target = aten.reshape.default if is_view else node.target
        sources = node.all_input_nodes

        def operand(source: fx.Node) -> Any:
            return Operand(sources.index(source))

        args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
        forms = [SHARED if self._form_of(source) is SHARED else ROWS for source in sources]
        operation = VectorisedOperation(target, args, kwargs, [form is ROWS for form in forms])
        operands = [self._in_form(source, form) for source, form in zip(sources, forms)]
        return _StackedValue(ROWS, self._emit(operation, self._step, *operands))

    def _by_rule(
        self, rule: Callable[..., Any], node: fx.Node, form: StackedForm, **options: Any
    ) -> _StackedValue:
        """Apply a rule to a node's first argument in `form`, and to the others in ROWS."""
        first, *others = argument_values(node)
        arguments = [self._in_form(first, form), *self._in_form(others, ROWS)]
        return _StackedValue(form, self._emit(rule, self._step, *arguments, **options))

    def _unchanged(self, node: fx.Node, form: StackedForm) -> _StackedValue:
        """Apply the node's own operation, to values in `form`."""
        copy = self._graph.node_copy(node, lambda source: self._in_form(source, form))
        return _StackedValue(form, copy)

    def _first_input(self, node: fx.Node, form: StackedForm) -> _StackedValue:
        """Skip a node, by passing its first input on."""
        return _StackedValue(form, self._in_form(node.all_input_nodes[0], form))

    def _form_of(self, node: fx.Node) -> StackedForm:
        return next(iter(self._values[node]))

    def _in_form(self, argument: Any, form: StackedForm) -> Any:
        """Return an argument with each source node replaced by its stacked value in `form`."""
        return fx.map_arg(argument, lambda node: self._converted(node, form))

    def _converted(self, node: fx.Node, form: StackedForm) -> fx.Node:
        """Return a node's stacked value in `form`. Each conversion is emitted only once."""
        values = self._values[node]
        if form in values:
            return values[form]
        if ROWS not in values and MAPS in values:
            values[ROWS] = self._emit(_maps_to_rows, self._step, values[MAPS])
        elif ROWS not in values:
            values[ROWS] = self._emit(_shared_to_rows, self._step, values[SHARED])
        if form is MAPS:
            values[MAPS] = self._emit(rules.to_maps, values[ROWS])
        return values[form]

    def _emit(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        # fx generates code that calls its target by name, so the target must be a plain function.
        def operation(*values: Any, **options: Any) -> Any:
            return function(*values, **options)

        return self._graph.call_function(operation, args, kwargs)


def _mask_layout(node: fx.Node) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shape of a dropout's mask, and its axes from the outermost in memory inwards."""
    shape = shape_of(node)
    axes = range(len(shape))
    if name_of(node) == "dropout":
        strides = node.all_input_nodes[0].meta["val"].stride()
        return shape, tuple(sorted(axes, key=lambda axis: -strides[axis]))
    one_for_each_channel = (*shape[:2], *[1] * (len(shape) - 2))
    return one_for_each_channel, tuple(axes)


def _shared_to_rows(step: StackStep, shared: Tensor) -> Tensor:
    return shared.expand(step.width, *shared.shape)


def _maps_to_rows(step: StackStep, maps: Tensor) -> Tensor:
    return rules.to_rows(maps, step.width)
