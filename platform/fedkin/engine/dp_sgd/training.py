"""The steps of DP-SGD for one client."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from numbers import Number

import numpy as np
import torch
from torch import Tensor, nn

from fedkin.core import trees
from fedkin.core.errors import RunError
from fedkin.core.lending import same_values
from fedkin.core.seeding import rng, seeded
from fedkin.core.weights import Weights
from fedkin.engine.batch_order import BatchOrder
from fedkin.engine.compile.screening import Screening
from fedkin.engine.dp_sgd.admission import screened
from fedkin.engine.dp_sgd.gradients import Gradients, add_clipped, by_layer, of_person, row_by_row
from fedkin.engine.dp_sgd.noise import NoiseSource, SeededNoise
from fedkin.engine.one_client import OneClient
from fedkin.engine.optimiser import LocalOptimiser
from fedkin.engine.refusals import Unstackable
from fedkin.engine.requests import Batch, Train, Trained
from fedkin.engine.workspace import Workspace
from fedkin.inspection.handling import set_mode, tensors_of
from fedkin.user_code.snapshot import Snapshot


def _require_no_write(name: str | None, model: str) -> None:
    if name is not None:
        raise RunError(
            f"privacy.unit=row cannot take {model}: its pass writes to {name}, and so keeps rows without noise."
        )


@contextmanager
def _keeping_nothing(module: nn.Module, model: str) -> Iterator[None]:
    """Refuse passes that change a buffer or a counter. Some do so only for rows unlike those that planning tried."""
    state = Snapshot(
        [module], skip=[*module.parameters(), *(part._buffers for part in module.modules())]
    )
    buffers = {key: value.clone() for key, value in module.named_buffers()}
    yield
    written = [
        key
        for key, value in module.named_buffers()
        if key not in buffers or not same_values(value, buffers[key])
    ]
    written += [change.name for change in state.changes() if isinstance(change.now, Number)]
    _require_no_write(next(iter(written), None), model)


class _Sampler:
    """Draws the people of each step. Each has the chance batch/rows, which is what the account assumes."""

    def __init__(self, request: Train, batch_size: int) -> None:
        count = len(request.rows)
        self._chance = min(batch_size, count) / count
        self._draws = rng(*request.stream, "rows")
        self._person_of = np.arange(count)
        if request.people is not None:
            numbers, person_of = np.unique(request.people, return_inverse=True)
            self._person_of = person_of if len(numbers) < count else self._person_of
        self._people = int(self._person_of.max()) + 1
        self.is_grouped = self._people < count
        self.expected = min(batch_size, count) * self._people / count
        """The mean number of people in a step."""

    def rows(self) -> np.ndarray:
        """Return the positions of the next step's rows."""
        drawn = self._draws.random(self._people) < self._chance
        return np.flatnonzero(drawn[self._person_of])

    def by_person(self, positions: np.ndarray) -> list[np.ndarray]:
        people = self._person_of[positions]
        return [positions[people == person] for person in np.unique(people)]


class _Steps:
    """One call of `train`."""

    def __init__(
        self, space: Workspace, request: Train, sampler: _Sampler, is_quick: Callable[[int], bool]
    ) -> None:
        self.space = space
        self.request = request
        self.sampler = sampler
        self.is_quick = is_quick
        self.module = space.module(request.carry[0], training=True)
        set_mode(self.module, True)
        tensors = tensors_of(self.module)
        self.wanted = {key: tensors[key] for key in request.trained}
        self.losses: list[Tensor] = []
        self._client = OneClient(space, request, BatchOrder(request, space))
        self._forward = space.models[request.model].function("whole", self.module)

    def run(self, noise: NoiseSource) -> None:
        space = self.space
        request = self.request
        assert request.private
        descent = LocalOptimiser([list(self.wanted.values())], space.optimiser(request))
        anchors = {
            name: value.to(space.device)
            for name, value in request.anchors.items()
            if name in self.wanted
        }
        sums = {name: torch.empty_like(value) for name, value in self.wanted.items()}
        for _ in range(len(request.epochs) * space.settings.steps(len(request.rows))):
            for total in sums.values():
                noise.fill(total, request.private.noise * request.private.clip)
            for gradients, losses in self._gradients(self.sampler.rows()):
                add_clipped(gradients, request.private.clip, sums)
                self.losses.append(losses)
            for name, value in self.wanted.items():
                value.grad = sums[name].div_(self.sampler.expected)
                if name in anchors:
                    value.grad.add_(value.detach() - anchors[name], alpha=request.mu)
            descent.step()
        self.module.zero_grad()

    def _loss(self, batch: Batch) -> Tensor:
        return self._client.criterion(self._forward(batch.x).float(), batch.y)

    def _take(self, positions: np.ndarray) -> Batch:
        return self._client.take(self.request.rows, positions)

    def _gradients(self, positions: np.ndarray) -> Iterator[tuple[Gradients, Tensor]]:
        """Yield the gradients of the people who have these rows, each of which is clipped by itself."""
        if not len(positions):
            return
        if self.is_quick(len(positions)):
            yield by_layer(self.module, self.wanted, self._loss, self._take(positions))
            return

        parameters = {
            key: value
            for key, value in self.module.named_parameters()
            if key in self.request.carry[0]
        }
        before = {key: value.detach().clone() for key, value in parameters.items()}
        if self.sampler.is_grouped:
            size = self.space.settings.batch
            for rows in self.sampler.by_person(positions):
                batches = [
                    self._take(rows[start : start + size]) for start in range(0, len(rows), size)
                ]
                yield of_person(self.wanted, self._loss, batches)
        else:
            yield row_by_row(self.module, self.wanted, self._loss, self._take(positions))
        written = (
            key for key, value in parameters.items() if not same_values(value.detach(), before[key])
        )
        _require_no_write(next(written, None), self.request.model)


class PrivateTraining:
    """One engine's DP-SGD. It remembers which models the quick way may serve."""

    def __init__(self, space: Workspace, say: Callable[[str], None]) -> None:
        self.space = space
        self._say = say
        self._screenings: dict[tuple[str, frozenset[str]], Screening | None] = {}

    def _screening(self, request: Train) -> Screening | None:
        key = (request.model, request.frozen)
        if key not in self._screenings:
            try:
                self._screenings[key] = screened(self.space.models[request.model], request.trained)
            except Unstackable as reason:
                self._screenings[key] = None
                self._say(f"Under DP-SGD, {request.model} trains a row at a time: {reason}.")
        return self._screenings[key]

    def train(self, request: Train, noise: NoiseSource | None = None) -> Trained:
        space = self.space
        sampler = _Sampler(request, space.settings.batch)
        screening = (
            None
            if sampler.is_grouped or space.settings.engine == "eager"
            else self._screening(request)
        )

        def is_quick(length: int) -> bool:
            if screening is None:
                return False
            try:
                screening.admit([length])
            except Unstackable:
                return False
            return True

        with seeded(*request.stream, "globals", device=space.device):
            steps = _Steps(space, request, sampler, is_quick)
            with nullcontext() if screening else _keeping_nothing(steps.module, request.model):
                steps.run(noise or SeededNoise(request.stream, space.device))
        start = request.carry[0]
        tensors = tensors_of(steps.module)
        end = Weights(
            {key: tensors[key].detach().to("cpu", copy=True) for key in start}, start.layout
        )
        terms = (float(torch.cat(steps.losses).nanmean()),) if steps.losses else ()
        return Trained((end,), terms, trees.is_finite(end))
