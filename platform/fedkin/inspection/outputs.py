"""The logits among whatever a model returns: a tensor, a tuple, a dict or an object."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

NAMES = ("logits", "out")


def parts_of(output: Any, path: str = "") -> dict[str, Tensor]:
    """The tensors in a model's output by their paths, such as `[0]` or `[logits]`. A bare tensor's is empty."""
    if isinstance(output, Tensor):
        return {path: output}
    if isinstance(output, tuple | list):
        output = dict(zip(getattr(output, "_fields", range(len(output))), output))
    elif not isinstance(output, Mapping):
        output = {name: getattr(output, name) for name in NAMES if hasattr(output, name)}
    return {
        inner: x
        for key, value in output.items()
        for inner, x in parts_of(value, f"{path}[{key}]").items()
    }


def choose(sources: Mapping[str, frozenset[str]], scored: frozenset[str] | None = None) -> str:
    """The path of the logits, given the parameters that each output of the right shape comes from.

    A name decides; then, in training, being made as the `scored` output is. Else it is the first that is not merely
    on the way to another, as features are.
    """
    named = [path for name in NAMES for path in sources if path.endswith(f"[{name}]")]
    alike = [path for path, own in sources.items() if own == scored]
    final = [
        path for path, own in sources.items() if not any(own < other for other in sources.values())
    ]
    return (named or alike or final)[0]


def are_probabilities(logits: Tensor) -> bool:
    return (
        logits.dim() > 1
        and logits.shape[1] > 1
        and logits.is_floating_point()
        and bool((logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-4).all())
    )


@dataclass(frozen=True)
class Logits:
    """A forward hook, after which a model gives one float32 tensor [rows, classes, ...]."""

    in_eval: str
    in_training: str
    dims: int

    def __call__(self, module: nn.Module, _inputs: Any, output: Any) -> Tensor:
        if not isinstance(output, Tensor):
            output = parts_of(output)[self.in_training if module.training else self.in_eval]
        if self.dims == 1:  # one number for each row
            output = output.reshape(-1, 1)
        elif (
            output.dim() < self.dims
        ):  # `squeeze()` takes the rows' axis too, if there is only one row
            output = output[None]
        return output if output.dtype == torch.float32 else output.float()
