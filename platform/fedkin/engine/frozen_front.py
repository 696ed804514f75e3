"""Passes rows through a model's frozen front on a GPU, for the driver's cache of features."""

import torch
from torch import Tensor, fx, nn

from fedkin.core.devices import move
from fedkin.engine import backend_flags, device_policy
from fedkin.inspection import front
from fedkin.inspection.architecture import Architecture
from fedkin.inspection.module_tools import set_mode

_Traced = tuple[nn.Module, list[fx.Node]]
_latest: dict[tuple[str, torch.device], _Traced] = {}
"""The one module that is kept between blocks of rows, by its model's identity and its device."""


def features(
    model: Architecture, cut: front.FrontCut, singly: bool, device_name: str, x: Tensor
) -> Tensor:
    """Return what a model's front gives for some rows, as [rows, width] on the CPU.

    Args:
        model: A model that has a front.
        cut: The cut behind that front, in eval mode.
        singly: Whether each row passes alone, so that no other row can bear on its features.
        device_name: The device that computes.
        x: The inputs, [rows, ...].
    """
    device = torch.device(device_name)
    module, nodes = _traced_on(model, device)
    if singly:
        groups = list(torch.arange(len(x)).split(1))
    else:
        lengths = front.lengths_of(module, x)
        size = device_policy.pass_size(module, device)
        groups = list(front.groups_by_length(lengths, size))

    with torch.no_grad(), backend_flags.repeatable(tf32=False):
        passes = [cut.features(module, nodes, move(x[group], device)) for group in groups]
    return torch.cat(passes).cpu()[torch.cat(groups).argsort()]


def _traced_on(model: Architecture, device: torch.device) -> _Traced:
    key = (model.identity, device)
    if key not in _latest:
        module = model.copy().to(device)
        set_mode(module, False)
        _latest.clear()
        _latest[key] = (module, front.trace(module, frozenset(model.initial)))
    return _latest[key]
