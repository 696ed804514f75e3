"""Clients' tensors side by side along a first axis, and how many belong in one stack."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fedkin.core.devices import room
from fedkin.core.weights import Weights
from fedkin.engine.compile.plan import Plan
from fedkin.engine.refusals import Unstackable
from fedkin.inspection.architecture import Architecture

T = TypeVar("T")

# Bytes that a step may touch, and the widest stack. A CPU's stack should stay in cache; a GPU's should fill it.
CPU_BUDGET, CPU_WIDTH = 18 << 20, 64
GPU_SHARE, GPU_WIDTH = 0.4, 512
CPU_WAVE, GPU_WAVE, WAVE_CLIENTS = 128 << 20, 4 << 30, 512


def width_for(bytes_per_client: int, device: torch.device) -> int:
    """A rule of sizes alone: a width chosen by timing would change a run's bits from one day to the next."""
    budget, widest = (
        (CPU_BUDGET, CPU_WIDTH)
        if device.type == "cpu"
        else (int(GPU_SHARE * room(device)), GPU_WIDTH)
    )
    return max(1, min(widest, budget // max(bytes_per_client, 1)))


def wave_for(model_bytes: int, device: torch.device) -> int:
    """How many clients' coroutines are alive at once. No stack is wider, and their results wait on the CPU."""
    budget = CPU_WAVE if device.type == "cpu" else min(GPU_WAVE, max(CPU_WAVE, room(device) // 6))
    return max(2, min(WAVE_CLIENTS, budget // model_bytes))


def split_evenly(items: Sequence[T], width: int) -> list[Sequence[T]]:
    count = -(-len(items) // width)
    return [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]


def stack(
    plan: Plan, key: str, models: Sequence[Mapping[str, Tensor]], device: torch.device
) -> Tensor:
    """A new tensor [clients, ...] of each model's `key`. Convolution kernels are laid out channels-last."""
    tensors = [model[key] for model in models]
    if all(tensor is tensors[0] for tensor in tensors):  # one copy crosses to the device
        tensors = [tensors[0].to(device)] * len(tensors)
    if key in plan.kernels and tensors[0].dim() == 4:
        return torch.stack([tensor.movedim(1, -1) for tensor in tensors]).to(device).movedim(-1, 2)
    return torch.stack(tensors).to(device)


def require_types(model: Architecture, given: Iterable[Weights]) -> None:
    """The eager path casts weights as it loads them. A stack takes only those of the model's own types."""
    types = {key: value.dtype for key, value in model.initial.items()}
    for weights in {id(weights): weights for weights in given}.values():
        for key, value in weights.items():
            if (dtype := value.dtype) is not types.get(key, dtype):
                raise Unstackable(f"it is given {key} as {dtype}")
