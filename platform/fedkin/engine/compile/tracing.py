"""A module's forward pass as a torch.fx graph of ATen operations, for one mode and batch size."""

from collections.abc import Mapping

import torch
from torch import Tensor, fx

from fedkin.core.seeding import seeded
from fedkin.engine.compile import rewrites
from fedkin.engine.compile.recording import record
from fedkin.engine.refusals import Unstackable, first_line, out_of_memory
from fedkin.inspection.architecture import Architecture
from fedkin.inspection.module_tools import load, set_mode


def trace(
    model: Architecture, training: bool, x: Tensor, weights: Mapping[str, Tensor] | None = None
) -> fx.GraphModule:
    """Record one forward pass of a model, and tidy the graph up.

    Args:
        model: The model.
        training: Whether it runs in training mode.
        x: The batch of inputs. The graph holds only for batches of this shape.
        weights: The weights to run with, in place of the model's initial ones.

    Returns:
        A graph whose placeholders are the input and then the model's tensors, each of those with
        its name in `meta["key"]`. Any other tensor that the pass reads is a constant.

    Raises:
        Unstackable: If a graph cannot stand for the pass.
    """
    module = model.copy().to(x.device)
    set_mode(module, training)
    tensors = load(module, weights or {})
    inputs = [x.clone(), *(tensors[key] for key in model.initial)]
    try:
        with seeded("trace", device=x.device), torch.set_grad_enabled(training):
            traced = record(lambda: module(inputs[0]), inputs)
    except Exception as error:
        if out_of_memory(error) or isinstance(error, Unstackable):
            raise
        raise Unstackable(f"its forward pass cannot be traced ({first_line(error)})") from error

    for node, key in zip(traced.graph.find_nodes(op="placeholder"), [None, *model.initial]):
        node.meta["key"] = key
    for key, tensor in load(module, {}).items():
        if tensor is not tensors.get(key):
            raise Unstackable(f"its forward pass writes to {key}")

    if training:
        rewrites.detach_without_grad(traced.graph)
    rewrites.make_functional(traced, inputs)
    rewrites.remove_dead_code(traced.graph)
    rewrites.pool_before_relu(traced.graph)
    rewrites.select_at_once(traced.graph)
    return traced
