"""Watches the state that a method's own loss or step changes while a stack trains."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from fedkin import engine
from fedkin.core import weights
from fedkin.core.seeding import default_generator
from fedkin.engine.refusals import (
    NotRowWise,
    Unstackable,
    UnverifiedStack,
    first_line,
    out_of_memory,
)
from fedkin.engine.requests import Train
from fedkin.engine.stacked.custom import row_wise
from fedkin.user_code.snapshot import Snapshot

ENGINE = Path(engine.__file__).parent
LIBRARIES = (Path(torch.__file__).parent, Path(row_wise.__file__), Path(weights.__file__))
"""The code that a method calls, and that an error passes through on its way out of the method."""


@contextmanager
def guarding_state(
    requests: Sequence[Train], loss_per_client: bool, device: torch.device
) -> Iterator[None]:
    """Let a method's code keep state in a stack only as it would client by client.

    A stack that fails for any reason leaves no trace in that state.

    Args:
        requests: The stack's requests.
        loss_per_client: Whether their loss runs once for each client.
        device: The device whose global generator the code must not draw from.

    Raises:
        NotRowWise: If the loss should be tried again, once for each client.
        Unstackable: If the requests must go to the eager path.
    """
    first = requests[0]
    if not (first.loss or first.step):
        yield
        return
    is_row_wise_loss = bool(first.loss) and not loss_per_client
    state = _MethodState(requests, device)
    try:
        yield
        state.require_allowed_changes(is_row_wise_loss)
    except BaseException as error:
        state.restore()
        if not _arose_in_method(error):
            raise
        if is_row_wise_loss:
            raise NotRowWise(first_line(error)) from error
        raise UnverifiedStack(f"its loss or step fails on a stack ({first_line(error)})") from error


class _MethodState:
    """Snapshots of all that a stack's losses and step can reach."""

    def __init__(self, requests: Sequence[Train], device: torch.device) -> None:
        first = requests[0]
        self._code = "step" if first.step else "loss"
        self._constant = Snapshot([first.step, torch.default_generator, default_generator(device)])
        self._first_loss = Snapshot([first.loss])
        self._other_losses = Snapshot(request.loss for request in requests[1:])
        opaque = self._constant.opaque + self._first_loss.opaque + self._other_losses.opaque
        if opaque:
            raise Unstackable(
                f"its loss or step reads {opaque[0]}, whose state cannot be put back after a trial"
            )

    def require_allowed_changes(self, is_row_wise_loss: bool) -> None:
        """Allow only a loss that runs for each client to change state, and only its client's."""
        changes = self._constant.changes()
        if is_row_wise_loss and (changes or self._first_loss.changes()):
            raise NotRowWise("state")
        if changes:
            raise Unstackable(f"its {self._code} changes {changes[0].name}")
        by_others = {(id(change.holder), change.name) for change in self._other_losses.changes()}
        for change in self._first_loss.changes():
            is_shared = (id(change.holder), change.name) in by_others
            if is_shared and not self._first_loss.is_log(change.holder):
                raise Unstackable(f"its loss changes {change.name}, which its clients share")

    def restore(self) -> None:
        """Undo every change."""
        for snapshot in (self._constant, self._first_loss, self._other_losses):
            snapshot.restore()


def _arose_in_method(error: BaseException) -> bool:
    """Say whether an error arose in a method's code, which may simply not accept stacked values."""
    if not isinstance(error, Exception) or isinstance(error, Unstackable) or out_of_memory(error):
        return False
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    callers = [file for file in files if not any(map(file.is_relative_to, LIBRARIES))]
    return not callers[-1].is_relative_to(ENGINE)
