"""Plain operations on a user's module: its tensors, its mode, and a copy that shares nothing with it."""

import copy
from collections.abc import Mapping
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

BatchNorm = nn.modules.batchnorm._BatchNorm


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def load(module: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy `weights` into `module`, and return all of the module's own tensors."""
    tensors = tensors_of(module)
    with torch.no_grad():
        for key, value in weights.items():
            tensors[key].copy_(value)
    return tensors


def is_frozen(module: nn.Module) -> bool:
    parameters = list(module.parameters())
    return bool(parameters) and not any(parameter.requires_grad for parameter in parameters)


def set_mode(module: nn.Module, training: bool, *, single_row: bool = False) -> None:
    """Frozen modules stay in eval mode, and so does BatchNorm on one row, which has no batch statistics."""
    module.train(training)
    for part in module.modules() if training else ():
        if is_frozen(part) or (single_row and isinstance(part, BatchNorm)):
            part.eval()


def materialise(module: nn.Module, x: Tensor) -> Any:
    """Give lazy layers their parameters by a pass in eval mode, and return its output. The module is left in training
    mode, and without what the pass wrote to its tensors, unless it noted that in an attribute.
    """
    module.eval()
    before = {
        key: value.detach().clone()
        for key, value in tensors_of(module).items()
        if not is_lazy(value)
    }
    flags = _flags(module)
    with torch.no_grad():
        output = module(x)
        for key, value in tensors_of(module).items() if _flags(module) == flags else ():
            if key in before and before[key].shape == value.shape:
                value.copy_(before[key])
    module.train()
    return output


def _flags(module: nn.Module) -> list[Any]:
    return [
        value
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, bool | int)
    ]


def hooks_of(tensor: Tensor) -> dict[str, list[Any]]:
    """A tensor's hooks, by the name of the method that registers them. Copying and pickling both lose them."""
    found = {
        "register_hook": tensor._backward_hooks,
        "register_post_accumulate_grad_hook": tensor._post_accumulate_grad_hooks,
    }
    return {name: list(hooks.values()) for name, hooks in found.items() if hooks}


def add_hooks(tensor: Tensor, hooks: dict[str, list[Any]]) -> None:
    for name, functions in hooks.items():
        for function in functions:
            getattr(tensor, name)(function)


def _is_set(cell: CellType) -> bool:
    return cell != CellType()  # an empty cell equals no other


def _captured(function: FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if _is_set(cell)]
    return [*cells, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def clone(module: nn.Module) -> nn.Module:
    """`copy.deepcopy`, but parameters keep their hooks, and a lambda or hook that names a layer names the copy's."""
    hooks = [hooks_of(parameter) for parameter in module.parameters()]
    held = tree_leaves([hooks, *map(vars, module.modules())])
    held += [value.func for value in held if isinstance(value, partial)]
    own = [
        *module.modules(),
        *held,
        *(value for part in module.modules() for value in vars(part).values()),
    ]
    parts = {id(value) for value in own if isinstance(value, nn.Module | Tensor | list | dict)}
    bound = [
        value
        for value in held
        if isinstance(value, FunctionType) and parts & set(map(id, _captured(value)))
    ]
    twins = {
        f: FunctionType(
            f.__code__, f.__globals__, closure=tuple(CellType() for _ in f.__closure__ or ())
        )
        for f in bound
    }
    copies: dict[int, Any] = {id(function): twin for function, twin in twins.items()}
    copies |= {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and not x.is_leaf}
    copied, hooks = copy.deepcopy((module, hooks), copies)
    for function, twin in twins.items():
        twin.__defaults__ = tuple(
            copies.get(id(value), value) for value in function.__defaults__ or ()
        )
        twin.__kwdefaults__ = {
            k: copies.get(id(value), value) for k, value in (function.__kwdefaults__ or {}).items()
        }
        vars(twin).update(vars(function))
        for cell, twins_cell in zip(function.__closure__ or (), twin.__closure__ or ()):
            if _is_set(cell):
                twins_cell.cell_contents = copies.get(id(cell.cell_contents), cell.cell_contents)
    for parameter, own_hooks in zip(copied.parameters(), hooks):
        if not parameter.is_leaf:  # as in the copy of a scripted module
            parameter.detach_().requires_grad_()
        add_hooks(parameter, own_hooks)
    return copied
