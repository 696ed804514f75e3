"""Passes a command's rows through its models' frozen fronts, once, and only when a run has to train."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedkin.core.rows import Inputs
from fedkin.data.population import Population
from fedkin.inspection import front
from fedkin.inspection.architecture import Architecture
from fedkin.inspection.handling import tensors_of
from fedkin.runtime.setup import RunSetup
from fedkin.storage import packs

BLOCK, MOST_BYTES = 256, 4 << 30


class FeatureCache:
    """Rows are taken in fixed blocks, so their rounding does not depend on which other runs the command has."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._lock = say, threading.Lock()
        self._fronts: dict[Architecture, tuple[front.Front | None, str]] = {}
        self._blocks: dict[tuple[str, bytes], torch.Tensor] = {}
        self._latest: dict[Any, Population] = {}

    def ready(self, setup: RunSetup) -> RunSetup:
        models = [
            model
            for model in setup.models.values()
            if model.name in setup.dealt and _may_have_front(model, setup)
        ]
        if not models:
            return setup
        singly = setup.conditions.unit == "row" and not setup.conditions.silent
        with self._lock:
            if (key := (setup.population, singly, *models)) not in self._latest:
                found = {
                    model.name: self._recalled(model, setup.population.inputs, singly)
                    for model in models
                }
                self._latest = {
                    key: replace(setup.population, recalled={k: x for k, x in found.items() if x})
                }
            return replace(setup, population=self._latest[key])

    def _front(self, model: Architecture) -> tuple[front.Front | None, str]:
        """With a name for what it computes."""
        if model not in self._fronts:
            found = front.find(model.copy, frozenset(model.initial), model.example)
            frozen = {
                key: x.detach()
                for key, x in tensors_of(model.module).items()
                if key not in model.initial
            }
            probe = found and found.features(torch.ones_like(model.example[:1]))
            self._fronts[model] = found, packs.digest([model.name, frozen, probe])
        return self._fronts[model]

    def _recalled(self, model: Architecture, inputs: Inputs, singly: bool) -> front.Recalled | None:
        (found, name), count, keys, features = self._front(model), len(inputs.stored), [], []
        if found is None:
            return None
        if singly:
            name += " singly"
        if 4 * count * found.cuts[False].width > MOST_BYTES:
            self._say(
                f"What the frozen part of {model.name} gives is too large to keep, so rows pass it each time."
            )
            return None
        for start in range(0, count, BLOCK):
            x = inputs.take(np.arange(start, min(start + BLOCK, count)))
            keys.append(b"".join(front.keys_of(x)))
            if (name, keys[-1]) not in self._blocks:
                if not start:
                    self._say(f"Passing {count:,} rows through the frozen part of {model.name}.")
                self._blocks[name, keys[-1]] = found.features(x, singly)
            features.append(self._blocks[name, keys[-1]])
        while sum(block.nbytes for block in self._blocks.values()) > MOST_BYTES:
            del self._blocks[next(iter(self._blocks))]
        table = np.frombuffer(b"".join(keys), np.uint8).reshape(count, -1)
        return front.Recalled(found.cuts, found.trained, table, torch.cat(features))


def _may_have_front(model: Architecture, setup: RunSetup) -> bool:
    """A user's model that must be stacked is left whole, and so is one whose pass has effects."""
    if model.rows_apart:
        return not getattr(model.module, "targets", None)
    frozen = not all(value.requires_grad for value in model.module.parameters())
    return frozen and setup.train.engine != "stacked" and not any(model.changes.values())
