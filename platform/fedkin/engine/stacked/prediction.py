"""The stacked path for predictions."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedkin.core.devices import move
from fedkin.core.rows import Rows
from fedkin.core.weights import Weights
from fedkin.engine import device_policy
from fedkin.engine.compile.planner import Planner
from fedkin.engine.compile.rules import StackStep
from fedkin.engine.compile.samples import perturbed
from fedkin.engine.kernels import native
from fedkin.engine.kernels.chain import Chain
from fedkin.engine.requests import Predict
from fedkin.engine.stacked.route import Route
from fedkin.engine.stacked.stacking import require_types, round_up, split_evenly, stack_tensors


class _SameWeights(NamedTuple):
    """Requests that have the very same weights, and so share one slot of a stack."""

    requests: list[Predict]
    rows: np.ndarray
    """The row numbers of all of them, end to end."""

    @property
    def weights(self) -> Weights:
        return self.requests[0].weights


def _group_by_weights(requests: Sequence[Predict]) -> list[_SameWeights]:
    """Return the groups of requests that have the same weights, those with most rows first."""
    keys = list(requests[0].weights)
    by_tensors: dict[tuple[int, ...], list[Predict]] = {}
    for request in requests:
        tensor_ids = tuple(map(id, map(request.weights.__getitem__, keys)))
        by_tensors.setdefault(tensor_ids, []).append(request)
    groups = [
        _SameWeights(members, np.concatenate([request.rows.index for request in members]))
        for members in by_tensors.values()
    ]
    return sorted(groups, key=lambda group: -len(group.rows))


def _eager_batch_lengths(requests: Sequence[Predict], batch: int) -> list[int]:
    """Return the lengths of the batches in which the eager path would serve these requests."""
    sizes = {len(request.rows) for request in requests}
    first_lengths = {min(size, batch) for size in sizes}
    last_lengths = {(size - 1) % batch + 1 for size in sizes}
    return sorted(first_lengths | last_lengths)


class PredictionPath:
    """The `StackedPath` for requests to predict with one view of one model."""

    def __init__(self, planner: Planner, requests: Sequence[Predict], route: Route) -> None:
        space = planner.space
        view = requests[0].view
        self.requests = requests
        self._space = space
        self._fast = route.fast
        self._model = space.models[requests[0].model].view(view)
        self._groups = _group_by_weights(requests)
        require_types(self._model, (group.weights for group in self._groups))

        median_rows = len(self._groups[len(self._groups) // 2].rows)
        batch = device_policy.prediction_batch(median_rows)
        lengths = _eager_batch_lengths(requests, space.task.prediction_batch)
        self._plan = planner.plan(self._model.name, False, batch, lengths, view)

        self.chain = None
        if route.fast and device_policy.allows_chain_prediction(space.device):
            self.chain = Chain.of(self._plan.chain_layers)
        self.width = min(route.max_width, len(self._groups))
        if not self.chain:
            # Without a backward pass, only about half of the activations are alive at once.
            bytes_per_client = self._model.nbytes + 2 * self._plan.activations
            self.width = min(self.width, device_policy.stack_width(bytes_per_client, space.device))

    def traits(self) -> Hashable:
        """Return all that sends requests of one kind through other code."""
        return self._plan.batch, self.width > 1, bool(self.chain)

    def sample(self) -> list[Predict]:
        """Return requests for two models. Where they are stacked, the first has a second batch."""
        group = self._groups[0]
        view = group.requests[0].view
        first_count = self._plan.batch + 3 if self.width > 1 else 3
        return [
            Predict(group.weights, Rows(np.resize(group.rows, first_count)), view),
            Predict(perturbed(group.weights), Rows(np.resize(group.rows, 5)), view),
        ]

    def serve(self, requests: Sequence[Predict]) -> Iterator[tuple[Predict, Tensor]]:
        """Return each request with its outputs on the CPU, in the order of `requests`."""
        all_groups = self._groups if requests is self.requests else _group_by_weights(requests)
        answers: dict[Predict, Tensor] = {}
        for groups in split_evenly(all_groups, self.width):
            with native.allowed(self._fast), torch.no_grad():
                outputs = self._outputs(groups)
            served = [request for group in groups for request in group.requests]
            sizes = [len(request.rows.index) for request in served]
            answers.update(zip(served, outputs.split(sizes)))
        return ((request, answers[request]) for request in requests)

    def _outputs(self, groups: Sequence[_SameWeights]) -> Tensor:
        """Return the outputs for all rows of one stack, end to end."""
        space = self._space
        models = [group.weights for group in groups]
        if self.chain:
            return self.chain.predict(models, space.inputs, [group.rows for group in groups])

        plan = self._plan
        weights = {key: stack_tensors(plan, key, models, space.device) for key in plan.keys}
        rows = move(torch.from_numpy(_padded_rows(groups, plan.batch)), space.inputs.home)
        outputs = torch.empty(*rows.shape, *self._model.output_shape, device=space.device)
        for start in range(0, rows.shape[1], plan.batch):
            width = sum(len(group.rows) > start for group in groups)
            block = (slice(width), slice(start, start + plan.batch))
            x = space.inputs.take(rows[block].flatten()).unflatten(0, (width, -1))
            step = StackStep([plan.batch] * width, plan.batch)
            outputs[block] = plan(step, x, {key: value[:width] for key, value in weights.items()})
        real = [padded[: len(group.rows)] for padded, group in zip(outputs.cpu(), groups)]
        return torch.cat(real)


def _padded_rows(groups: Sequence[_SameWeights], batch: int) -> np.ndarray:
    """Return row numbers [groups, whole batches], where each group is padded with its first row."""
    padded = np.zeros((len(groups), round_up(len(groups[0].rows), batch)), np.int64)
    for slot, group in enumerate(groups):
        padded[slot] = group.rows[0]
        padded[slot, : len(group.rows)] = group.rows
    return padded
