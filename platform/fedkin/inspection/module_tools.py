"""Plain operations on a user's module: reading and loading its tensors, and setting its mode."""

import functools
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

HOOK_METHODS = ("register_hook", "register_post_accumulate_grad_hook")
_LISTING_HOOKS = threading.Lock()


def layer_family(*members: type[nn.Module]) -> tuple[type[nn.Module], ...]:
    """Return some of torch's layer classes and the bases that they share, for `isinstance`.

    Users also derive layers from those bases, for which torch has no public name.
    """
    shared_bases = [
        base
        for base in members[0].__mro__
        if base not in nn.Module.__mro__ and all(issubclass(member, base) for member in members)
    ]
    return (*members, *shared_bases[:1])


BATCH_NORMS = layer_family(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters and buffers by name. They are not copied."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def load(module: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy `weights` into `module`, and return all of the module's tensors."""
    tensors = tensors_of(module)
    with torch.no_grad():
        for key, value in weights.items():
            tensors[key].copy_(value)
    return tensors


def is_frozen(module: nn.Module) -> bool:
    """Say whether a module has parameters, and none of them is trained."""
    parameters = list(module.parameters())
    return bool(parameters) and not any(parameter.requires_grad for parameter in parameters)


def set_mode(module: nn.Module, training: bool, *, single_row: bool = False) -> None:
    """Put a module into training or eval mode. Its frozen parts stay in eval mode.

    Args:
        module: The module to change.
        training: Whether it is to train.
        single_row: Whether the batch has one row. That has no batch statistics, so BatchNorm then
            stays in eval mode too.
    """
    module.train(training)
    if not training:
        return
    for part in module.modules():
        if is_frozen(part) or (single_row and isinstance(part, BATCH_NORMS)):
            part.eval()


def materialise(module: nn.Module, x: Tensor) -> Any:
    """Give lazy layers their parameters by one pass in eval mode, and return its output.

    The module is left in training mode. What the pass wrote to its tensors is undone, unless the
    module noted the pass in an attribute, as one does that initialises itself from a first batch.
    """
    module.eval()
    before = {
        key: value.detach().clone()
        for key, value in tensors_of(module).items()
        if not is_lazy(value)
    }
    flags_before = _flags(module)
    with torch.no_grad():
        output = module(x)
        if _flags(module) == flags_before:
            for key, value in tensors_of(module).items():
                if key in before and before[key].shape == value.shape:
                    value.copy_(before[key])
    module.train()
    return output


def _flags(module: nn.Module) -> list[Any]:
    """Return the values of all of a module's boolean and integer attributes."""
    return [
        value
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, bool | int)
    ]


@functools.cache
def registry_names() -> tuple[str, ...]:
    """Return the attributes in which a module registers its children, parameters and buffers."""
    probe = nn.Module()
    probe.add_module("child", nn.Module())
    probe.register_parameter("parameter", nn.Parameter(torch.empty(0)))
    probe.register_buffer("buffer", torch.empty(0), persistent=False)
    return _filled_containers(probe)


def buffer_registries(module: nn.Module) -> list[Any]:
    """Return the containers in which a module and its parts register their buffers."""
    probe = nn.Module()
    probe.register_buffer("buffer", torch.empty(0))
    names = _filled_containers(probe)
    return [vars(part)[name] for part in module.modules() for name in names]


def _filled_containers(probe: nn.Module) -> tuple[str, ...]:
    """Return the attributes in which torch has put what was registered on an empty module.

    Their names are private to torch, so they are found in this way and never spelled out.
    """
    return tuple(
        name for name, value in vars(probe).items() if isinstance(value, dict | set) and value
    )


def hooks_of(tensor: Tensor) -> dict[str, list[Any]]:
    """Return a tensor's hooks, by the name of the method that registers them.

    Copying and pickling a tensor both lose its hooks, so they have to be carried separately.
    """
    by_method = {method: _registered_hooks(tensor, method) for method in HOOK_METHODS}
    return {method: hooks for method, hooks in by_method.items() if hooks}


def _registered_hooks(tensor: Tensor, method: str) -> list[Any]:
    """List one kind of hook through the handle of a further one, which is removed again at once.

    torch has no other public way to them.
    """
    if is_lazy(tensor) or not tensor.requires_grad:
        return []
    with _LISTING_HOOKS:  # so that another thread's further hook is never listed
        try:
            handle = getattr(tensor, method)(lambda _: None)
        except RuntimeError:  # only a leaf can have a hook on its accumulated gradient
            return []
        hooks = handle.hooks_dict_ref()
        handle.remove()
        return list(hooks.values())


def add_hooks(tensor: Tensor, hooks: dict[str, list[Any]]) -> None:
    """Register on a tensor the hooks that `hooks_of` returned for another."""
    for method, functions in hooks.items():
        for function in functions:
            getattr(tensor, method)(function)
