"""A custom loss that runs once for each client, on its real rows, while the passes are stacked.

Each client's loss is a greenlet. It pauses in each pass until all of them have got there.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedkin.core.seeding import default_generator
from fedkin.engine.batch_order import real_rows
from fedkin.engine.client_ops import ClientOps, terms_of
from fedkin.engine.refusals import Unstackable
from fedkin.engine.requests import Batch, Train
from fedkin.engine.stacked.batches import StackBatches
from fedkin.engine.stacked.stacking import round_up
from fedkin.engine.workspace import Workspace
from fedkin.inspection.architecture import Architecture
from fedkin.inspection.head_split import View


class PassTarget(NamedTuple):
    """What a pass applies: one view of the network with this index."""

    network: int
    view: View

    def model(self, space: Workspace, request: Train) -> Architecture:
        """Return the architecture of that view."""
        return space.models[request.networks[self.network].layout.model].view(self.view)

    def accepts(self, space: Workspace, request: Train, x: Tensor) -> bool:
        """Say whether a plan can take this input.

        A gradient may pass through features, but not through the input of the model in training.
        """
        example = self.model(space, request).example
        if x.shape[1:] != example.shape[1:] or x.dtype != example.dtype:
            return False
        is_model_input = self.network == 0 and self.view != "head"
        return not (is_model_input and x.requires_grad)


PaddedForward = Callable[[PassTarget, Tensor, Sequence[int]], Tensor]
"""A function from a target, inputs [clients, rows, ...] and each client's length, to outputs."""


class GradientReach:
    """Notes for each network of a step which clients' losses have given it a gradient."""

    def __init__(self) -> None:
        self._width = 0
        self._slots: dict[PassTarget, set[int]] = {}

    def watch(self, target: PassTarget, outputs: Sequence[Tensor]) -> None:
        """Watch each client's output of one pass."""
        self._width = len(outputs)
        reached = self._slots.setdefault(target, set())
        for slot, output in enumerate(outputs):
            output.register_hook(lambda _, slot=slot: reached.add(slot))

    def any_reached(self) -> bool:
        """Say whether any gradient has arrived in this step."""
        return any(self._slots.values())

    def was_uneven(self) -> bool:
        """Say whether some network was reached by only some clients, and begin the next step."""
        uneven = any(0 < len(reached) < self._width for reached in self._slots.values())
        self._slots = {}
        return uneven


