"""Finds a model's layers in forward order, by following the data through one pass."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedkin.core.layout import Layer
from fedkin.inspection.module_tools import layer_family, tensors_of
from fedkin.inspection.nesting import leaves_of

NORMS = (
    *layer_family(
        nn.BatchNorm1d,
        nn.BatchNorm2d,
        nn.BatchNorm3d,
        nn.SyncBatchNorm,
        nn.InstanceNorm1d,
        nn.InstanceNorm2d,
        nn.InstanceNorm3d,
    ),
    nn.LayerNorm,
    nn.GroupNorm,
    nn.RMSNorm,
)
CONCATENATIONS = ("cat", "concat", "concatenate", "hstack")
DATA = ""
"""The name under which `Flow` follows the input."""
OrderedNames = dict[str, None]


class Flow(TorchFunctionMode):
    """While it is entered, it notes which of some named tensors each value comes from.

    Attributes:
        order: The named tensors, in the order in which they meet the input `x`.
        joins: Whether values that have met weights are concatenated.
    """

    def __init__(self, named: Iterable[tuple[str, Tensor]], x: Tensor) -> None:
        super().__init__()
        # Each value is stored beside its sources, so that its id is not reused.
        self._sources = {id(value): (value, {key: None}) for key, value in (*named, (DATA, x))}
        self.order: OrderedNames = {}
        self.joins = False

    def sources(self, value: Tensor) -> OrderedNames:
        """Return the names of the tensors that a value comes from."""
        entry = self._sources.get(id(value))
        return entry[1] if entry else {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A function without a result, such as `__setitem__`, writes to its first argument.
        written = args[:1] if result is None else result
        new_values = [value for value in leaves_of(written) if isinstance(value, Tensor)]
        if not new_values:
            return result
        sources = {key: None for value in leaves_of((args, kwargs)) for key in self.sources(value)}
        for value in new_values:
            self._sources[id(value)] = (value, sources)
        if DATA in sources:
            self.order |= sources
            if len(sources) > 1 and getattr(func, "__name__", "") in CONCATENATIONS:
                self.joins = True
        return result


def layers_of(module: nn.Module, keys: list[str], used: list[str]) -> tuple[Layer, ...]:
    """Group a module's tensors into layers, in forward order.

    A normalisation belongs to the layer before it. So does whatever only scales or shifts after the
    last matrix, such as a learned temperature, which is thus part of the head.

    Args:
        module: The model.
        keys: The names of the tensors that clients hold.
        used: The names of the tensors on the way to the logits, in the order of their use.
    """
    tensors = tensors_of(module)
    groups = _groups(keys, [key for key in used if key in keys])
    trained_keys = [[key for key in group if tensors[key].requires_grad] for group in groups]
    with_matrix = [
        position
        for position, trained in enumerate(trained_keys)
        if any(_is_matrix(module, key, tensors[key]) for key in trained)
    ]
    last_matrix = with_matrix[-1] if with_matrix else len(groups)

    layers: list[Layer] = []
    leading: tuple[str, ...] = ()  # what comes before the first layer, and joins it
    for position, (group, trained) in enumerate(zip(groups, trained_keys)):
        owner = _owner(group[0])
        may_start_layer = trained and position <= last_matrix
        if may_start_layer and not isinstance(module.get_submodule(owner), NORMS):
            name = owner or "root"
            if any(layer.name == name for layer in layers):
                name = trained[0]
            kernels = tuple(key for key in trained if not _is_bias(key))
            layers.append(Layer(name, leading + tuple(group), kernels))
            leading = ()
        elif layers:
            previous = layers[-1]
            layers[-1] = Layer(previous.name, previous.keys + tuple(group), previous.kernels)
        else:
            leading += tuple(group)
    return tuple(layers or [Layer(_owner(leading[0]), leading, ())])


def modules_of(module: nn.Module, layers: Iterable[Layer]) -> tuple[Layer, ...]:
    """Group the layers' tensors again, this time by the module that owns each."""
    keys_by_owner: dict[str, list[str]] = {}
    all_kernels: set[str] = set()
    for layer in layers:
        all_kernels.update(layer.kernels)
        for key in layer.keys:
            keys_by_owner.setdefault(_owner(key), []).append(key)
    modules = []
    for owner, keys in keys_by_owner.items():
        kernels = tuple(key for key in keys if key in all_kernels)
        modules.append(Layer(owner, tuple(keys), kernels, _types(module.get_submodule(owner))))
    return tuple(modules)


def head_of(layer: Layer) -> str:
    """Return the path of the module that a layer starts with."""
    return _owner((*layer.kernels, *layer.keys)[0])


def _types(module: nn.Module) -> tuple[str, ...]:
    """Return the names by which `type:NAME` chooses a module: its classes below `nn.Module`."""
    names = [kind.__name__.strip("_") for kind in type(module).__mro__[:-2]]
    if isinstance(module, NORMS):
        names.append("norm")
    return tuple(names)


def _owner(key: str) -> str:
    """Return the path of a tensor's module. For a parametrisation it is the layer served."""
    layer, is_parametrised, _ = f".{key}".partition(".parametrizations.")
    return layer[1:] if is_parametrised else key.rpartition(".")[0]


def _groups(keys: list[str], used: list[str]) -> list[list[str]]:
    """Return each module's tensors as a group, in the order of use.

    Modules that the pass never reached go first, so that none is taken for the head.
    """
    reached: list[list[str]] = []
    for key in used:
        same_module = _groups_of_owner(reached, key)
        if same_module and not _is_interrupted(reached, same_module[-1]):
            same_module[-1].append(key)
        else:
            reached.append([key])
    unreached: list[list[str]] = []
    for key in keys:
        if key in used:
            continue
        same_module = _groups_of_owner(unreached + reached, key)
        if same_module:
            same_module[0].append(key)
        else:
            unreached.append([key])
    return [sorted(group, key=keys.index) for group in unreached + reached]


def _groups_of_owner(groups: list[list[str]], key: str) -> list[list[str]]:
    return [group for group in groups if _owner(group[0]) == _owner(key)]


def _is_interrupted(groups: list[list[str]], group: list[str]) -> bool:
    """Say whether a module inside this group's module has been used since the group began.

    Only then does a module get a second group. One with no others inside it is one layer, even if
    its bias is added later.
    """
    prefix = f"{_owner(group[0])}.".lstrip(".")
    later_groups = groups[groups.index(group) + 1 :]
    return any(_owner(later[0]).startswith(prefix) for later in later_groups)


def _is_matrix(module: nn.Module, key: str, tensor: Tensor) -> bool:
    """Say whether a tensor mixes features.

    A dense layer with one input or output does. A factor for each channel, [1, channels, 1, 1],
    does not.
    """
    if isinstance(module.get_submodule(_owner(key)), nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return True
    if tensor.squeeze().dim() > 1:
        return True
    return tensor.dim() > 1 and tensor.dim() != 3 and tensor.shape[0] > 1


def _is_bias(key: str) -> bool:
    return key.endswith("bias") or "parametrizations.bias." in key
