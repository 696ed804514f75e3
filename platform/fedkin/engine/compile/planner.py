"""Makes each plan once in a process, for a model that has passed its screening."""

import functools
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from fedkin.engine.compile.plan import Plan
from fedkin.engine.compile.rules import StackStep
from fedkin.engine.compile.samples import example_rows
from fedkin.engine.compile.screening import SAMPLE_ROWS, Screening
from fedkin.engine.compile.tracing import trace
from fedkin.engine.refusals import Unstackable
from fedkin.engine.workspace import Workspace
from fedkin.inspection.architecture import Architecture
from fedkin.inspection.head_split import View

CACHED_MODELS = 16
"""The number of models whose plans a process keeps, beyond those of its current runs."""

_tracing_lock = threading.Lock()  # torch's tracer keeps global state.


@dataclass
class _ModelPlans:
    """What has been worked out about one model."""

    screenings: dict[bool, Screening | str] = field(default_factory=dict)
    """For each mode, a screening that passed, or the reason why it did not."""
    plans: dict[tuple[bool, int, torch.device], Plan] = field(default_factory=dict)
    """The plans, by their mode, batch size and device."""

    def screening(self, model: Architecture, training: bool) -> Screening:
        """Return the screening that the model has passed in this mode, or raise `Unstackable`."""
        if training not in self.screenings:
            try:
                self.screenings[training] = Screening(model, training)
            except Unstackable as reason:
                self.screenings[training] = str(reason)
        outcome = self.screenings[training]
        if isinstance(outcome, str):
            raise Unstackable(outcome)
        return outcome


@functools.lru_cache(CACHED_MODELS)
def _plans_in_process(_identity: str) -> _ModelPlans:
    return _ModelPlans()


class Planner:
    """Gives out the plans for one workspace's models."""

    def __init__(self, space: Workspace) -> None:
        self.space = space
        self._models: dict[str, _ModelPlans] = {}

    def plan(
        self,
        name: str,
        training: bool,
        batch: int,
        lengths: Iterable[int] = (),
        view: View = "whole",
    ) -> Plan:
        """Return the plan that stands in for a model on padded batches.

        Args:
            name: The model's name.
            training: Whether it runs in training mode.
            batch: The number of rows for each client, with the padding.
            lengths: The numbers of real rows that will occur.
            view: The part of the model that is run.

        Raises:
            Unstackable: If no plan can stand in for the model at all of these lengths.
        """
        model = self.space.models[name].view(view)
        if model.identity not in self._models:
            self._models[model.identity] = _plans_in_process(model.identity)
        cache = self._models[model.identity]
        key = (training, batch, self.space.device)
        with _tracing_lock, self.space.outside_on_device():
            screening = cache.screening(model, training)
            screening.admit([batch, *lengths])
            if key not in cache.plans:
                traced = trace(model, training, example_rows(model, batch).to(self.space.device))
                cache.plans[key] = Plan(traced, batch, screening.mask_axes)
        return cache.plans[key]

    def require(self, name: str) -> None:
        """Try a model in both modes, and raise `Unstackable` for what shows before any request."""
        model = self.space.models[name]
        for training in (True, False):
            plan = self.plan(name, training, SAMPLE_ROWS)
            step = StackStep([SAMPLE_ROWS], SAMPLE_ROWS, [torch.Generator()])
            weights = {key: value[None].clone() for key, value in model.initial.items()}
            plan(step, example_rows(model, SAMPLE_ROWS)[None], weights)