class _PausingLoss(ClientOps):
    """One client's loss on one batch, with the grad mode and the generator it would have alone.

    Attributes:
        task: The greenlet in which the loss runs.
        grad_enabled: Its grad mode at the point where it has paused.
        yielded: The target and the input of the pass that it waits for, or at the end its terms.
    """

    yielded: Any

    def prepare(self, batch: Batch, generator: torch.Generator) -> None:
        """Make the greenlet, which starts at the first `resume`."""
        try:
            from greenlet import getcurrent, greenlet
        except ImportError:  # Training alone needs only torch.
            raise Unstackable("its loss needs the package greenlet") from None
        loss: Any = self.request.loss
        self.batch_length = len(batch.y)
        self.grad_enabled = True
        self._generator = generator
        self._scheduler = getcurrent()
        self.task = greenlet(lambda _: terms_of(loss(batch, self), batch))

    def resume(self, output: Tensor | None) -> None:
        """Give the loss the output that it waits for, and run it to its next pass or its end."""
        global_generator = default_generator(self.space.device)
        global_generator.set_state(self._generator.get_state())
        with torch.set_grad_enabled(self.grad_enabled):
            self.yielded = self.task.switch(output)
            self.grad_enabled = torch.is_grad_enabled()
        self._generator.set_state(global_generator.get_state())

    def waits_for(self) -> tuple[bool, PassTarget] | None:
        """Return the grad mode and the target of its next pass, or None if it has ended."""
        if self.task.dead:
            return None
        target, _ = self.yielded
        return self.grad_enabled, target

    def abandon(self) -> None:
        """End the loss now if it is paused.

        It may be inside a context, which would otherwise change the grad mode when it is collected.
        """
        if self.task:
            with torch.enable_grad():
                self.task.throw()

    def _apply(self, index: int, view: View, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled() or torch.is_autocast_enabled("cpu"):
            raise Unstackable("its loss sets its own precision")
        return self._scheduler.switch((PassTarget(index, view), x))


def terms(
    batches: StackBatches, forward: PaddedForward, batch: Batch, reach: GradientReach
) -> list[Tensor]:
    """Run each client's loss on its own rows of a stack's batch.

    Args:
        batches: The stack's batches, at the current step.
        forward: The function that applies a network to the whole stack.
        batch: The padded batch.
        reach: Where it is noted which passes a gradient reaches.

    Returns:
        Each term of the loss, for each row of the padded batch.

    Raises:
        Unstackable: If the clients' losses do not keep in step.
    """
    step = batches.step
    losses = []
    for slot, length in enumerate(step.lengths):
        loss = _PausingLoss(batches.space, batches.requests[slot], batches.batch_orders[slot])
        real = slice(slot * step.batch, slot * step.batch + length)
        loss.prepare(Batch(batch.x[real], batch.y[real]), step.generators[slot])
        losses.append(loss)

    global_generator = default_generator(batches.space.device)
    generator_state = global_generator.get_state()
    try:
        _run_in_step(losses, batches, forward, reach)
    finally:
        for loss in losses:
            loss.abandon()
        global_generator.set_state(generator_state)

    terms_by_client = [loss.yielded for loss in losses]
    if len(set(map(len, terms_by_client))) > 1:
        raise Unstackable("its loss does not have the same terms for every client")
    to_padded, _ = _padding_indices(step.lengths, step.batch, batch.y.device)
    return [torch.cat(term).index_select(0, to_padded) for term in zip(*terms_by_client)]


def _run_in_step(
    losses: list[_PausingLoss], batches: StackBatches, forward: PaddedForward, reach: GradientReach
) -> None:
    """Run all losses to their ends, and make each of their passes once for the whole stack."""
    for loss in losses:
        loss.resume(None)
    while True:
        next_passes = {loss.waits_for() for loss in losses}
        if len(next_passes) > 1:
            raise Unstackable("its loss does not run the model in the same way for every client")
        (next_pass,) = next_passes
        if next_pass is None:
            break
        grad_enabled, target = next_pass
        inputs = [x for _, x in (loss.yielded for loss in losses)]
        with torch.set_grad_enabled(grad_enabled):
            outputs = _stacked_pass(batches, forward, target, inputs)
        if outputs[0].requires_grad:
            reach.watch(target, outputs)
        for loss, output in zip(losses, outputs):
            loss.resume(output)
    if reach.any_reached():
        raise Unstackable("its loss takes a gradient through a pass")


def _stacked_pass(
    batches: StackBatches, forward: PaddedForward, target: PassTarget, inputs: Sequence[Tensor]
) -> list[Tensor]:
    """Return the output of one network for each client's input."""
    space = batches.space
    first = batches.requests[0]
    lengths = [len(x) for x in inputs]
    if not all(lengths) or not all(target.accepts(space, first, x) for x in inputs):
        raise Unstackable(
            "its loss takes a gradient through the model's input,"
            " or gives it another shape than the rows'"
        )
    takes_statistics = target.network in first.parts and target.model(space, first).batch_norm
    pairs = zip(lengths, batches.step.lengths)
    if takes_statistics and any((length == 1) != (usual == 1) for length, usual in pairs):
        raise Unstackable("its loss changes the number of rows that BatchNorm sees, to or from one")

    size = round_up(max(lengths), batches.step.batch)
    to_padded, to_real = _padding_indices(lengths, size, space.device)
    padded = torch.cat(tuple(inputs)).index_select(0, to_padded).unflatten(0, (-1, size))
    outputs = forward(target, padded, lengths).index_select(0, to_real)
    return [output.clone() for output in outputs.split(lengths)]


def _padding_indices(
    lengths: Sequence[int], size: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the indices that pad each client's rows to `size`, and those that undo it.

    The rows lie end to end, and a client is padded with its first row.
    """
    is_real = real_rows(lengths, size)
    starts = np.cumsum([0, *lengths[:-1]])[:, None]
    to_padded = torch.from_numpy(starts + np.arange(size) * is_real).flatten()
    to_real = torch.from_numpy(np.flatnonzero(is_real))
    return to_padded.to(device, non_blocking=True), to_real.to(device, non_blocking=True)
