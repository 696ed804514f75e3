"""The networks that a method declares for itself, built as models of the run."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from fedkin.api.method import Sizes
from fedkin.core.errors import InputError
from fedkin.core.seeding import seeded
from fedkin.inspection.architecture import Architecture
from fedkin.runtime.setup import RunSetup


def _factory(method: Any, sizes: Sizes, name: str, *_: Any) -> nn.Module:
    return method.modules(sizes)[name]


def added(setup: RunSetup, method: str) -> RunSetup:
    """A module takes rows as wide as the features, unless it or its first layer has other `in_features`."""
    widths, models = {0}, dict(setup.models)
    with suppress(InputError):
        widths = {model.split.width for model in models.values()}
    parameters = len(setup.initial(None, 0).vector())
    sizes = Sizes(
        min(widths) * (len(widths) == 1),
        setup.task.classes,
        len(setup.population.names),
        parameters,
    )
    with seeded("modules"):
        for name, module in setup.method.modules(sizes).items():  # type: ignore[attr-defined]
            if name in models:
                raise InputError(
                    f"The method {method} has a module {name}, and that is a model's name."
                )
            width = getattr(
                module[0] if isinstance(module, nn.Sequential) else module,
                "in_features",
                sizes.features,
            )
            factory = partial(_factory, setup.method, sizes, name)
            models[name] = Architecture(
                name, factory, torch.randn(8, width), sizes.classes, (setup.seed, name)
            )
    return replace(setup, models=models, sizes=sizes)
