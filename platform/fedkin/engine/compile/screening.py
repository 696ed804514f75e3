"""Lets a model be stacked only if a trace is the whole truth about it, at every batch length that it meets."""

from collections.abc import Iterable

import torch
from torch import fx, nn

from fedkin.core.seeding import seeded
from fedkin.engine.compile import independence, transcript
from fedkin.engine.compile.samples import rows_of, shaken
from fedkin.engine.compile.tracing import (
    ATTENTION,
    DROPOUTS,
    RECURRENT,
    arguments_of,
    drawn_shape,
    is_counter,
    name_of,
    takes_statistics,
    trace,
)
from fedkin.engine.refusals import Unstackable, UnverifiedStack, first_line
from fedkin.inspection.architecture import Architecture
from fedkin.inspection.handling import hooks_of, set_mode
from fedkin.user_code.snapshot import equal

ROWS = 3
READS_LENGTH = "its forward pass depends on the batch's length"


class Screening:
    """One model in one mode. Making it raises `Unstackable` if the model cannot be stacked."""

    def __init__(self, model: Architecture, training: bool) -> None:
        self.model, self.training = model, training
        if changes := model.changes[training]:
            raise Unstackable(f"it changes {changes[0]}")
        if model.opaque:
            raise Unstackable(f"it holds {model.opaque[0]}, whose state a trace cannot see")
        if any(value.is_complex() for value in model.initial.values()):
            raise Unstackable("it has complex weights")
        self._module = model.copy()
        _require_no_hidden_code(self._module, training)
        self._usual = {False: self._transcript(ROWS, False)}
        self._lengths: dict[int, bool] = {}

        # Other weights and other rows in the second trace show whatever has slipped out of it as a constant.
        weights = shaken(model.initial)
        small, large = (
            trace(model, training, rows_of(model, ROWS)),
            trace(model, training, rows_of(model, ROWS + 1, ROWS), weights),
        )
        if not transcript.of_graph(small.graph, ROWS).matches(
            transcript.of_graph(large.graph, ROWS + 1)
        ):
            raise Unstackable(READS_LENGTH)
        for node in small.graph.find_nodes(op="get_attr"):
            if not equal(*(getattr(traced, node.target) for traced in (small, large))):
                raise Unstackable(
                    "it makes a tensor from its weights, its input or the batch's length outside torch"
                )
        if written := model.written[training] - _statistics(small.graph):
            raise Unstackable(f"its forward pass writes to {min(written)}")
        _require_known_randomness(small.graph, training)
        independence.require_row_axes(small.graph, large.graph, ROWS, training)
        x = rows_of(model, ROWS)
        noise = (
            0.1 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
            if x.is_floating_point()
            else 0
        )
        independence.require_independent_values(
            small, x + x.abs().max() * noise, list(weights.values())
        )

        masks = zip(
            *(filter(None, map(drawn_shape, traced.graph.nodes)) for traced in (small, large))
        )
        self.mask_axes = [next(iter(independence.growing(*shapes)), None) for shapes in masks]
        """For each dropout mask, the axis that counts rows."""

    def admit(self, lengths: Iterable[int]) -> None:
        """Raise `Unstackable` unless the pass does at each of these batch lengths what it does at any other."""
        for length in lengths if self._usual[False].reads_sizes else ():
            if length not in self._lengths:
                single = length == 1 and self.training and self.model.batch_norm
                if single not in self._usual:
                    self._usual[single] = self._transcript(ROWS, single)
                self._lengths[length] = self._transcript(length, single).matches(
                    self._usual[single]
                )
            if not self._lengths[length]:
                raise Unstackable(READS_LENGTH)

    def _transcript(self, rows: int, single: bool) -> transcript.Transcript:
        set_mode(self._module, self.training, single_row=single)
        try:
            with seeded("screening"):
                return transcript.of_pass(self._module, rows_of(self.model, rows), self.training)
        except Unstackable:
            raise
        except Exception as error:
            raise UnverifiedStack(f"it fails on a batch of {rows} ({first_line(error)})") from error


def _require_no_hidden_code(module: nn.Module, training: bool) -> None:
    parts = list(module.modules())
    if any(
        isinstance(part, torch.jit.ScriptModule) or hasattr(part, "_orig_mod") for part in parts
    ):
        raise Unstackable("it is scripted or compiled")
    hooked = any(part._backward_hooks or part._backward_pre_hooks for part in parts)
    if training and (
        hooked
        or nn.modules.module._global_backward_hooks
        or any(map(hooks_of, module.parameters()))
    ):
        raise Unstackable("it has a hook on a gradient")


def _statistics(graph: fx.Graph) -> set[str]:
    """The buffers that BatchNorm keeps, which are all that the stacked path writes to."""
    written = [
        node.args[0] for node in graph.nodes if is_counter(node) and not is_counter(node.args[0])
    ]
    for given in (arguments_of(node) for node in graph.nodes if takes_statistics(node)):
        written += filter(None, (given["running_mean"], given["running_var"]))
    if not all(node.op == "placeholder" for node in written):
        raise Unstackable("its BatchNorm keeps its statistics in a part of a buffer")
    return {node.meta["key"] for node in written}


def _require_known_randomness(graph: fx.Graph, training: bool) -> None:
    for node in graph.nodes:
        if drawn_shape(node) and not training:
            raise Unstackable("it draws dropout masks in eval mode")
        name = name_of(node)
        known = name in (*DROPOUTS, ATTENTION) or node.target in RECURRENT
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and not known:
            given = arguments_of(node)
            if (
                given.get("train", True)
                and given.get("training", True)
                and given.get("dropout", True)
            ):
                raise Unstackable(f"it draws random numbers with {name}")
