"""Copies a user's module so that the copy shares nothing with it.

`copy.deepcopy` falls short in two ways. It drops the hooks of parameters, and it does not copy
functions, so a lambda that names a layer would go on using the original's layer.
"""

import copy
from functools import partial
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from fedkin.inspection.module_tools import add_hooks, hooks_of
from fedkin.inspection.nesting import leaves_of

Memo = dict[int, Any]
"""The copy of each object by the original's id, as `copy.deepcopy` keeps it."""


def clone(module: nn.Module) -> nn.Module:
    """Return a deep copy whose parameters keep their hooks, and whose functions use its layers."""
    hooks = [hooks_of(parameter) for parameter in module.parameters()]
    contents = leaves_of([hooks, *map(vars, module.modules())])
    contents += [value.func for value in contents if isinstance(value, partial)]

    # The new functions are put in place by the deep copy, and are filled in once it is done.
    functions = {
        function: _empty_copy(function) for function in _functions_bound_to(module, contents)
    }
    memo: Memo = {id(original): new for original, new in functions.items()}
    for value in contents:
        if isinstance(value, Tensor) and not value.is_leaf:  # deepcopy refuses such a tensor
            memo[id(value)] = value.detach().clone()
    new_module, new_hooks = copy.deepcopy((module, hooks), memo)
    for original, new in functions.items():
        _fill_in(new, original, memo)

    for parameter, parameter_hooks in zip(new_module.parameters(), new_hooks):
        if not parameter.is_leaf:  # as in the copy of a scripted module
            parameter.detach_().requires_grad_()
        add_hooks(parameter, parameter_hooks)
    return new_module


def _functions_bound_to(module: nn.Module, contents: list[Any]) -> list[FunctionType]:
    """Return the functions among `contents` whose closure or defaults hold a part of the module."""
    attributes = [value for part in module.modules() for value in vars(part).values()]
    part_ids = {
        id(value)
        for value in (*module.modules(), *contents, *attributes)
        if isinstance(value, nn.Module | Tensor | list | dict)
    }
    return [
        value
        for value in contents
        if isinstance(value, FunctionType) and not part_ids.isdisjoint(map(id, _captured(value)))
    ]


def _is_set(cell: CellType) -> bool:
    return cell != CellType()  # an empty cell equals no cell with content


def _captured(function: FunctionType) -> list[Any]:
    """Return the values in a function's closure and its default arguments."""
    closure = [cell.cell_contents for cell in function.__closure__ or () if _is_set(cell)]
    return [*closure, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _empty_copy(function: FunctionType) -> FunctionType:
    """Return a function with the same code, an empty closure and no defaults."""
    closure = tuple(CellType() for _ in function.__closure__ or ())
    return FunctionType(function.__code__, function.__globals__, closure=closure)


def _fill_in(new: FunctionType, original: FunctionType, memo: Memo) -> None:
    """Give `new` all that `original` captured, with the copy in place of whatever was copied."""

    def counterpart(value: Any) -> Any:
        return memo.get(id(value), value)

    new.__defaults__ = tuple(map(counterpart, original.__defaults__ or ()))
    new.__kwdefaults__ = {
        name: counterpart(value) for name, value in (original.__kwdefaults__ or {}).items()
    }
    vars(new).update(vars(original))
    for cell, new_cell in zip(original.__closure__ or (), new.__closure__ or ()):
        if _is_set(cell):
            new_cell.cell_contents = counterpart(cell.cell_contents)
