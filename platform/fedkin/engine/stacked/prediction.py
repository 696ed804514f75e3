"""The stacked path for predictions."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fedkin.core.rows import Rows
from fedkin.engine.compile.planner import Planner
from fedkin.engine.compile.rules import Pass
from fedkin.engine.compile.samples import shaken
from fedkin.engine.kernels import native
from fedkin.engine.kernels.chain import Chain
from fedkin.engine.requests import Predict
from fedkin.engine.stacked.route import Route
from fedkin.engine.stacked.sizing import require_types, split_evenly, stack, width_for

FEW_ROWS, MANY_ROWS = 16, 128  # the two batch sizes that are traced
Share = tuple[list[Predict], np.ndarray]
"""Requests with the very same weights, which share one slot of a stack, and all their rows."""


def _shares(requests: Sequence[Predict]) -> list[Share]:
    groups: dict[tuple[int, ...], list[Predict]] = {}
    keys = list(requests[0].weights)
    for request in requests:
        groups.setdefault(tuple(map(id, map(request.weights.__getitem__, keys))), []).append(
            request
        )
    shares = [(group, np.concatenate([x.rows.index for x in group])) for group in groups.values()]
    return sorted(shares, key=lambda share: -len(share[1]))


class PredictionPath:
    """Requests for one model's logits."""

    def __init__(self, planner: Planner, requests: Sequence[Predict], route: Route) -> None:
        self.space, self.requests, self.fast = planner.space, requests, route.fast
        self.model, self._shares = (
            self.space.models[requests[0].model].view(requests[0].view),
            _shares(requests),
        )
        require_types(self.model, (group[0].weights for group, _ in self._shares))
        batch = MANY_ROWS if len(self._shares[len(self._shares) // 2][1]) >= MANY_ROWS else FEW_ROWS
        sizes = {len(request.rows) for request in requests}
        chunks = {min(size, self.space.task.prediction_batch) for size in sizes} | {
            (size - 1) % self.space.task.prediction_batch + 1 for size in sizes
        }
        self.plan = planner.plan(self.model.name, False, batch, sorted(chunks), requests[0].view)
        # Without a backward pass, only about half of the activations are alive at once.
        width = width_for(self.model.nbytes + 2 * self.plan.activations, self.space.device)
        self.chain = (
            Chain.of(self.plan.links) if route.fast and self.space.device.type == "cpu" else None
        )
        self.width = min(route.widest if self.chain else width, route.widest, len(self._shares))

    def traits(self) -> Hashable:
        return self.plan.batch, self.width > 1, bool(self.chain)

    def sample(self) -> list[Predict]:
        """Two models, of which one has a second batch where they are stacked side by side."""
        (first, *_), rows = self._shares[0]
        counts = self.plan.batch * (self.width > 1) + 3, 5
        models = first.weights, shaken(first.weights)
        return [
            Predict(own, Rows(np.resize(rows, count)), first.view)
            for own, count in zip(models, counts)
        ]

    def serve(self, requests: Sequence[Predict]) -> Iterator[tuple[Predict, Tensor]]:
        found: dict[Predict, Tensor] = {}
        for part in split_evenly(
            self._shares if requests is self.requests else _shares(requests), self.width
        ):
            with native.allowed(self.fast), torch.no_grad():
                logits = self._logits(part)
            asked = [request for group, _ in part for request in group]
            found |= zip(asked, logits.split([len(request.rows.index) for request in asked]))
        return ((request, found[request]) for request in requests)

    def _logits(self, part: Sequence[Share]) -> Tensor:
        """Of all their rows, end to end."""
        space, plan = self.space, self.plan
        if self.chain:
            return self.chain.predict(
                [group[0].weights for group, _ in part], space.inputs, [x for _, x in part]
            )
        weights = {
            key: stack(plan, key, [group[0].weights for group, _ in part], space.device)
            for key in plan.keys
        }
        index = np.zeros((len(part), -(-len(part[0][1]) // plan.batch) * plan.batch), np.int64)
        for padded, (_, rows) in zip(index, part):
            padded[:] = rows[0]
            padded[: len(rows)] = rows
        at_home = torch.from_numpy(index).to(space.inputs.home)
        logits = torch.empty(*index.shape, *self.model.output_shape, device=space.device)
        for start in range(0, index.shape[1], plan.batch):
            active = sum(len(rows) > start for _, rows in part)
            chunk = (slice(active), slice(start, start + plan.batch))
            x = space.inputs.take(at_home[chunk].flatten()).unflatten(0, (active, -1))
            step = Pass([plan.batch] * active, plan.batch)
            logits[chunk] = plan(step, x, {key: value[:active] for key, value in weights.items()})
        return torch.cat([mine[: len(rows)] for mine, (_, rows) in zip(logits.cpu(), part)])
