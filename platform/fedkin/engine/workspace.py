"""What both paths of the engine work with."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import nn

from fedkin.architecture import Architecture
from fedkin.rows import Inputs
from fedkin.settings import Training
from fedkin.task import Task


@dataclass
class Workspace:
    """The models, inputs and settings of a run, on one device."""

    models: Mapping[str, Architecture]
    inputs: Inputs
    task: Task
    settings: Training
    _modules: dict[str, nn.Module] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return self.inputs.stored.device

    def module(self, model: str) -> nn.Module:
        """A scratch copy of a model, whose weights each user overwrites."""
        if model not in self._modules:
            self._modules[model] = copy.deepcopy(self.models[model].module).to(self.device)
        return self._modules[model]

    def repeatable(self) -> AbstractContextManager[None]:
        """Left to itself, cuDNN rounds float32 to TF32 and may add in another order each time."""
        if self.device.type != "cuda":
            return nullcontext()
        return torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False)

    def precision(self) -> torch.autocast:
        lower = self.settings.precision == "bfloat16"
        return torch.autocast(self.device.type if lower else "cpu", torch.bfloat16, enabled=lower, cache_enabled=False)
