"""Whether a GPU can be used, how much of it, and how tensors cross to it and back."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

CONTEXT_BYTES = 512 << 20
"""What CUDA itself takes of a card for each process, outside torch's cap."""
STAND_IN_BYTES = 16 << 30
"""The room that is assumed on any device other than CUDA's, since torch cannot tell it."""

Key = TypeVar("Key")

DeviceMap = Callable[[Callable[[str, Any], Any], Iterable[Any]], Iterator[Any]]
"""Like `map`, on some devices. The function takes the name of a device, and then an item."""


def why_no_gpu() -> str | None:
    """Return what keeps torch from training on this process's GPU, or None if nothing does."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA"
    with warnings.catch_warnings(record=True, action="always") as caught:
        if not torch.cuda.is_available():
            reason = str(caught[0].message).splitlines()[0] if caught else "it finds no device"
            return f"torch {torch.__version__} cannot start CUDA {torch.version.cuda}: {reason}"
        supported = _supported_capabilities()
        major, minor = torch.cuda.get_device_capability()
    if supported and 10 * major + minor < min(supported):
        return f"torch {torch.__version__} no longer serves cards of capability {major}.{minor}"
    return None


def _supported_capabilities() -> list[int]:
    """Return the compute capabilities that torch is built for, such as 90 for `sm_90a`."""
    names = [name for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    return [int(name.removeprefix("sm_").rstrip("af")) for name in names]


def why_unusable(name: str) -> str | None:
    """Return what keeps torch from training on the device of this name, or None if nothing does."""
    try:
        device = torch.device(name)
    except RuntimeError:
        return "it knows no such device"
    try:
        if device.type == "cuda" and (reason := why_no_gpu()):
            return reason
        torch.ones(1, device=device).item()
    except Exception as error:  # Each kind of device fails in a way of its own.
        return str(error).splitlines()[0].partition(". ")[0]
    return None


def take_share(share: float) -> None:
    """Cap this process's GPU memory, so that processes whose shares sum to 1 fit on the card.

    Ray's fraction of a GPU is only bookkeeping, and caps nothing.
    """
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(max(share - CONTEXT_BYTES / total, share / 4))


def room(device: torch.device) -> int:
    """Return the bytes that this process may take of a GPU.

    It ignores what is in use now, since a run's bits must not depend on that.
    """
    if device.type != "cuda":
        return STAND_IN_BYTES
    index = device.index or 0
    total = torch.cuda.get_device_properties(index).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(index))


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a tensor on `device`. A copy from the CPU does not wait for the device."""
    return tensor.to(device, non_blocking=tensor.is_cpu)


def staging_buffer(like: Tensor, device: torch.device) -> Tensor:
    """Return memory on the CPU, shaped like a tensor, that `device` reaches at full speed."""
    return torch.empty(like.shape, dtype=like.dtype, pin_memory=device.type == "cuda")


def in_one_copy(tensors: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """Bring tensors of one device to the CPU in one flat copy, since each copy waits for it.

    The results are contiguous, and share their memory.
    """
    # With the widest types first, every tensor begins at a multiple of its element's size.
    keys = sorted(tensors, key=lambda key: -tensors[key].element_size())
    flat = [tensors[key].detach().contiguous().view(-1) for key in keys]
    joined = torch.cat([part.as_strided(part.shape, (1,)).view(torch.uint8) for part in flat])
    arrived = staging_buffer(joined, joined.device).copy_(joined)
    parts = dict(zip(keys, arrived.split([part.nbytes for part in flat])))
    return {key: parts[key].view(value.dtype).view(value.shape) for key, value in tensors.items()}


def to_cpu(tensors: dict[Key, Tensor]) -> dict[Key, Tensor]:
    """Return the tensors on the CPU. Those that are there already are not copied."""
    away = {key: value for key, value in tensors.items() if not value.is_cpu}
    return tensors | in_one_copy(away) if away else tensors
