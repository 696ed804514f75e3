"""The built-in models. Each is a factory `(shape, classes, **options) -> nn.Module`."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import entry_points

from torch import nn

from fedkin.core.errors import unknown
from fedkin.hub.base import is_named
from fedkin.models import deep, pretrained, recurrent, small, transformer, unet

__all__ = ["find", "names"]

ENTRY_POINTS = "fedkin.models"
BUILT_IN: dict[str, Callable[..., nn.Module]] = {
    "linear": small.linear,
    "mlp": small.mlp,
    "lenet": small.lenet,
    "cnn": small.cnn,
    "cnn3": small.cnn3,
    "alexnet": deep.alexnet,
    "resnet18": deep.resnet18,
    "resnet34": deep.resnet34,
    "mobilenetv2": deep.mobilenetv2,
    "squeezenet": deep.squeezenet,
    "vgg16": deep.vgg16,
    "transformer": transformer.transformer,
    "lstm": recurrent.lstm,
    "unet": unet.unet,
}


def names() -> list[str]:
    return [*BUILT_IN, *sorted(entry_points(group=ENTRY_POINTS).names - BUILT_IN.keys())]


def find(name: str) -> Callable[..., nn.Module]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if is_named(name):
        return partial(pretrained.pretrained, name)
    if name not in names():
        raise unknown("model", name, names())
    return entry_points(group=ENTRY_POINTS)[name].load()
