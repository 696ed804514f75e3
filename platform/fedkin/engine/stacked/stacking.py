"""Divides clients into stacks, and puts their tensors side by side along a first axis."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor

from fedkin.core.uploads import each_placed
from fedkin.core.weights import Weights
from fedkin.engine.compile.plan import Plan
from fedkin.engine.refusals import Unstackable
from fedkin.inspection.architecture import Architecture

T = TypeVar("T")


def round_up(count: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `count`."""
    return (count + multiple - 1) // multiple * multiple


def split_evenly(items: Sequence[T], width: int) -> list[Sequence[T]]:
    """Split items into as few runs of at most `width` as possible, all of about the same length."""
    count = round_up(len(items), width) // width
    bounds = [index * len(items) // count for index in range(count)]
    return [items[start:end] for start, end in pairwise([*bounds, len(items)])]


def stack_tensors(
    plan: Plan, key: str, models: Sequence[Mapping[str, Tensor]], device: torch.device
) -> Tensor:
    """Return a new tensor [clients, ...] on `device`, of the tensor `key` in each model.

    The weights of the plan's 2D convolutions are laid out with their input channels last.
    """
    if key not in plan.convolution_weights or models[0][key].dim() != 4:
        return stack_plainly(key, models, device)
    if device.type == "cpu":
        return torch.stack([model[key].movedim(1, -1) for model in models]).movedim(-1, 2)
    # A GPU joins tensors in one launch only if they are contiguous.
    return stack_plainly(key, models, device).movedim(2, -1).contiguous().movedim(-1, 2)


def stack_plainly(key: str, models: Sequence[Mapping[str, Tensor]], device: torch.device) -> Tensor:
    """Return a new tensor [clients, ...] on `device`, of the tensor `key` in each model."""
    return torch.stack(list(each_placed(key, [model[key] for model in models], device)))


def require_types(model: Architecture, all_weights: Iterable[Weights]) -> None:
    """Raise `Unstackable` unless all tensors have the types that they have in the model.

    The eager path casts weights as it loads them, which a stack does not do.
    """
    types = {key: value.dtype for key, value in model.initial.items()}
    for weights in {id(weights): weights for weights in all_weights}.values():
        for key, value in weights.items():
            dtype = value.dtype
            if dtype is not types.get(key, dtype):
                raise Unstackable(f"it is given {key} as {dtype}")
