"""Passes a command's rows through the frozen fronts of its models, once for all of its runs.

A model's *front* is the part at its start that is never trained, such as a pretrained backbone.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from fedkin.core.devices import DeviceMap
from fedkin.core.rows import Inputs
from fedkin.data.population import Population
from fedkin.engine import frozen_front
from fedkin.inspection import front
from fedkin.inspection.architecture import Architecture
from fedkin.inspection.module_tools import tensors_of
from fedkin.runtime.setup import RunSetup
from fedkin.storage import packs

BLOCK_ROWS = 256
"""Rows pass in fixed blocks, so that their rounding does not depend on the command's other runs."""
MAX_BYTES = 4 << 30
FLOAT_BYTES = 4

LendDevices = Callable[[], AbstractContextManager[DeviceMap | None]]
"""Lends the devices on which a run's clients will train, or gives None if those are CPUs."""


class FeatureCache:
    """The outputs of frozen fronts, which are computed when a run first has to train."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._lock = threading.Lock()
        self._fronts: dict[Architecture, tuple[front.Front | None, str]] = {}
        self._blocks: dict[tuple[str, bytes], torch.Tensor] = {}
        """Each block's features, oldest first, by the hashes of the front and of the rows."""
        self._latest: dict[Any, Population] = {}
        """The last population that was made ready, which the next runs are likely to share."""

    def ready(self, setup: RunSetup, devices: LendDevices = nullcontext) -> RunSetup:
        """Return a run's setup with its rows' features, if any of its models has a frozen front.

        The rows pass on the run's `devices` if it has any, and otherwise on the driver's CPUs.
        """
        models = [
            model
            for model in setup.models.values()
            if model.name in setup.dealt and _may_have_front(model, setup)
        ]
        if not models:
            return setup
        # Under DP-SGD each row passes alone, so that no other row can bear on its features.
        singly = setup.conditions.unit == "row" and not setup.conditions.silent
        key = (setup.population, singly, *models)
        with self._lock:
            if key not in self._latest:
                self._latest = {key: self._with_features(setup.population, models, singly, devices)}
            return replace(setup, population=self._latest[key])

    def _with_features(
        self, population: Population, models: list[Architecture], singly: bool, devices: LendDevices
    ) -> Population:
        recalled = {}
        for model in models:
            features = self._features(model, population.inputs, singly, devices)
            if features:
                recalled[model.name] = features
        return replace(population, recalled=recalled)

    def _front(self, model: Architecture) -> tuple[front.Front | None, str]:
        """Return a model's front, if it has one, and a hash of what that computes."""
        if model not in self._fronts:
            frozen_part = front.find(model.copy, frozenset(model.initial), model.example)
            frozen_tensors = {
                name: tensor.detach()
                for name, tensor in tensors_of(model.module).items()
                if name not in model.initial
            }
            probe = frozen_part and frozen_part.features(torch.ones_like(model.example[:1]))
            self._fronts[model] = frozen_part, packs.digest([model.name, frozen_tensors, probe])
        return self._fronts[model]

    def _features(
        self, model: Architecture, inputs: Inputs, singly: bool, devices: LendDevices
    ) -> front.Recalled | None:
        """Return what a model's front gives for all rows, or None if that cannot be kept."""
        frozen_part, front_hash = self._front(model)
        if frozen_part is None:
            return None
        count = len(inputs.stored)
        if FLOAT_BYTES * count * frozen_part.cuts[False].width > MAX_BYTES:
            self._say(
                f"What the frozen part of {model.name} gives is too large to keep, so rows pass it"
                " each time."
            )
            return None
        if singly:
            front_hash += " singly"

        blocks = [
            np.arange(start, min(start + BLOCK_ROWS, count))
            for start in range(0, count, BLOCK_ROWS)
        ]
        row_hashes = [b"".join(front.keys_of(inputs.take(block))) for block in blocks]
        missing = {
            (front_hash, hashes): block
            for hashes, block in zip(row_hashes, blocks)
            if (front_hash, hashes) not in self._blocks
        }
        if missing:
            self._say(f"Passing {count:,} rows through the frozen part of {model.name}.")
            with devices() as on_devices:
                rows = map(inputs.take, missing.values())
                if on_devices:
                    cut = frozen_part.cuts[False]
                    passed = on_devices(partial(frozen_front.features, model, cut, singly), rows)
                else:
                    passed = (frozen_part.features(x, singly) for x in rows)
                self._blocks.update(zip(missing, passed))

        features = [self._blocks[front_hash, hashes] for hashes in row_hashes]
        self._drop_oldest_blocks()
        keys = np.frombuffer(b"".join(row_hashes), np.uint8).reshape(count, -1)
        return front.Recalled(frozen_part.cuts, frozen_part.trained, keys, torch.cat(features))

    def _drop_oldest_blocks(self) -> None:
        while sum(block.nbytes for block in self._blocks.values()) > MAX_BYTES:
            del self._blocks[next(iter(self._blocks))]


def _may_have_front(model: Architecture, setup: RunSetup) -> bool:
    """Return whether a front is worth looking for in a model.

    A user's model that must be stacked is left whole, and so is one whose pass has effects.
    """
    if model.rows_apart:
        return not getattr(model.module, "targets", None)
    has_frozen_weights = not all(weight.requires_grad for weight in model.module.parameters())
    has_effects = any(model.changes.values())
    return has_frozen_weights and setup.train.engine != "stacked" and not has_effects
