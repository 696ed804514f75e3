"""One operation under `torch.vmap`, without the checks of its arguments that take longer than most operations."""
# ruff: noqa: SLF001

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._functorch.vmap import lazy_load_decompositions

from fedkin.engine.compile.rules import Pass
from fedkin.engine.refusals import UnverifiedStack, first_line, out_of_memory

_functorch: Any = torch._C._functorch


@dataclass(frozen=True)
class Operand:
    place: int


def _filled(template: Any, tensors: Sequence[Tensor]) -> Any:
    if isinstance(template, tuple | list):
        return [_filled(item, tensors) for item in template]
    return tensors[template.place] if isinstance(template, Operand) else template


class Mapped:
    def __init__(self, target: Any, template: Any, stacked: Sequence[bool]) -> None:
        """`template` is its arguments and options, with an `Operand` for each tensor."""
        lazy_load_decompositions()
        _functorch._set_vmap_fallback_warning_enabled(
            False
        )  # where it loops over the clients, at every step
        self.target, (self.arguments, self.options), self.stacked = target, template, stacked

    def __call__(self, step: Pass, *given: Tensor) -> Any:
        level = _functorch._vmap_increment_nesting(step.width, "error")
        try:
            tensors = [
                _functorch._add_batch_dim(x, 0, level) if own else x
                for x, own in zip(given, self.stacked)
            ]
            options = {name: _filled(value, tensors) for name, value in self.options.items()}
            found = self.target(*_filled(self.arguments, tensors), **options)
            if isinstance(found, Tensor):
                return _functorch._remove_batch_dim(found, level, step.width, 0)
            return [_functorch._remove_batch_dim(part, level, step.width, 0) for part in found]
        except (
            RuntimeError
        ) as error:  # torch has no batched form for some operations, and says so only now
            if out_of_memory(error):
                raise
            raise UnverifiedStack(
                f"torch cannot batch its {self.target.overloadpacket.__name__} ({first_line(error)})"
            ) from error
        finally:
            _functorch._vmap_decrement_nesting()
