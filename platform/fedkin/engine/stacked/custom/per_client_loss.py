"""A custom loss that runs once for each client, on its real rows, while the model's passes are stacked.

Each client's loss is a greenlet, which pauses in each pass until all of them have got there.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedkin.core.seeding import default_generator
from fedkin.engine.one_client import OneClient, terms_of
from fedkin.engine.refusals import Unstackable
from fedkin.engine.requests import Batch, Train
from fedkin.engine.stacked.batches import StackBatches
from fedkin.engine.workspace import Workspace
from fedkin.inspection.architecture import Architecture
from fedkin.inspection.head_split import View


class Target(NamedTuple):
    """What a pass applies."""

    place: int
    view: View

    def model(self, space: Workspace, request: Train) -> Architecture:
        return space.models[request.networks[self.place].layout.model].view(self.view)

    def takes(self, space: Workspace, request: Train, x: Tensor) -> bool:
        """A gradient may pass through features, but not through the model's input."""
        like, of_rows = self.model(space, request).example, not self.place and self.view != "head"
        return (x.shape[1:], x.dtype) == (like.shape[1:], like.dtype) and not (
            of_rows and x.requires_grad
        )


Forward = Callable[[Target, Tensor, Sequence[int]], Tensor]
"""From padded inputs [clients, rows, ...] and each client's real rows, to outputs."""


class Reach:
    """For each network of a step, the clients whose loss has given it a gradient."""

    def __init__(self) -> None:
        self.width, self.slots = 0, dict[Target, set[int]]()

    def watch(self, target: Target, outputs: Sequence[Tensor]) -> None:
        self.width, reached = len(outputs), self.slots.setdefault(target, set())
        for slot, output in enumerate(outputs):
            output.register_hook(lambda _, slot=slot: reached.add(slot))

    def uneven(self) -> bool:
        found, self.slots = self.slots, {}
        return any(0 < len(reached) < self.width for reached in found.values())


class _Pausing(OneClient):
    """One client's loss on one batch. It has the grad mode and the random stream that it would have alone."""

    def start(self, batch: Batch, generator: torch.Generator) -> None:
        self.length, self._generator, self.with_grad = len(batch.y), generator, True
        try:
            from greenlet import getcurrent, greenlet
        except ImportError:  # training alone needs only torch
            raise Unstackable("its loss needs the package greenlet") from None
        self._stack, self.task = (
            getcurrent(),
            greenlet(lambda _: terms_of(self.request.loss(batch, self), batch)),
        )  # type: ignore[misc]

    def resume(self, logits: Tensor | None) -> Any:
        """The target and input of its next pass, or its terms."""
        shared = default_generator(self.space.device)
        shared.set_state(self._generator.get_state())
        with torch.set_grad_enabled(self.with_grad):
            found = self.task.switch(logits)
            self.with_grad = torch.is_grad_enabled()
        self._generator.set_state(shared.get_state())
        return found

    def _apply(self, place: int, view: View, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled() or torch.is_autocast_enabled("cpu"):
            raise Unstackable("its loss sets its own precision")
        return self._stack.switch((Target(place, view), x))


def _padding(lengths: Sequence[int], batch: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For rows laid end to end: the row for each place in a padded stack, and the place of each row."""
    real, starts = (
        np.arange(batch) < np.array(lengths)[:, None],
        np.cumsum([0, *lengths[:-1]])[:, None],
    )
    rows = torch.from_numpy(starts + np.arange(batch) * real).flatten()
    return rows.to(device, non_blocking=True), torch.from_numpy(np.flatnonzero(real)).to(
        device, non_blocking=True
    )


def _pass(
    feed: StackBatches, forward: Forward, target: Target, inputs: Sequence[Tensor]
) -> list[Tensor]:
    lengths, space, first = list(map(len, inputs)), feed.space, feed.requests[0]
    if not all(lengths) or not all(target.takes(space, first, x) for x in inputs):
        raise Unstackable(
            "its loss takes a gradient through the model's input, or gives it another shape than the rows'"
        )
    normalises = target.place in first.parts and target.model(space, first).batch_norm
    if normalises and any((a == 1) != (b == 1) for a, b in zip(lengths, feed.step.lengths)):
        raise Unstackable("its loss changes the number of rows that BatchNorm sees, to or from one")
    batch = -(-max(lengths) // feed.step.batch) * feed.step.batch
    rows, places = _padding(lengths, batch, space.device)
    logits = forward(
        target, torch.cat(tuple(inputs)).index_select(0, rows).unflatten(0, (-1, batch)), lengths
    )
    return [own.clone() for own in logits.index_select(0, places).split(lengths)]


def terms(feed: StackBatches, forward: Forward, batch: Batch, reach: Reach) -> list[Tensor]:
    """Each term of the loss for each place in the stack's padded `batch`."""
    step, shared = feed.step, default_generator(feed.space.device)
    turns = [
        _Pausing(feed.space, *client) for client in zip(feed.requests[: step.width], feed.schedules)
    ]
    for slot, (turn, length) in enumerate(zip(turns, step.lengths)):
        own = slice(slot * step.batch, slot * step.batch + length)
        turn.start(Batch(batch.x[own], batch.y[own]), step.generators[slot])
    state = shared.get_state()
    try:
        found = [turn.resume(None) for turn in turns]
        while not all(turn.task.dead for turn in turns):
            if (
                len({turn.task.dead or (turn.with_grad, own[0]) for turn, own in zip(turns, found)})
                > 1
            ):
                raise Unstackable(
                    "its loss does not run the model in the same way for every client"
                )
            with torch.set_grad_enabled(turns[0].with_grad):
                logits = _pass(feed, forward, found[0][0], [x for _, x in found])
            if logits[0].requires_grad:
                reach.watch(found[0][0], logits)
            found = list(map(_Pausing.resume, turns, logits))
        if any(reach.slots.values()):
            raise Unstackable("its loss takes a gradient through a pass")
    finally:
        for turn in turns:
            if turn.task:  # paused, perhaps inside a context that would restore the grad mode when it is collected
                with torch.enable_grad():
                    turn.task.throw()
        shared.set_state(state)
    if len(set(map(len, found))) > 1:
        raise Unstackable("its loss does not have the same terms for every client")
    rows, _ = _padding(step.lengths, step.batch, batch.y.device)
    return [torch.cat(term).index_select(0, rows) for term in zip(*found)]
