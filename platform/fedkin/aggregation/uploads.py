"""The server's side of a call's sums: fault → compress → clip → aggregate → noise."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedkin.aggregation import changes, compression, faults, robust_rules
from fedkin.core.conditions import ConditionRefused, Conditions
from fedkin.core.weights import Weights, mix

CLIP_RATE, STALENESS_POWER, ASYNC_SHARE = 0.2, 0.5, 0.6


class Upload(NamedTuple):
    client: int
    to: Hashable
    weights: Weights
    share: float
    place: int | None
    """Of its start."""


@dataclass
class Memory:
    """What the pipeline keeps between rounds."""

    releases: int = 0
    clip: float | None = None
    forms: list[tuple[Hashable, str, list[str]]] = field(default_factory=list)
    """Of the last private release: each mean's name, model and tensors."""
    centres: dict[str, Tensor] = field(default_factory=dict)


class Round(NamedTuple):
    """What the pipeline must know of one call."""

    number: int
    starts: Callable[[Upload, bool], list[Weights]]
    """What an upload may have been trained from: as its client received that, or as the server has it now."""
    staleness: Mapping[int, int]
    expected: float
    """The denominator of a private mean, whoever came."""
    faulty: Collection[int]
    absent: bool
    """Whether nobody was drawn, and one client stands in only to show the shapes."""
    random: np.random.Generator


class _Sum:
    """The uploads to one mean, as changes."""

    def __init__(self, uploads: Sequence[Upload], conditions: Conditions, round: Round) -> None:
        first, name = uploads[0], str(conditions.on_sums)
        self.uploads, self.clients = uploads, [upload.client for upload in uploads]
        if len({frozenset(x.weights) for x in uploads}) > 1 or len(set(self.clients)) < len(
            uploads
        ):
            raise ConditionRefused(name, "its clients do not each send the same tensors once")
        among, place = round.starts(first, False), first.place
        if conditions.unit == "client":  # no client's rows may decide what the noise is added to
            if len(among) != 1 or (place is None and round.number == 1):
                raise ConditionRefused(
                    name,
                    "what its clients send is not the one model that they received, trained further",
                )
            place, buffers = 0, first.weights.only(first.weights.layout.buffers)
            if not all(
                key in among[0] and x.weights[key].equal(among[0][key])
                for x in uploads
                for key in buffers
            ):
                raise ConditionRefused(
                    name,
                    "it sends running statistics, such as BatchNorm's; GroupNorm or `fedbn` has none",
                )
        latest = round.starts(first, True)
        self.current = None if place is None else latest[place]
        self.start = changes.base(first.weights, latest, place)
        self.stale = (
            self.start if not round.staleness else changes.base(first.weights, among, place)
        )
        self.changes = torch.stack([upload.weights.vector() for upload in uploads])
        for change, upload in zip(self.changes, uploads):
            change -= (
                changes.base(upload.weights, round.starts(upload, False), place)
                if round.staleness
                else self.start
            )

    def forge(self, conditions: Conditions, round: Round) -> None:
        bad = torch.tensor([client in round.faulty for client in self.clients])
        if conditions.faulty and conditions.faulty.kind != "label-flip" and bad.any():
            if (
                bad.all() or conditions.unit == "client"
            ):  # else one honest client would steer many uploads
                sent = torch.cat(
                    [
                        faults.forged(conditions.faulty, own, 1, round.random)
                        for own in self.changes[bad, None]
                    ]
                )
            else:
                sent = faults.forged(
                    conditions.faulty, self.changes[~bad], int(bad.sum()), round.random
                )
            sizes = changes.sizes_of(self.uploads[0].weights)
            if conditions.compress:
                sent = torch.stack(
                    [
                        compression.across(conditions.compress, x, sizes, round.random)[0]
                        for x in sent
                    ]
                )
            self.changes[bad] = sent.to(self.changes)

    def result(self, change: Tensor, robust: bool, share: float) -> Weights:
        """`share` is that of the uploads' buffers, beside those that the server has."""
        first, shares = self.uploads[0].weights, [upload.share for upload in self.uploads]
        buffers = [upload.weights.only(first.layout.buffers) for upload in self.uploads]
        middle = {
            key: torch.stack([own[key] for own in buffers]).double().median(0).values
            for key in buffers[0]
        }
        robustly = Weights(
            {key: value.to(first[key].dtype) for key, value in middle.items()}, first.layout
        )
        theirs = robustly if robust else mix(buffers, shares)
        if share < 1 and self.current is not None:
            theirs = mix([theirs, self.current.only(theirs)], [share, 1 - share])
        return first.with_vector(self.start + change) | theirs


