"""Many clients' predictions as one computation."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedkin.engine.planner import Planner
from fedkin.engine.requests import Predict
from fedkin.engine.rules import Pass
from fedkin.engine.stacks import split_evenly, stack, width_for

FEW_ROWS, MANY_ROWS = 16, 128  # the two batch sizes that are traced


def predict(planner: Planner, requests: Sequence[Predict]) -> list[Tensor]:
    """Logits for each request of one kind. Requests with the very same weights share one slot of a stack."""
    space, model = planner.space, requests[0].weights.layout.model
    shared: dict[frozenset[int], list[Predict]] = {}
    for request in requests:
        shared.setdefault(frozenset(map(id, request.weights.values())), []).append(request)
    slots = [(group, np.concatenate([request.rows.index for request in group])) for group in shared.values()]
    slots.sort(key=lambda slot: -len(slot[1]))
    plan = planner.plan(model, False, MANY_ROWS if len(slots[len(slots) // 2][1]) >= MANY_ROWS else FEW_ROWS)
    # Without a backward pass, only about half of the activations are alive at once.
    width = width_for(space.models[model].nbytes + 2 * plan.activations, space.device)
    found: dict[Predict, Tensor] = {}
    for part in split_evenly(slots, width):
        weights = {key: stack(plan, key, [group[0].weights for group, _ in part], space.device) for key in plan.keys}
        index = np.zeros((len(part), -(-len(part[0][1]) // plan.batch) * plan.batch), np.int64)
        for padded, (_, rows) in zip(index, part):
            padded[:] = rows[0]
            padded[: len(rows)] = rows
        on_device = torch.from_numpy(index).to(space.device)
        logits = torch.empty(*index.shape, *space.models[model].output_shape, device=space.device)
        for start in range(0, index.shape[1], plan.batch):
            active = sum(len(rows) > start for _, rows in part)
            chunk = (slice(active), slice(start, start + plan.batch))
            x = space.inputs.take(on_device[chunk].flatten()).unflatten(0, (active, -1))
            with torch.no_grad():
                step = Pass([plan.batch] * active, plan.batch)
                logits[chunk] = plan(step, x, {key: value[:active] for key, value in weights.items()})
        for mine, (group, rows) in zip(logits.cpu(), part):
            found |= dict(zip(group, mine[: len(rows)].split([len(request.rows) for request in group])))
    return [found[request] for request in requests]
