"""Patterns in a traced graph for which the stacked path has a faster way."""

import math

from torch import fx

from fedkin.engine.compile.nodes import (
    argument_values,
    arguments_of,
    aten,
    is_float32,
    name_of,
    shape_of,
)

MANY_ENTRIES = 1024
"""The size of an embedding from which its whole gradient costs more than finding a batch's ids."""


def sole_pool(node: fx.Node) -> fx.Node | None:
    """Return the max-pooling that is the only user of a 2D convolution.

    It counts only if it leaves well under half of the positions.
    """
    if node.target != aten.conv2d.default or len(node.users) != 1 or len(shape_of(node)) != 4:
        return None
    (pool,) = node.users
    shrinks = 3 * math.prod(shape_of(pool)) <= math.prod(shape_of(node))
    return pool if name_of(pool) == "max_pool2d" and shrinks else None


def sole_clamp(node: fx.Node) -> tuple[float, float] | None:
    """Return the limits of the activation that is a value's only user, if all it does is clamp."""
    if len(node.users) != 1:
        return None
    (user,) = node.users
    if name_of(user) == "hardtanh":
        arguments = arguments_of(user)
        return arguments["min_val"], arguments["max_val"]
    return {"relu": (0, math.inf), "relu6": (0, 6)}.get(name_of(user))


def is_dense_layer(node: fx.Node) -> bool:
    """Say whether a node is a float32 `linear` with a matrix, and a bias per output or none."""
    if name_of(node) != "linear" or not all(map(is_float32, node.all_input_nodes)):
        return False
    _, weight, bias = argument_values(node)
    return len(shape_of(weight)) == 2 and (bias is None or shape_of(bias) == shape_of(weight)[:1])


def dense_rows(weight: fx.Node) -> int:
    """Return how many rows a pass multiplies a matrix with, or 0 if it has any other use."""
    for user in weight.users:
        only_as_matrix = user.args[1:2] == (weight,) and user.args.count(weight) == 1
        if not (is_dense_layer(user) and only_as_matrix):
            return 0
        if not all(map(_differs_by_client, user.all_input_nodes)):
            return 0
    return sum(math.prod(shape_of(user)[:-1]) for user in weight.users)


def is_large_embedding(weight: fx.Node) -> bool:
    """Say whether a tensor is a large float32 matrix whose only use is to look entries up."""
    only_looked_up = all(
        name_of(user) == "embedding" and _differs_by_client(user.all_input_nodes[1])
        for user in weight.users
    )
    if not (weight.users and only_looked_up and is_float32(weight)):
        return False
    return shape_of(weight)[0] >= MANY_ENTRIES


def is_convolution_weight(weight: fx.Node) -> bool:
    """Say whether a 2D convolution reads a tensor."""
    return any(name_of(user) == "conv2d" for user in weight.users)


def _differs_by_client(node: fx.Node) -> bool:
    """Say whether a value depends on the input or the weights."""
    pending = [node]
    visited = {node}
    while pending:
        node = pending.pop()
        if node.op == "placeholder":
            return True
        pending += [source for source in node.all_input_nodes if source not in visited]
        visited.update(node.all_input_nodes)
    return False
