"""Recognises the models and the loss that the chain kernel can compute."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fedkin.engine.compile.nodes import (
    DROPOUTS,
    argument_values,
    aten,
    is_float32,
    mask_shape,
    name_of,
    shape_of,
)
from fedkin.engine.compile.recording import record
from fedkin.engine.kernels.chain import ChainLayer, LayerKind
from fedkin.engine.kernels.conv_pool import ConvPoolGeometry
from fedkin.engine.refusals import Unstackable
from fedkin.tasks.task import Task

FLATTENING = ("flatten", "view", "reshape")


class _NotAChain(Exception):
    """The graph has something that the chain kernel cannot compute."""


def chain_layers(graph: fx.Graph) -> tuple[ChainLayer, ...]:
    """Return the layers of a graph that is a plain chain, and none for any other graph.

    A plain chain is pooled convolutions and then dense layers. Each has tensors that nothing else
    uses, and may be followed by a ReLU.
    """
    try:
        return tuple(_follow_chain(graph))
    except _NotAChain:
        return ()


def _follow_chain(graph: fx.Graph) -> list[ChainLayer]:
    value = next(iter(graph.nodes))  # This is the model's input.
    rows = shape_of(value)[0]
    nodes = iter([node for node in graph.nodes if node.op != "placeholder"])
    layers: list[ChainLayer] = []
    for node in nodes:
        if node.args[:1] != (value,) or not is_float32(value):
            break
        before = shape_of(value)
        after = shape_of(node)
        if node.op == "output" and len(before) == 2:
            return layers
        if name_of(node) in FLATTENING and after == (rows, math.prod(before[1:])):
            if layers and len(before) > 2:
                layers.append(ChainLayer(LayerKind.FLATTEN, before[1:], after[1:]))
        elif node.target == aten.relu.default and layers:
            layers[-1] = layers[-1]._replace(relu=True)
        elif node.target == aten.linear.default and len(before) == len(after) == 2:
            layers.append(ChainLayer(LayerKind.DENSE, before[1:], after[1:], _tensors_of(node)))
        elif node.target == aten.conv2d.default and len(before) == 4:
            pool = _next_pool(node, nodes)
            layers.append(_pooled_convolution(node, pool))
            node = pool
        elif not _changes_nothing(node):
            break
        value = node
    raise _NotAChain


def _changes_nothing(node: fx.Node) -> bool:
    return name_of(node) == "to" or (name_of(node) in DROPOUTS and not mask_shape(node))


def _next_pool(convolution: fx.Node, nodes: Iterator[fx.Node]) -> fx.Node:
    pool = next(nodes)
    if pool.target != aten.max_pool2d.default or pool.args[0] is not convolution:
        raise _NotAChain
    return pool


def _pooled_convolution(convolution: fx.Node, pool: fx.Node) -> ChainLayer:
    x, weight, _, *options = argument_values(convolution)
    geometry = ConvPoolGeometry(
        image=shape_of(x)[2:],
        weight=shape_of(weight),
        options=tuple(options),
        pool=argument_values(pool)[1:],
        pooled=shape_of(pool)[2:],
    )
    return ChainLayer(
        LayerKind.POOLED,
        inputs=shape_of(x)[1:],
        outputs=shape_of(pool)[1:],
        tensors=_tensors_of(convolution),
        geometry=geometry,
    )


def _tensors_of(layer: fx.Node) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """Return the key and shape of a layer's weight, and of its bias if it has one."""
    _, weight, bias, *_ = argument_values(layer)
    tensors: list[Any] = [weight] if bias is None else [weight, bias]
    for tensor in tensors:
        if not tensor.meta.get("key") or len(tensor.users) != 1 or not is_float32(tensor):
            raise _NotAChain
    if bias is not None and shape_of(bias) != shape_of(weight)[:1]:
        raise _NotAChain
    return tuple((tensor.meta["key"], shape_of(tensor)) for tensor in tensors)


@functools.lru_cache(16)
def is_cross_entropy(task: Task, classes: int) -> bool:
    """Say whether a task's loss on class numbers is torch's cross-entropy, and nothing more."""
    inputs = (torch.zeros(2, classes), torch.zeros(2, dtype=torch.int64), torch.ones(1, 2))
    try:
        traced = record(lambda: task.stacked_criterion(*inputs), inputs)
    except (Unstackable, RuntimeError, IndexError, ValueError):
        return False
    logits, labels, _, *calls, output = traced.graph.nodes
    # These mean no class weights, no reduction, the usual ignored index and no smoothing.
    plain_call = (aten.cross_entropy_loss.default, (logits, labels, None, 0, -100, 0.0))
    actual_calls = [(node.target, argument_values(node)) for node in calls]
    return actual_calls == [plain_call] and output.args[0] is calls[0]
