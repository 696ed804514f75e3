"""A model's layers in forward order, found by following the data through one pass."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fedkin.core.layout import Layer
from fedkin.inspection.handling import tensors_of

NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
DATA = ""


class Flow(TorchFunctionMode):
    """Notes which of some named tensors each value comes from, and the order in which they meet the input."""

    def __init__(self, named: Iterable[tuple[str, Tensor]], x: Tensor) -> None:
        super().__init__()
        # Each value is held, so that its id is not reused.
        self._sources = {id(value): (value, {key: None}) for key, value in (*named, (DATA, x))}
        self.order: dict[str, None] = {}
        self.joins = False
        """Whether values that have met weights are concatenated."""

    def sources(self, value: Tensor) -> dict[str, None]:
        return self._sources.get(id(value), (value, {}))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = [
            value
            for value in tree_leaves(args[:1] if result is None else result)
            if isinstance(value, Tensor)
        ]
        sources = (
            {key: None for value in tree_leaves((args, kwargs)) for key in self.sources(value)}
            if made
            else {}
        )
        self._sources |= {id(value): (value, sources) for value in made}
        if DATA in sources:
            self.order |= sources
            self.joins |= len(sources) > 1 and getattr(func, "__name__", "") in (
                "cat",
                "concat",
                "concatenate",
                "hstack",
            )
        return result


def _owner(key: str) -> str:
    """The module that a tensor belongs to. A parametrisation's tensors are those of the layer that it serves."""
    head, found, _ = f".{key}".partition(".parametrizations.")
    return head[1:] if found else key.rpartition(".")[0]


def _groups(keys: list[str], used: list[str]) -> list[list[str]]:
    """Each module's tensors, in the order of use. They are two groups only if other modules come between them.

    Modules that the pass never reached go first, so that none is taken for the head.
    """
    groups: list[list[str]] = []
    for key in used:
        own = [group for group in groups if _owner(group[0]) == _owner(key)]
        between = groups[groups.index(own[-1]) + 1 :] if own else []
        # A module with no others inside it is one layer, even if its bias is added later.
        if not own or any(
            _owner(other[0]).startswith(f"{_owner(key)}.".lstrip(".")) for other in between
        ):
            groups.append([key])
        else:
            own[-1].append(key)
    unreached: list[list[str]] = []
    for key in (key for key in keys if key not in used):
        if own := [group for group in unreached + groups if _owner(group[0]) == _owner(key)]:
            own[0].append(key)
        else:
            unreached.append([key])
    return [sorted(group, key=keys.index) for group in unreached + groups]


def layers_of(module: nn.Module, keys: list[str], used: list[str]) -> tuple[Layer, ...]:
    """`keys` name the tensors that clients hold, and `used` those on the way to the logits, in order."""
    tensors = tensors_of(module)
    groups = _groups(keys, [key for key in used if key in keys])
    learned = [[key for key in group if tensors[key].requires_grad] for group in groups]
    # What only scales or shifts after the last matrix, such as a learned temperature, is part of the head.
    matrices = [
        place
        for place, own in enumerate(learned)
        if any(_is_matrix(module, key, tensors[key]) for key in own)
    ]
    layers: list[Layer] = []
    leading: tuple[str, ...] = ()
    for place, (group, own) in enumerate(zip(groups, learned)):
        owner = _owner(group[0])
        trailing = bool(matrices) and place > matrices[-1]
        if own and not trailing and not isinstance(module.get_submodule(owner), NORMS):
            name = (
                own[0]
                if any(layer.name == (owner or "root") for layer in layers)
                else owner or "root"
            )
            layers.append(
                Layer(name, leading + tuple(group), tuple(key for key in own if not _is_bias(key)))
            )
            leading = ()
        elif layers:
            layers[-1] = Layer(layers[-1].name, layers[-1].keys + tuple(group), layers[-1].kernels)
        else:
            leading += tuple(group)
    return tuple(layers or [Layer(_owner(leading[0]), leading, ())])


def modules_of(module: nn.Module, layers: Iterable[Layer]) -> tuple[Layer, ...]:
    """The layers' tensors again, by the module that owns them."""
    owned: dict[str, list[str]] = {}
    kernels = {key for layer in layers for key in layer.kernels}
    for key in (key for layer in layers for key in layer.keys):
        owned.setdefault(_owner(key), []).append(key)

    def types(part: nn.Module) -> tuple[str, ...]:
        return (
            *(kind.__name__.strip("_") for kind in type(part).__mro__[:-2]),
            *["norm"] * isinstance(part, NORMS),
        )

    return tuple(
        Layer(
            name,
            tuple(keys),
            tuple(key for key in keys if key in kernels),
            types(module.get_submodule(name)),
        )
        for name, keys in owned.items()
    )


def head_of(layer: Layer) -> str:
    """The path of the module that a layer starts with."""
    return _owner((*layer.kernels, *layer.keys)[0])


def _is_matrix(module: nn.Module, key: str, tensor: Tensor) -> bool:
    """A dense layer with one input or output is one; a factor for each channel, [1, channels, 1, 1], is not."""
    if isinstance(module.get_submodule(_owner(key)), nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return True
    return tensor.squeeze().dim() > 1 or (
        tensor.dim() > 1 and tensor.shape[0] > 1 and tensor.dim() != 3
    )


def _is_bias(key: str) -> bool:
    return key.endswith("bias") or "parametrizations.bias." in key
