"""Runs one operation for a whole stack, as `torch.vmap` would.

It leaves out vmap's checks of the arguments, which take longer than most operations.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedkin.engine.compile.rules import StackStep
from fedkin.engine.refusals import UnverifiedStack, first_line, out_of_memory
from fedkin.engine.torch_internals import (
    add_batch_dim,
    enter_vmap,
    exit_vmap,
    prepare_vmap,
    remove_batch_dim,
)


@dataclass(frozen=True)
class Operand:
    """Stands for a tensor among an operation's arguments, by its index among the tensors."""

    index: int


def _with_tensors(template: Any, tensors: Sequence[Tensor]) -> Any:
    if isinstance(template, tuple | list):
        return [_with_tensors(item, tensors) for item in template]
    return tensors[template.index] if isinstance(template, Operand) else template


class VectorisedOperation:
    """An ATen operation for a stack. It is called with the step and the operation's tensors.

    Args:
        operation: The operation.
        args: Its positional arguments, with an `Operand` in place of each tensor.
        kwargs: Its keyword arguments, likewise.
        is_stacked: For each tensor, whether its first axis is the clients. The others are shared.
    """

    def __init__(
        self,
        operation: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        is_stacked: Sequence[bool],
    ) -> None:
        prepare_vmap()
        self._operation = operation
        self._args = args
        self._kwargs = kwargs
        self._is_stacked = is_stacked

    def __call__(self, step: StackStep, *operands: Tensor) -> Any:
        level = enter_vmap(step.width, "error")
        try:
            tensors = [
                add_batch_dim(operand, 0, level) if is_stacked else operand
                for operand, is_stacked in zip(operands, self._is_stacked)
            ]
            kwargs = {name: _with_tensors(value, tensors) for name, value in self._kwargs.items()}
            result = self._operation(*_with_tensors(self._args, tensors), **kwargs)
            if isinstance(result, Tensor):
                return remove_batch_dim(result, level, step.width, 0)
            return [remove_batch_dim(part, level, step.width, 0) for part in result]
        except RuntimeError as error:
            # torch has no batched form of some operations, and says so only now.
            if out_of_memory(error):
                raise
            name = self._operation.overloadpacket.__name__
            raise UnverifiedStack(f"torch cannot batch its {name} ({first_line(error)})") from error
        finally:
            exit_vmap()
