"""A model's module, its initial weights and the order of its layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fedkin.errors import InputError
from fedkin.seeding import seeded_torch
from fedkin.weights import Layer, Layout, Weights

Factory = Callable[[tuple[int, ...], int], nn.Module]
BatchNorm = nn.modules.batchnorm._BatchNorm
NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def is_frozen(module: nn.Module) -> bool:
    parameters = list(module.parameters())
    return bool(parameters) and not any(parameter.requires_grad for parameter in parameters)


def set_mode(module: nn.Module, training: bool, *, single_row: bool = False) -> None:
    """Frozen modules stay in eval mode, and so does BatchNorm on one row, which has no batch statistics."""
    module.train(training)
    for part in module.modules() if training else ():
        if is_frozen(part) or (single_row and isinstance(part, BatchNorm)):
            part.eval()


class Architecture:
    """One model of a run. Parameters that the factory froze are constants: they are in no client's `Weights`."""

    def __init__(self, name: str, factory: Factory, example: Tensor, classes: int, seed: int) -> None:
        """`example` is a batch of two or more inputs."""
        self.name, self.factory, self.classes, self.seed = name, factory, classes, seed
        self.example = example
        try:
            self.module = self._build(0)
            tensors = tensors_of(self.module)
            with torch.no_grad(), _FirstUse(tensors) as use:
                self.output_shape = tuple(self.module(example).shape[1:])
        except InputError:
            raise
        except Exception as error:
            shape = tuple(example.shape[1:])
            raise InputError(f"The model {name} fails on inputs of shape {shape}: {error!r}") from error
        self.layout = _layout(name, self.module, list(use.order))
        self.initial = self._weights(self.module)
        self.batch_norm = any(isinstance(part, BatchNorm) and not is_frozen(part) for part in self.module.modules())
        self.nbytes = sum(tensor.nbytes for tensor in self.initial.values())

    def draw(self, number: int) -> Weights:
        """Initial weights: θ_0 for draw 0, and an independent initialisation for each other number."""
        return self.initial if number == 0 else self._weights(self._build(number))

    def _build(self, draw: int) -> nn.Module:
        with seeded_torch(self.seed, "initial", draw):
            module = self.factory(tuple(self.example.shape[1:]), self.classes).eval()
            with torch.no_grad():
                module(self.example)  # gives lazy modules their parameters
        return module

    def _weights(self, module: nn.Module) -> Weights:
        tensors = tensors_of(module)
        keys = [key for layer in self.layout.layers for key in layer.keys]
        return Weights({key: tensors[key].detach() for key in keys}, self.layout)


class _FirstUse(TorchFunctionMode):
    """Notes the order in which a forward pass first computes with each named tensor."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.names = {id(tensor): key for key, tensor in tensors.items()}
        self.order: dict[str, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "__get__":
            for value in tree_leaves((args, kwargs)):
                if id(value) in self.names:
                    self.order.setdefault(self.names[id(value)])
        return func(*args, **(kwargs or {}))


def _layout(name: str, module: nn.Module, used: list[str]) -> Layout:
    trained = {key for key, parameter in module.named_parameters() if parameter.requires_grad}
    if not trained:
        raise InputError(f"The model {name} has no parameter to train.")
    stored = module.state_dict().keys()
    buffers = {key for key, _ in module.named_buffers() if key in stored}
    buffers = {key for key in buffers if not is_frozen(module.get_submodule(key.rpartition(".")[0]))}
    owned: dict[str, list[str]] = {}
    for key in tensors_of(module):
        if key in trained or key in buffers:
            owned.setdefault(key.rpartition(".")[0], []).append(key)
    place = {key: position for position, key in enumerate(used)}
    # Modules that the pass never reached go first, so that none is taken for the head.
    owners = sorted(owned, key=lambda owner: min((place[key] for key in owned[owner] if key in place), default=-1))

    layers: list[Layer] = []
    leading: tuple[str, ...] = ()
    for owner in owners:
        keys = tuple(owned[owner])
        if not isinstance(module.get_submodule(owner), NORMS) and trained.intersection(keys):
            kernels = tuple(key for key in keys if key in trained and not key.endswith("bias"))
            layers.append(Layer(owner or "root", leading + keys, kernels))
            leading = ()
        elif layers:
            layers[-1] = Layer(layers[-1].name, layers[-1].keys + keys, layers[-1].kernels)
        else:
            leading += keys
    return Layout(name, tuple(layers or [Layer(owners[0], leading, ())]), frozenset(buffers))
