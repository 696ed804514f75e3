"""A model cut before its last layer: the features that the head reads, and the head alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from fedkin.core.seeding import seeded
from fedkin.inspection.handling import set_mode

View = Literal["whole", "features", "head"]


@dataclass(frozen=True)
class HeadSplit:
    layer: str
    """The path of the module that reads the features."""
    shape: tuple[int, ...]
    """Of one row's features, as that module takes them."""
    alone: bool
    """Whether it gives the logits. Otherwise more follows, such as a temperature."""

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def features(self, module: nn.Module, x: Tensor) -> Tensor:
        """[rows, width]"""
        seen: list[Tensor] = []
        with module.get_submodule(self.layer).register_forward_pre_hook(
            lambda _, given: seen.append(given[0])
        ):
            module(x)
        (z,) = seen
        return z.reshape(-1, self.width).float()

    def head(self, module: nn.Module, example: Tensor, z: Tensor) -> Tensor:
        """What follows the layer is reached by a pass on `example`, in which `z` takes the place of the features."""
        layer, z = module.get_submodule(self.layer), z.reshape(-1, *self.shape)
        if self.alone:
            return layer(z).float()
        modes = {part: part.training for part in module.modules()}
        try:
            with layer.register_forward_pre_hook(lambda _, given: (z, *given[1:])):
                return module.eval()(
                    example[:1].to(z.device).repeat(z.shape[0], *[1] * (example.dim() - 1))
                )
        finally:
            for part, mode in modes.items():
                part.training = mode

    def function(
        self, view: View, module: nn.Module, example: Tensor
    ) -> Callable[[Tensor], Tensor]:
        return {
            "features": partial(self.features, module),
            "head": partial(self.head, module, example),
        }.get(view, module)


def find(copy: Callable[[], nn.Module], layer: str, example: Tensor) -> HeadSplit:
    """Raises an error unless the logits come from what `layer` reads and nothing else, in both modes."""
    seen: list[Tensor] = []

    def note(_: nn.Module, given: tuple[Tensor, ...]) -> None:
        seen.append(given[0].clone())
        torch.manual_seed(0)  # for dropout inside the head

    def fits(alone: bool, training: bool) -> bool:
        module = copy()
        set_mode(module, training)
        module.get_submodule(layer).register_forward_pre_hook(note)
        seen.clear()
        logits = module(example.clone())
        if len(seen) != 1 or len(seen[0]) != len(example) or not seen[0].is_floating_point():
            raise ValueError("it is not called exactly once, on one entry for each row")
        again = HeadSplit(layer, tuple(seen[0].shape[1:]), alone).head(module, example, seen[0])
        return again.shape == logits.shape and torch.allclose(again, logits, 1e-5, 1e-6)

    with seeded("split"), torch.no_grad():
        for alone in (True, False):
            try:
                if fits(alone, False) and fits(alone, True):
                    return HeadSplit(layer, tuple(seen[0].shape[1:]), alone)
            except TypeError:  # it takes more than the features
                continue
    raise ValueError(
        "the logits also depend on what does not pass through it, or BatchNorm or dropout follows it"
    )


class Viewed(nn.Module):
    """A part of a model as a module of its own, with the whole one's tensors under the same names."""

    def __init__(self, whole: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", "training")
        vars(self).update(
            {name: vars(whole)[name] for name in shared}, _whole=whole, _function=function
        )

    def train(self, mode: bool = True) -> "Viewed":
        self.training = mode
        vars(self)["_whole"].train(mode)
        return self

    def forward(self, x: Tensor) -> Tensor:
        return vars(self)["_function"](x)
