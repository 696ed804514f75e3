"""Whether a GPU can be used, how much of it, and how results come back from it."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

CONTEXT_BYTES = 512 << 20
"""What CUDA itself takes of a card for each process, outside torch's cap."""
STAND_IN_BYTES = 2 << 30
"""The room that is assumed on a device that is no GPU, such as the meta device."""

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


def in_few_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Bring tensors to the CPU by one copy for each type, since each copy waits for the device."""
    keys_by_type: dict[torch.dtype, list[str]] = defaultdict(list)
    for key, value in tensors.items():
        keys_by_type[value.dtype].append(key)
    on_cpu = {}
    for keys in keys_by_type.values():
        joined = torch.cat([tensors[key].flatten() for key in keys]).cpu()
        parts = joined.split([tensors[key].numel() for key in keys])
        for key, part in zip(keys, parts):
            on_cpu[key] = part.view(tensors[key].shape)
    return {key: on_cpu[key] for key in tensors}


def to_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors on the CPU. If all are there already, nothing is copied."""
    if all(value.is_cpu for value in tensors.values()):
        return tensors
    return in_few_copies(tensors)
