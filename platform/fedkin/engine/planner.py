"""Makes each plan once, for a model that has passed its screening."""

from collections.abc import Iterable

import torch

from fedkin.engine.plan import Plan
from fedkin.engine.requests import Unstackable
from fedkin.engine.rules import Pass
from fedkin.engine.screening import ROWS, Screening, rows_of
from fedkin.engine.tracing import trace
from fedkin.engine.workspace import Workspace


class Planner:
    def __init__(self, space: Workspace) -> None:
        self.space = space
        self._screenings: dict[tuple[str, bool], Screening] = {}
        self._refusals: dict[tuple[str, bool], str] = {}
        self._plans: dict[tuple[str, bool, int], Plan] = {}

    def plan(self, name: str, training: bool, batch: int, lengths: Iterable[int] = ()) -> Plan:
        """A plan for `batch` rows, which stands in for the module on batches of `lengths`."""
        screening = self._screening(name, training)
        screening.admit([batch, *lengths])
        if (name, training, batch) not in self._plans:
            model = self.space.models[name]
            traced = trace(model, training, rows_of(model, batch).to(self.space.device))
            self._plans[name, training, batch] = Plan(traced, batch, screening.mask_axes)
        return self._plans[name, training, batch]

    def require(self, name: str) -> None:
        """Raise `Unstackable` for what is known of a model before any request."""
        model = self.space.models[name]
        for training in (True, False):
            plan, weights = self.plan(name, training, ROWS), {k: v[None].clone() for k, v in model.initial.items()}
            plan(Pass([ROWS], ROWS, [torch.Generator()]), rows_of(model, ROWS)[None], weights)

    def _screening(self, name: str, training: bool) -> Screening:
        if (name, training) in self._refusals:
            raise Unstackable(self._refusals[name, training])
        if (name, training) not in self._screenings:
            try:
                self._screenings[name, training] = Screening(self.space.models[name], training)
            except Unstackable as reason:
                self._refusals[name, training] = str(reason)
                raise
        return self._screenings[name, training]
