"""Cuts a model before its last layer, into the features that the head reads and the head alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from fedkin.core.seeding import seeded
from fedkin.inspection.module_tools import registry_names, set_mode

View = Literal["whole", "features", "head"]
"""Which part of a model a pass goes through."""


@dataclass(frozen=True)
class HeadSplit:
    """Where a model's head begins. Exports store these fields by name."""

    layer: str
    """The path of the module that reads the features."""
    shape: tuple[int, ...]
    """The shape of one row's features, as that module takes them."""
    alone: bool
    """Whether that module gives the logits. Otherwise more follows, such as a temperature."""

    @property
    def width(self) -> int:
        """The number of features of one row."""
        return math.prod(self.shape)

    def features(self, module: nn.Module, x: Tensor) -> Tensor:
        """Map inputs [rows, ...] to float32 features [rows, width]."""
        head_inputs: list[Tensor] = []
        layer = module.get_submodule(self.layer)
        with layer.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
            module(x)
        (z,) = head_inputs
        return z.reshape(-1, self.width).float()

    def head(self, module: nn.Module, example: Tensor, z: Tensor) -> Tensor:
        """Map features `z` [rows, width] to logits [rows, classes, ...].

        If more follows the layer, that is reached by a whole pass on copies of the first row of
        `example`, in which `z` takes the place of the features.
        """
        layer = module.get_submodule(self.layer)
        z = z.reshape(-1, *self.shape)
        if self.alone:
            return layer(z).float()
        modes = {part: part.training for part in module.modules()}
        try:
            with layer.register_forward_pre_hook(lambda _, inputs: (z, *inputs[1:])):
                module.eval()
                other_axes = [1] * (example.dim() - 1)
                return module(example[:1].to(z.device).repeat(z.shape[0], *other_axes))
        finally:
            for part, mode in modes.items():
                part.training = mode

    def function(
        self, view: View, module: nn.Module, example: Tensor
    ) -> Callable[[Tensor], Tensor]:
        """Return the function that computes a view of `module`. `example` is a batch of inputs."""
        if view == "features":
            return partial(self.features, module)
        if view == "head":
            return partial(self.head, module, example)
        return module


def find(new_copy: Callable[[], nn.Module], layer: str, example: Tensor) -> HeadSplit:
    """Return the cut before a layer, once it has been seen to give the logits in both modes.

    Args:
        new_copy: Makes a copy of the model that may be run.
        layer: The path of the model's last layer.
        example: A batch of inputs [rows, ...].

    Raises:
        ValueError: The logits do not come from what `layer` reads and nothing else.
    """
    with seeded("split"), torch.no_grad():
        for alone in (True, False):
            try:
                if _try_cut(new_copy(), layer, example, alone, training=False):
                    split = _try_cut(new_copy(), layer, example, alone, training=True)
                    if split:
                        return split
            except TypeError:  # the layer takes more than the features
                continue
    raise ValueError(
        "the logits also depend on what does not pass through it,"
        " or BatchNorm or dropout follows it"
    )


def _try_cut(
    module: nn.Module, layer: str, example: Tensor, alone: bool, training: bool
) -> HeadSplit | None:
    """Return the cut if, in one mode, its head makes the model's logits of the features."""
    head_inputs: list[Tensor] = []

    def record(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        head_inputs.append(inputs[0].clone())
        torch.manual_seed(0)  # so that dropout inside the head draws the same mask both times

    set_mode(module, training)
    module.get_submodule(layer).register_forward_pre_hook(record)
    logits = module(example.clone())
    z = head_inputs[0] if len(head_inputs) == 1 else None
    if z is None or len(z) != len(example) or not z.is_floating_point():
        raise ValueError("it is not called exactly once, on one entry for each row")
    split = HeadSplit(layer, tuple(z.shape[1:]), alone)
    from_head = split.head(module, example, z)
    if from_head.shape == logits.shape and torch.allclose(from_head, logits, rtol=1e-5, atol=1e-6):
        return split
    return None


class Viewed(nn.Module):
    """A part of a model as a module. It shares the whole model's tensors, under the same names."""

    def __init__(self, whole: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        # These go straight into `vars`, since an assignment would register `whole` as a child.
        shared = {name: vars(whole)[name] for name in (*registry_names(), "training")}
        vars(self).update(shared, _whole=whole, _function=function)

    def train(self, mode: bool = True) -> "Viewed":
        """Set the mode through the whole model, whose class may have its own rule for that."""
        self.training = mode
        vars(self)["_whole"].train(mode)
        return self

    def forward(self, x: Tensor) -> Tensor:
        """Compute the part."""
        return vars(self)["_function"](x)
