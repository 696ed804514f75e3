"""What a faulty client sends in place of its update. It knows the honest ones of its round."""

import numpy as np
import torch
from torch import Tensor

from fedkin.core.conditions import Faulty


def forged(settings: Faulty, honest: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """[count, parameters]"""
    if settings.kind == "noise":
        return (settings.scale or 1.0) * torch.from_numpy(
            random.standard_normal((count, honest.shape[1]), np.float32)
        )
    if settings.kind == "alie":
        spread = honest.std(0) if len(honest) > 1 else 0.0
        return (honest.mean(0) + (settings.scale or 1.5) * spread).expand(count, -1)
    return (honest.mean(0) * -((settings.scale or 2.0) if settings.kind == "ipm" else 1.0)).expand(
        count, -1
    )
