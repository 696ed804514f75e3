"""What a GPU can be used for, and how much of it."""

import warnings
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

CONTEXT_BYTES = 512 << 20
"""What CUDA itself takes of a card for each process, outside torch's cap."""
STAND_IN_BYTES = 2 << 30  # for the meta device


def why_no_gpu() -> str | None:
    """What keeps torch from training on this process's GPU, if anything does."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA"
    with warnings.catch_warnings(record=True, action="always") as caught:
        if not torch.cuda.is_available():
            said = str(caught[0].message).splitlines()[0] if caught else "it finds no device"
            return f"torch {torch.__version__} cannot start CUDA {torch.version.cuda}: {said}"
        built = [
            int(name[3:].rstrip("af"))
            for name in torch.cuda.get_arch_list()
            if name.startswith("sm_")
        ]
        major, minor = torch.cuda.get_device_capability()
    if built and 10 * major + minor < min(built):
        return f"torch {torch.__version__} no longer serves cards of capability {major}.{minor}"
    return None


def take_share(share: float) -> None:
    """Cap this process, so that shares which sum to 1 fit on the card. Ray's fraction is only bookkeeping."""
    whole = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(max(share - CONTEXT_BYTES / whole, share / 4))


def room(device: torch.device) -> int:
    """The bytes that this process may take of a GPU, whatever is in use now: bits must not depend on that."""
    if device.type != "cuda":
        return STAND_IN_BYTES
    index = device.index or 0
    return int(
        torch.cuda.get_device_properties(index).total_memory
        * torch.cuda.get_per_process_memory_fraction(index)
    )


def in_few_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """On the CPU, by one copy for each type. Each copy waits for the device."""
    keys, found = defaultdict[torch.dtype, list[str]](list), dict[str, Tensor]()
    for key, value in tensors.items():
        keys[value.dtype].append(key)
    for own in keys.values():
        parts = (
            torch.cat([tensors[key].flatten() for key in own])
            .cpu()
            .split([tensors[key].numel() for key in own])
        )
        found |= {key: part.view(tensors[key].shape) for key, part in zip(own, parts)}
    return {key: found[key] for key in tensors}


def to_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return tensors if all(value.is_cpu for value in tensors.values()) else in_few_copies(tensors)
