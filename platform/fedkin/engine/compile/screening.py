"""Lets a model be stacked only if a trace is the whole truth about it, at every batch length."""

from collections.abc import Iterable

import torch
from torch import Tensor, fx, nn

from fedkin.core.seeding import seeded
from fedkin.engine.compile import independence, transcript
from fedkin.engine.compile.nodes import (
    ATTENTION,
    DROPOUTS,
    RECURRENT,
    arguments_of,
    is_counter,
    mask_shape,
    name_of,
    tags_of,
    takes_statistics,
)
from fedkin.engine.compile.samples import example_rows, perturbed
from fedkin.engine.compile.tracing import trace
from fedkin.engine.refusals import Unstackable, UnverifiedStack, first_line
from fedkin.engine.torch_internals import has_backward_hooks, is_compiled
from fedkin.inspection.architecture import Architecture
from fedkin.inspection.module_tools import hooks_of, set_mode
from fedkin.user_code.snapshot import equal

SAMPLE_ROWS = 3
READS_LENGTH = "its forward pass depends on the batch's length"


class Screening:
    """The proof that one model can be stacked in one mode.

    Attributes:
        mask_axes: For each dropout mask that the pass draws, the axis that counts the rows.

    Raises:
        Unstackable: From the constructor, if the model cannot be stacked.
    """

    def __init__(self, model: Architecture, training: bool) -> None:
        self.model = model
        self.training = training
        _require_plain_state(model, training)
        self._module = model.copy()
        _require_no_hidden_code(self._module, training)
        self._references = {False: self._transcript(SAMPLE_ROWS, single_row=False)}
        """The transcripts to compare with, by whether BatchNorm is set for a single row."""
        self._is_admitted: dict[int, bool] = {}

        # The second trace has other weights and other rows. That shows whatever has slipped out of
        # torch and come back as a constant.
        weights = perturbed(model.initial)
        small = trace(model, training, example_rows(model, SAMPLE_ROWS))
        large = trace(model, training, example_rows(model, SAMPLE_ROWS + 1, SAMPLE_ROWS), weights)
        _require_same_graph(small, large)

        written = model.written[training] - _running_statistics(small.graph)
        if written:
            raise Unstackable(f"its forward pass writes to {min(written)}")
        _require_known_randomness(small.graph, training)
        independence.require_row_axes(small.graph, large.graph, SAMPLE_ROWS, training)
        independence.require_independent_values(small, _noisy_rows(model), list(weights.values()))
        self.mask_axes = _mask_axes(small.graph, large.graph)

    def admit(self, lengths: Iterable[int]) -> None:
        """Raise `Unstackable` unless the pass does the same at these batch lengths as at others."""
        if not self._references[False].reads_sizes:
            return
        for length in lengths:
            if length not in self._is_admitted:
                self._is_admitted[length] = self._matches_reference(length)
            if not self._is_admitted[length]:
                raise Unstackable(READS_LENGTH)

    def _matches_reference(self, length: int) -> bool:
        single_row = length == 1 and self.training and self.model.batch_norm
        if single_row not in self._references:
            self._references[single_row] = self._transcript(SAMPLE_ROWS, single_row)
        return self._transcript(length, single_row).matches(self._references[single_row])

    def _transcript(self, rows: int, single_row: bool) -> transcript.Transcript:
        set_mode(self._module, self.training, single_row=single_row)
        try:
            with seeded("screening"):
                x = example_rows(self.model, rows)
                return transcript.of_pass(self._module, x, self.training)
        except Unstackable:
            raise
        except Exception as error:
            raise UnverifiedStack(f"it fails on a batch of {rows} ({first_line(error)})") from error


def _require_plain_state(model: Architecture, training: bool) -> None:
    """Refuse a model by what its first trial showed."""
    if model.changes[training]:
        raise Unstackable(f"it changes {model.changes[training][0]}")
    if model.opaque:
        raise Unstackable(f"it holds {model.opaque[0]}, whose state a trace cannot see")
    if any(value.is_complex() for value in model.initial.values()):
        raise Unstackable("it has complex weights")


def _require_no_hidden_code(module: nn.Module, training: bool) -> None:
    parts = list(module.modules())
    if any(isinstance(part, torch.jit.ScriptModule) or is_compiled(part) for part in parts):
        raise Unstackable("it is scripted or compiled")
    if not training:
        return
    if any(map(has_backward_hooks, parts)) or any(map(hooks_of, module.parameters())):
        raise Unstackable("it has a hook on a gradient")


def _require_same_graph(small: fx.GraphModule, large: fx.GraphModule) -> None:
    """Refuse traces that differ in more than the number of rows."""
    small_calls = transcript.of_graph(small.graph, SAMPLE_ROWS)
    large_calls = transcript.of_graph(large.graph, SAMPLE_ROWS + 1)
    if not small_calls.matches(large_calls):
        raise Unstackable(READS_LENGTH)
    for constant in small.graph.find_nodes(op="get_attr"):
        if not equal(getattr(small, constant.target), getattr(large, constant.target)):
            raise Unstackable(
                "it makes a tensor from its weights, its input or the batch's length outside torch"
            )


def _running_statistics(graph: fx.Graph) -> set[str]:
    """Return the keys of BatchNorm's buffers, which are all that the stacked path writes to."""
    buffers = [
        node.args[0] for node in graph.nodes if is_counter(node) and not is_counter(node.args[0])
    ]
    for node in filter(takes_statistics, graph.nodes):
        arguments = arguments_of(node)
        buffers += filter(None, (arguments["running_mean"], arguments["running_var"]))
    if not all(node.op == "placeholder" for node in buffers):
        raise Unstackable("its BatchNorm keeps its statistics in a part of a buffer")
    return {node.meta["key"] for node in buffers}


def _require_known_randomness(graph: fx.Graph, training: bool) -> None:
    """Refuse all random numbers, except dropout's masks in training."""
    for node in graph.nodes:
        if mask_shape(node) and not training:
            raise Unstackable("it draws dropout masks in eval mode")
        name = name_of(node)
        has_rule = name in (*DROPOUTS, ATTENTION) or node.target in RECURRENT
        if has_rule or torch.Tag.nondeterministic_seeded not in tags_of(node):
            continue
        arguments = arguments_of(node)
        if all(arguments.get(switch, True) for switch in ("train", "training", "dropout")):
            raise Unstackable(f"it draws random numbers with {name}")


def _noisy_rows(model: Architecture) -> Tensor:
    """Return example rows, with some noise if they are floats, so that no two are alike."""
    x = example_rows(model, SAMPLE_ROWS)
    if not x.is_floating_point():
        return x
    noise = 0.1 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    return x + x.abs().max() * noise


def _mask_axes(small: fx.Graph, large: fx.Graph) -> list[int | None]:
    small_shapes = filter(None, map(mask_shape, small.nodes))
    large_shapes = filter(None, map(mask_shape, large.nodes))
    growing = map(independence.growing_axes, small_shapes, large_shapes)
    return [axes[0] if axes else None for axes in growing]
