"""Sends weights to a GPU only if it does not have them already.

The server's model reaches a host anew with every order: to be trained, scored, and trained again.
So a host keeps what it has sent lately, and knows it again by its bits. What comes out is always
what went in, so nothing here can change a result.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from fedkin.core.devices import move, staging_buffer

KEPT_VERSIONS = 3
"""How many values of one tensor are kept, such as the initial one, the last and the newest."""

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Upload(NamedTuple):
    on_cpu: Tensor
    """A copy that nobody else holds, and so nobody can write to."""
    on_device: Tensor


def _same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    integer = _INTEGERS.get(first.element_size(), first.dtype)
    return first.view(integer).equal(second.view(integer))


class Uploads:
    """The weights that have lately been sent to one device.

    Args:
        device: The device.
        budget: The bytes that they may take there.
    """

    def __init__(self, device: torch.device, budget: int) -> None:
        self.device = device
        self._room = budget
        self._by_name: dict[str, list[_Upload]] = {}
        """The versions of each tensor, with the one that was used longest ago first."""

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Have `placed` use these uploads for the length of a block."""
        token = _IN_USE.set(self)
        try:
            yield
        finally:
            _IN_USE.reset(token)

    def copy_of(self, name: str, tensor: Tensor) -> Tensor:
        """Return the device's copy of a tensor of the CPU, and make one if there is none."""
        versions = self._by_name.setdefault(name, [])
        for position in reversed(range(len(versions))):
            if _same_bits(versions[position].on_cpu, tensor):
                versions.append(versions.pop(position))
                return versions[-1].on_device

        while versions and (len(versions) == KEPT_VERSIONS or tensor.nbytes > self._room):
            self._room += versions.pop(0).on_device.nbytes
        on_cpu = staging_buffer(tensor, self.device).copy_(tensor)
        upload = _Upload(on_cpu, move(on_cpu, self.device))
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            versions.append(upload)
        return upload.on_device


_IN_USE: ContextVar[Uploads | None] = ContextVar("uploads", default=None)


def are_in_use() -> bool:
    """Say whether this code runs for a host on a GPU, where weights may lie on either side."""
    return _IN_USE.get() is not None


def placed(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Return a model's tensor on `device`. The caller must not write to it."""
    uploads = _IN_USE.get()
    if uploads and uploads.device == device and tensor.is_cpu and not tensor.requires_grad:
        return uploads.copy_of(name, tensor)
    return move(tensor, device)


def all_placed(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Return one model's tensors on `device`, as `placed` does."""
    return {name: placed(name, tensor, device) for name, tensor in tensors.items()}


def each_placed(name: str, tensors: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """Return several clients' values of one tensor on `device`. What they share crosses once."""
    if device.type == "cpu":
        return tensors
    on_cpu = {id(tensor): tensor for tensor in tensors if tensor.is_cpu}
    if len(on_cpu) < KEPT_VERSIONS:
        sent = [placed(name, tensor, device) for tensor in on_cpu.values()]
    else:
        sent = list(move(torch.stack(list(on_cpu.values())), device))
    by_id = dict(zip(on_cpu, sent))
    return [by_id.get(id(tensor), tensor) for tensor in tensors]
