"""What both paths of the engine work with."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fedkin.core.rows import Inputs
from fedkin.core.settings import OptimiserSettings, Training
from fedkin.core.weights import Weights
from fedkin.engine.requests import Train
from fedkin.inspection.architecture import Architecture
from fedkin.inspection.handling import load, set_mode
from fedkin.tasks.task import Task


@dataclass
class Workspace:
    """The models, inputs and settings of a run, on one device."""

    models: Mapping[str, Architecture]
    inputs: Inputs
    task: Task
    settings: Training
    _modules: dict[tuple[str, int], nn.Module] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return self.inputs.device

    def module(self, weights: Weights, place: int = 0, training: bool = False) -> nn.Module:
        """A scratch copy of a model with these weights in it. The next user of that `place` overwrites it."""
        name = weights.layout.model
        if (name, place) not in self._modules or not self.models[name].reusable:
            self._modules[name, place] = self.models[name].copy().to(self.device)
        load(module := self._modules[name, place], weights)
        if not training:
            set_mode(module, False)
        return module

    def optimiser(self, request: Train) -> OptimiserSettings:
        return request.optimiser or self.settings.optimiser()

    def repeatable(self) -> AbstractContextManager[None]:
        """Left to itself, cuDNN rounds float32 to TF32 and may add in another order each time."""
        if self.device.type != "cuda":
            return nullcontext()
        return torch.backends.cudnn.flags(
            enabled=True, benchmark=False, deterministic=True, allow_tf32=False
        )

    @contextmanager
    def plain_dropout(self) -> Iterator[None]:
        """CUDA's fused dropout and attention draw masks that no stack can draw again."""
        with ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                stack.enter_context(UnfusedDropout())
            yield

    def without_cudnn(self) -> AbstractContextManager[None]:
        """Its recurrent layers have no backward pass in eval mode."""
        return (
            torch.backends.cudnn.flags(enabled=False)
            if self.device.type == "cuda"
            else nullcontext()
        )

    @contextmanager
    def model_pass(self) -> Iterator[None]:
        """In the run's precision, and out of the reach of `on_device`."""
        lower = self.settings.precision == "bfloat16"
        with (
            torch._C.DisableTorchFunction() if self._mixed_devices else nullcontext(),
            torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)
            if lower
            else nullcontext(),
        ):
            yield

    def on_device(self) -> AbstractContextManager[Any]:
        """For a method's loss or step, which may close over tensors that lie anywhere."""
        return _OnDevice(self.device) if self._mixed_devices else nullcontext()

    @cached_property
    def _mixed_devices(self) -> bool:
        return self.device.type != "cpu" or torch.cuda.is_available()


class UnfusedDropout(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func is torch.ops.aten.native_dropout.default
            and args[2] is not False
            and 0 < args[1] < 1
        ):
            kept = torch.empty_like(args[0]).bernoulli_(1 - args[1])
            return args[0] * (kept / (1 - args[1])), kept.bool()
        return func(*args, **(kwargs or {}))


class _OnDevice(TorchFunctionMode):
    """Where tensors from several devices meet, they go to this one, or to that of a tensor that is written to."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        devices = [
            value.device for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)
        ]
        if len(set(devices)) > 1:
            name = getattr(func, "__name__", "")
            device = (
                devices[0]
                if name == "__setitem__" or (name.endswith("_") and "__" not in name)
                else self.device
            )
            args, kwargs = tree_map_only(Tensor, lambda value: value.to(device), (args, kwargs))
        return func(*args, **(kwargs or {}))