def update_noise(noise: float, expected: float) -> tuple[float, float]:
    """Under an adaptive clip: the updates' z and the count's deviation, which together spend what `noise` would."""
    deviation = max(expected / 20, noise)
    return ((noise**-2 - (2 * deviation) ** -2) ** -0.5 if noise else 0.0), deviation * bool(noise)


def _clip(sums: Sequence[_Sum], conditions: Conditions, round: Round, memory: Memory) -> float:
    """One norm covers all that a client sends. Returns the deviation of the noise on each sum."""
    privacy = conditions.privacy
    assert privacy
    if any(own.clients != sums[0].clients for own in sums):
        raise ConditionRefused(
            "privacy.unit=client", "its clients do not all send to the same means"
        )
    norms, clip = (
        torch.stack([own.changes.norm(dim=1) for own in sums]).norm(dim=0),
        memory.clip or privacy.clip,
    )
    factors = (clip / norms.clamp_min(clip)).nan_to_num(0) * (not round.absent)
    for own in sums:
        own.changes.mul_(factors[:, None]).nan_to_num_(0, 0, 0)
    memory.forms = [
        (x.to, x.weights.layout.model, list(x.weights)) for x in (own.uploads[0] for own in sums)
    ]
    noise, memory.releases = conditions.noise, memory.releases + 1
    if privacy.adaptive:
        noise, deviation = update_noise(noise, round.expected)
        below = (int((norms <= clip).sum()) - len(norms) / 2) * (not round.absent)
        memory.clip = clip * math.exp(
            -CLIP_RATE * (below + deviation * round.random.standard_normal()) / round.expected
        )
    return noise * clip


def combined(
    uploads: Sequence[Upload], conditions: Conditions, round: Round, memory: Memory
) -> dict[Any, Weights]:
    """What stands for each mean."""
    groups = defaultdict[Hashable, list[Upload]](list)
    for upload in sorted(uploads, key=lambda upload: (str(upload.to), upload.client)):
        groups[upload.to].append(upload)
    sums, found = {to: _Sum(own, conditions, round) for to, own in groups.items()}, {}
    for own in sums.values():
        own.forge(conditions, round)
    private, time = conditions.unit == "client", conditions.time
    deviation = _clip(list(sums.values()), conditions, round, memory) if private else 0.0
    for to, own in sums.items():
        fresh = torch.tensor(
            [(1 + round.staleness.get(client, 0)) ** -STALENESS_POWER for client in own.clients]
        )
        if time and time.mode == "fedbuff":
            own.changes *= fresh[:, None]
        if private:
            noise = torch.from_numpy(round.random.standard_normal(own.changes.shape[1], np.float32))
            change = (own.changes.sum(0) + deviation * noise) / round.expected
        elif conditions.aggregate and conditions.robust:
            change = robust_rules.apply(
                conditions.aggregate, own.changes, memory.centres.get(str(to)), round.random
            )
            memory.centres |= {str(to): change} if conditions.aggregate.rule == "clipped" else {}
        else:
            shares = torch.tensor(
                [1.0 if conditions.is_async else float(x.share) for x in own.uploads]
            )
            change = (shares / shares.sum()).to(own.changes) @ own.changes
        share = (
            (time.rate or ASYNC_SHARE) * float(fresh[0])
            if time and time.mode == "fedasync"
            else 1.0
        )
        if time and time.mode == "fedbuff":
            change = change * (time.rate or 1.0)
        elif time and time.mode == "fedasync":
            change = (own.stale + change - own.start) * share
        found[to] = own.result(change, conditions.robust, share)
    return found
