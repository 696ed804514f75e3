"""Questions about one node of a traced graph."""

from typing import Any

import torch
from torch import fx

from fedkin.engine.torch_internals import is_aten_operation, parameters_of

aten = torch.ops.aten
DROPOUTS = ("dropout", "feature_dropout")
ATTENTION = "scaled_dot_product_attention"
RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)


def name_of(node: fx.Node) -> str:
    """Return the name of a node's operation without its overload, such as `conv2d`."""
    return getattr(node.target, "__name__", "").split(".")[0]


def shape_of(node: object) -> tuple[int, ...]:
    """Return the shape of one client's value at a node, or `()` if that is not a tensor."""
    if not isinstance(node, fx.Node):
        return ()
    return tuple(getattr(node.meta.get("val"), "shape", ()))


def dtype_of(node: fx.Node) -> torch.dtype | None:
    """Return the type of a node's value, or None if that is not a tensor."""
    return getattr(node.meta.get("val"), "dtype", None)


def is_float32(node: fx.Node) -> bool:
    """Say whether a node's value is a tensor of float32."""
    return dtype_of(node) == torch.float32


def tags_of(node: fx.Node) -> list[torch.Tag]:
    """Return the tags that torch gives a node's operation."""
    return getattr(node.target, "tags", [])


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Return every argument of an ATen operation, in order and with the defaults filled in."""
    parameters = parameters_of(node.target) if is_aten_operation(node.target) else []
    names = [parameter.name for parameter in parameters]
    passed = dict(zip(names, node.args)) | node.kwargs
    return {
        name: passed.get(name, parameter.default_value)
        for name, parameter in zip(names, parameters)
    }


def argument_values(node: fx.Node) -> tuple[Any, ...]:
    """Return the values of `arguments_of`, without their names."""
    return tuple(arguments_of(node).values())


def is_counter(node: Any) -> bool:
    """Say whether a node is BatchNorm counting its batches."""
    if node.target != aten.add_.Tensor or not isinstance(node.args[0], fx.Node):
        return False
    counter = node.args[0]
    return str(counter.meta.get("key")).endswith(".num_batches_tracked") or is_counter(counter)


def takes_statistics(node: fx.Node) -> bool:
    """Say whether a node is a BatchNorm that normalises by the statistics of the batch."""
    return name_of(node) == "batch_norm" and bool(arguments_of(node)["training"])


def mask_shape(node: fx.Node) -> tuple[int, ...] | None:
    """Return the shape of the dropout mask that a node draws, if it draws one."""
    name = name_of(node)
    if name in DROPOUTS and all(node.args[1:]):  # These are the probability and the mode.
        return shape_of(node)
    if name == ATTENTION and arguments_of(node)["dropout_p"]:
        query, key = node.args[:2]
        return (*shape_of(query)[:-1], shape_of(key)[-2])
    if node.target in RECURRENT:
        arguments = arguments_of(node)
        if arguments["train"] and arguments["dropout"]:
            first, second, width = node.meta["val"][0].shape
            return (second, first, width) if arguments["batch_first"] else (first, second, width)
    return None
