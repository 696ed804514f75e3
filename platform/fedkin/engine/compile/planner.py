"""Makes each plan once in a process, for a model that has passed its screening."""

import functools
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from fedkin.engine.compile.plan import Plan
from fedkin.engine.compile.rules import Pass
from fedkin.engine.compile.samples import rows_of
from fedkin.engine.compile.screening import ROWS, Screening
from fedkin.engine.compile.tracing import trace
from fedkin.engine.refusals import Unstackable
from fedkin.engine.workspace import Workspace
from fedkin.inspection.architecture import Architecture
from fedkin.inspection.head_split import View

KEPT_MODELS = 16  # beyond those of the runs in hand
_tracing = threading.Lock()  # torch's tracer keeps global state


@dataclass
class _Known:
    screenings: dict[bool, Screening | str] = field(default_factory=dict)
    """For each mode, a screening that passed, or the reason why it did not."""
    plans: dict[tuple[bool, int, torch.device], Plan] = field(default_factory=dict)

    def screening(self, model: Architecture, training: bool) -> Screening:
        if training not in self.screenings:
            try:
                self.screenings[training] = Screening(model, training)
            except Unstackable as reason:
                self.screenings[training] = str(reason)
        if isinstance(found := self.screenings[training], str):
            raise Unstackable(found)
        return found


@functools.lru_cache(KEPT_MODELS)
def _known(_identity: str) -> _Known:
    return _Known()


class Planner:
    def __init__(self, space: Workspace) -> None:
        self.space = space
        self._known: dict[str, _Known] = {}

    def plan(
        self,
        name: str,
        training: bool,
        batch: int,
        lengths: Iterable[int] = (),
        view: View = "whole",
    ) -> Plan:
        """A plan for `batch` rows, which stands in for the module on batches of `lengths`."""
        model, key = self.space.models[name].view(view), (training, batch, self.space.device)
        known = self._known.get(model.identity) or self._known.setdefault(
            model.identity, _known(model.identity)
        )
        with _tracing:
            screening = known.screening(model, training)
            screening.admit([batch, *lengths])
            if key not in known.plans:
                traced = trace(model, training, rows_of(model, batch).to(self.space.device))
                known.plans[key] = Plan(traced, batch, screening.mask_axes)
        return known.plans[key]

    def require(self, name: str) -> None:
        """Raise `Unstackable` for what is known of a model before any request."""
        model = self.space.models[name]
        for training in (True, False):
            plan, weights = (
                self.plan(name, training, ROWS),
                {k: v[None].clone() for k, v in model.initial.items()},
            )
            plan(Pass([ROWS], ROWS, [torch.Generator()]), rows_of(model, ROWS)[None], weights)
