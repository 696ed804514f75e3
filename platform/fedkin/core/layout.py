"""The layers of a model, and which tensors a name stands for."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, cached_property

from torch import nn

from fedkin.core.errors import InputError, unknown

LayerChoice = int | tuple[str, ...]
"""Some layers of a model: the last so many, or those whose names match some patterns.

The pattern `type:NAME` chooses modules by their class.
"""
BY_TYPE = "type:"


@dataclass(frozen=True)
class Layer:
    """A module that owns parameters, with the normalisation that follows it.

    Attributes:
        name: The module's name within the model.
        keys: The names of its tensors.
        kernels: Those of `keys` that are neither biases nor part of a normalisation.
        types: For one of `Layout.modules`, the names of its class and of that class's bases, and
            `norm` if it is a normalisation.
    """

    name: str
    keys: tuple[str, ...]
    kernels: tuple[str, ...]
    types: tuple[str, ...] = ()


def _matches(name: str, pattern: str) -> bool:
    """Return whether a pattern names this layer or tensor, or a module that contains it."""
    return fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")


@cache
def _types_of_torch() -> frozenset[str]:
    classes = [value for value in vars(nn).values() if isinstance(value, type)]
    names = {base.__name__.strip("_") for kind in classes for base in kind.__mro__}
    return frozenset({*names, "norm"})


@dataclass(frozen=True)
class Layout:
    """What weights know of their architecture.

    Attributes:
        model: The name of the model.
        layers: Its layers, in the order of the forward pass.
        buffers: The names of the tensors that are not trained, such as running statistics.
        unbounded: The buffers that are not finite from the start, such as a mask of -inf.
        modules: Each module that owns tensors, by itself.
    """

    model: str
    layers: tuple[Layer, ...]
    buffers: frozenset[str]
    unbounded: frozenset[str] = frozenset()
    modules: tuple[Layer, ...] = ()

    @cached_property
    def keys(self) -> frozenset[str]:
        """The names of all of the model's tensors."""
        return frozenset(key for layer in self.layers for key in layer.keys) | self.buffers

    def typed(self, *patterns: str) -> list[Layer]:
        """Return the modules of some classes. Each must be a class of this model or `torch.nn`."""
        present = {name for module in self.modules for name in module.types}
        wanted: set[str] = set()
        for pattern in patterns:
            matching = {name for name in present if fnmatchcase(name, pattern)}
            is_known = matching or pattern in _types_of_torch()
            if not is_known and not any(fnmatchcase(name, pattern) for name in _types_of_torch()):
                raise unknown(f"type of layer in {self.model}", pattern, sorted(present))
            wanted |= matching
        return [module for module in self.modules if not wanted.isdisjoint(module.types)]

    def choose(self, choice: LayerChoice | str) -> list[Layer]:
        """Return the last so many layers, or those that some patterns match. Each must match."""
        if isinstance(choice, int):
            self.require_layers(choice)
            return list(self.layers[len(self.layers) - choice :])
        patterns = [choice] if isinstance(choice, str) else choice
        chosen: set[Layer] = set()
        for pattern in patterns:
            matching = self._layers_matching(pattern)
            if not matching:
                raise unknown(
                    f"layer of {self.model}", pattern, (layer.name for layer in self.layers)
                )
            chosen.update(matching)
        return [layer for layer in (*self.layers, *self.modules) if layer in chosen]

    def require_layers(self, count: int) -> None:
        """Refuse a number of layers that the model does not have."""
        if not 0 <= count <= len(self.layers):
            raise InputError(
                f"{self.model} has {len(self.layers)} layers, so {count} cannot be chosen."
            )

    def keys_named(self, names: Iterable[str] | str, more_keys: Collection[str] = ()) -> set[str]:
        """Return the tensors that some names stand for. A name that stands for none is an error.

        A name is that of a tensor, a layer or a module, a pattern for those, or `type:CLASS`.
        `more_keys` are tensors that may be named although they are no part of the model.
        """
        if isinstance(names, str):
            names = [names]
        keys: set[str] = set()
        for name in names:
            if name in more_keys or name in self.keys:
                keys.add(name)
            else:
                keys |= self._keys_matching(name, more_keys)
        return keys

    def _keys_matching(self, name: object, more_keys: Collection[str]) -> set[str]:
        if not isinstance(name, str):
            raise TypeError(f"Layers and tensors are chosen by their names, not by {name!r:.60}.")
        candidates = self.keys.union(more_keys)
        matching = {key for layer in self._layers_matching(name) for key in layer.keys}
        matching.update(key for key in candidates if _matches(key, name))
        if not matching:
            known = [*(layer.name for layer in self.layers), *sorted(candidates)]
            raise unknown(f"layer or tensor of {self.model or 'these weights'}", name, known)
        return matching

    def _layers_matching(self, pattern: str) -> list[Layer]:
        if not pattern.startswith(BY_TYPE):
            return [layer for layer in self.layers if _matches(layer.name, pattern)]
        kind = pattern.removeprefix(BY_TYPE)
        modules = self.typed(kind)
        if not modules:
            present = {name for module in self.modules for name in module.types}
            raise unknown(f"type of layer in {self.model}", kind, sorted(present))
        return modules


LOOSE = Layout("", (), frozenset())
"""The layout of tensors that belong to no module."""
