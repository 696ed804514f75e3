"""Finds the traced passes that are a plain chain of layers, and the criteria that one kernel knows."""

import functools
import math
from typing import Any

import torch
from torch import fx

from fedkin.engine.compile.recording import record
from fedkin.engine.compile.tracing import DROPOUTS, arguments_of, drawn_shape, name_of, shape_of
from fedkin.engine.kernels.chain import ChainLayer, Kind
from fedkin.engine.kernels.conv_pool import Geometry
from fedkin.engine.refusals import Unstackable
from fedkin.tasks.task import Task

aten = torch.ops.aten
FLATTENING = ("flatten", "view", "reshape")


def links_of(graph: fx.Graph) -> tuple[ChainLayer, ...]:
    """Pooled convolutions and then dense layers, each with tensors of its own and perhaps a ReLU; else nothing."""
    value, links = next(iter(graph.nodes)), list[ChainLayer]()
    nodes, rows = (
        iter([node for node in graph.nodes if node.op != "placeholder"]),
        shape_of(value)[0],
    )
    for node in nodes:
        if node.args[:1] != (value,) or value.meta["val"].dtype != torch.float32:
            return ()
        name, before, after = name_of(node), shape_of(value), shape_of(node)
        if node.op == "output":
            return tuple(links) if len(before) == 2 else ()
        if name in FLATTENING and after == (rows, math.prod(before[1:])):
            links += (
                [ChainLayer(Kind.FLATTEN, before[1:], after[1:])]
                if links and len(before) > 2
                else []
            )
        elif node.target == aten.relu.default and links:
            links[-1] = links[-1]._replace(relu=True)
        elif (
            node.target == aten.linear.default
            and len(before) == len(after) == 2
            and (own := _tensors(node))
        ):
            links.append(ChainLayer(Kind.DENSE, before[1:], after[1:], own))
        elif node.target == aten.conv2d.default and len(before) == 4 and (own := _tensors(node)):
            convolution, node = node, next(nodes)
            if node.target != aten.max_pool2d.default or node.args[0] is not convolution:
                return ()
            options, pool = (
                tuple(arguments_of(convolution).values())[3:],
                tuple(arguments_of(node).values())[1:],
            )
            geometry = Geometry(
                before[2:], shape_of(convolution.args[1]), options, pool, shape_of(node)[2:]
            )
            links.append(
                ChainLayer(Kind.POOLED, before[1:], shape_of(node)[1:], own, geometry=geometry)
            )
        elif name != "to" and (name not in DROPOUTS or drawn_shape(node)):
            return ()
        value = node
    return ()


def _tensors(node: fx.Node) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """The keys and shapes of a layer's weight and bias, if they are the model's and serve nothing else."""
    own: list[Any] = [x for x in tuple(arguments_of(node).values())[1:3] if x is not None]
    plain = all(
        x.meta.get("key") and len(x.users) == 1 and x.meta["val"].dtype == torch.float32
        for x in own
    )
    fitting = all(shape_of(bias) == shape_of(own[0])[:1] for bias in own[1:])
    return tuple((x.meta["key"], shape_of(x)) for x in own) if plain and fitting else ()


@functools.lru_cache(16)
def is_cross_entropy(task: Task, classes: int) -> bool:
    """Whether the task's loss on class numbers is torch's, and nothing more."""
    given = torch.zeros(2, classes), torch.zeros(2, dtype=torch.int64), torch.ones(1, 2)
    try:
        logits, labels, _, *calls, output = record(
            lambda: task.stacked_criterion(*given), given
        ).graph.nodes
    except (Unstackable, RuntimeError, IndexError, ValueError):
        return False
    plain = (logits, labels, None, 0, -100, 0.0)  # no class weights, no reduction and no smoothing
    found = [(node.target, tuple(arguments_of(node).values())) for node in calls]
    return found == [(aten.cross_entropy_loss.default, plain)] and output.args[0] is calls[0]
