"""What the server does to single updates before a method sees their mean.

The stages are forge → clip → aggregate → add noise, with two more for asynchronous training.
`stages_for` lists those that a config asks for.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkin.aggregation import compression, faults, robust_rules
from fedkin.aggregation.origins import tensor_sizes
from fedkin.aggregation.pending_mean import CallFacts, PendingMean
from fedkin.aggregation.update import Update
from fedkin.core.conditions import Aggregate, ConditionRefused, Conditions, Privacy
from fedkin.core.weights import Weights
from fedkin.privacy import clipping
from fedkin.privacy.rules import ClientPrivacy, PrivacyRules

STALENESS_POWER = 0.5
"""An update that is s rounds old counts (1 + s) to the minus this power."""
FEDBUFF_RATE = 1.0
FEDASYNC_SHARE = 0.6


@dataclass
class Memory:
    """What the stages keep between rounds. It is part of a checkpoint.

    Attributes:
        releases: How many private means have been released.
        clip: The present bound on a client's update, once an adaptive clip has moved it.
        forms: The name, model and tensors of each mean in the last private release.
        centres: The last result of the rule `clipped`, for each mean.
    """

    releases: int = 0
    clip: float | None = None
    forms: list[tuple[Hashable, str, list[str]]] = field(default_factory=list)
    centres: dict[str, Tensor] = field(default_factory=dict)


UpdateStage = Callable[[Sequence[PendingMean], CallFacts, Memory], None]
"""Works in place on all means of one call."""


class UpdatePipeline:
    """Passes the single updates of a call through the stages of a run's conditions."""

    def __init__(self, conditions: Conditions, privacy: PrivacyRules) -> None:
        self._conditions = conditions
        self._privacy = privacy
        self._stages = stages_for(conditions)

    def combine(
        self, updates: Sequence[Update], call: CallFacts, memory: Memory
    ) -> dict[Any, Weights]:
        """Return the weights that stand for each mean, by its name, and update `memory`."""
        by_mean: dict[Hashable, list[Update]] = defaultdict(list)
        for update in sorted(updates, key=lambda update: (str(update.to), update.client)):
            by_mean[update.to].append(update)
        means = [self._pending_mean(group, call) for group in by_mean.values()]
        for stage in self._stages:
            stage(means, call, memory)
        return {mean.to: mean.result(self._conditions.robust) for mean in means}

    def _pending_mean(self, updates: Sequence[Update], call: CallFacts) -> PendingMean:
        sent = [update.values for update in updates]
        same_tensors = len(set(map(frozenset, sent))) == 1
        each_once = len({update.client for update in updates}) == len(updates)
        if not (same_tensors and each_once):
            raise ConditionRefused(
                str(self._conditions.gathered_for),
                "its clients do not each send the same tensors once",
            )
        first = updates[0]
        candidates = call.received_starts(first)
        position = self._privacy.choose_start(sent, candidates, first.start, call.round)
        return PendingMean(updates, position, call)


def stages_for(conditions: Conditions) -> list[UpdateStage]:
    """Return the stages that these conditions ask for, in their order."""
    privacy = conditions.privacy if conditions.unit == "client" else None
    mode = conditions.time.mode if conditions.time else "sync"
    rate = conditions.time.rate if conditions.time else None

    stages: list[UpdateStage] = []
    if conditions.forges_updates:
        stages.append(partial(_forge, conditions))
    if privacy:
        stages.append(partial(_clip, privacy, conditions.noise))
    if mode == "fedbuff":
        stages.append(_discount_stale_changes)

    if privacy:
        stages += [_sum, _add_noise]
    elif conditions.aggregate and conditions.robust:
        stages.append(partial(_apply_robust_rule, conditions.aggregate))
    else:
        stages.append(partial(_average, by_weight=not conditions.is_async))

    if mode == "fedbuff":
        stages.append(partial(_fedbuff_step, rate or FEDBUFF_RATE))
    elif mode == "fedasync":
        stages.append(partial(_fedasync_step, rate or FEDASYNC_SHARE))
    return stages


def _forge(
    conditions: Conditions, means: Sequence[PendingMean], call: CallFacts, _: Memory
) -> None:
    """Replace the changes of the faulty clients by forged ones, compressed as any other."""
    for mean in means:
        is_faulty = torch.tensor([client in call.faulty for client in mean.clients])
        if not is_faulty.any():
            continue
        forged = _forged_changes(conditions, mean.changes, is_faulty, call.random)
        if conditions.compress:
            sizes = tensor_sizes(mean.updates[0].values)
            transmit = partial(compression.transmit, conditions.compress)
            forged = torch.stack([transmit(change, sizes, call.random)[0] for change in forged])
        mean.changes[is_faulty] = forged.to(mean.changes)


def _forged_changes(
    conditions: Conditions, changes: Tensor, is_faulty: Tensor, random: np.random.Generator
) -> Tensor:
    """Return a change for each faulty client, [faulty, parameters]."""
    settings = conditions.faulty
    assert settings
    # Under client privacy a faulty client knows only its own change. Otherwise one honest client
    # would steer many updates, and clipping would not bound its influence.
    if is_faulty.all() or conditions.unit == "client":
        alone = changes[is_faulty, None]
        return torch.cat([faults.forged(settings, change, 1, random) for change in alone])
    return faults.forged(settings, changes[~is_faulty], int(is_faulty.sum()), random)


def _clip(
    privacy: Privacy, noise: float, means: Sequence[PendingMean], call: CallFacts, memory: Memory
) -> None:
    """Bound each client's changes by one norm, which covers all that it sends."""
    ClientPrivacy.require_same_senders([mean.clients for mean in means])
    bound = memory.clip or privacy.clip
    norms = clipping.clip_jointly([mean.changes for mean in means], bound, call.is_empty)

    memory.releases += 1
    first_updates = [mean.updates[0] for mean in means]
    memory.forms = [
        (update.to, update.values.layout.model, list(update.values)) for update in first_updates
    ]
    if privacy.adaptive:
        noise, count_deviation = clipping.split_noise(noise, call.expected_clients)
        count_noise = count_deviation * call.random.standard_normal()
        counted = norms[:0] if call.is_empty else norms
        memory.clip = clipping.next_bound(bound, counted, count_noise, call.expected_clients)
    for mean in means:
        mean.noise_deviation = noise * bound


def _freshness(mean: PendingMean, call: CallFacts) -> Tensor:
    """Return a factor for each client that falls with the age of its model, [clients]."""
    ages = [call.staleness.get(client, 0) for client in mean.clients]
    return torch.tensor([(1 + age) ** -STALENESS_POWER for age in ages])


def _discount_stale_changes(means: Sequence[PendingMean], call: CallFacts, _: Memory) -> None:
    for mean in means:
        mean.changes *= _freshness(mean, call)[:, None]


def _sum(means: Sequence[PendingMean], _call: CallFacts, _: Memory) -> None:
    for mean in means:
        mean.change = mean.changes.sum(0)


def _add_noise(means: Sequence[PendingMean], call: CallFacts, _: Memory) -> None:
    """Add Gaussian noise to each sum, and divide it by the expected number of clients."""
    for mean in means:
        noise = torch.from_numpy(call.random.standard_normal(len(mean.change), np.float32))
        mean.change = (mean.change + mean.noise_deviation * noise) / call.expected_clients


def _apply_robust_rule(
    settings: Aggregate, means: Sequence[PendingMean], call: CallFacts, memory: Memory
) -> None:
    for mean in means:
        previous = memory.centres.get(str(mean.to))
        mean.change = robust_rules.apply(settings, mean.changes, previous, call.random)
        if settings.rule == "clipped":
            memory.centres[str(mean.to)] = mean.change


def _average(means: Sequence[PendingMean], _call: CallFacts, _: Memory, by_weight: bool) -> None:
    for mean in means:
        weights = [float(update.weight) if by_weight else 1.0 for update in mean.updates]
        shares = torch.tensor(weights)
        mean.change = (shares / shares.sum()).to(mean.changes) @ mean.changes


def _fedbuff_step(rate: float, means: Sequence[PendingMean], _call: CallFacts, _: Memory) -> None:
    for mean in means:
        mean.change = mean.change * rate


def _fedasync_step(share: float, means: Sequence[PendingMean], call: CallFacts, _: Memory) -> None:
    """Move the server's model a share of the way to the one client's, and less if that is stale."""
    for mean in means:
        mean.buffer_share = share * float(_freshness(mean, call)[0])
        client_model = mean.received_start + mean.change
        mean.change = (client_model - mean.start) * mean.buffer_share
