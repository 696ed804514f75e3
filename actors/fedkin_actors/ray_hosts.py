"""The server's side of its client actors: it sends them an order, and merges their replies."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import ray

from fedkin.rounds.messages import HostReply, Order, Payload
from fedkin_actors import serialisation
from fedkin_actors.replies import fetch
from fedkin_actors.shared_memory import INLINE_BYTES, Outbox

FAN_IN = 8
"""The most replies that one process merges. More actors than this merge theirs in a tree."""


class RayHosts:
    """The hosts of a run's clients, each in a `ClientActor`.

    Args:
        actors: The handles of the client actors, in the order of the hosts' numbers.
        outbox: The server actor's shared memory. It is used if there are only a few actors, and
            all of them can read it.
    """

    def __init__(self, actors: Sequence[Any], outbox: Outbox) -> None:
        self._actors = actors
        self._outbox = outbox
        self._shares_memory = len(actors) <= FAN_IN and self._all_can_read_outbox()

    def __len__(self) -> int:
        return len(self._actors)

    def ask(self, order: Order[Payload], parts: Mapping[int, Payload]) -> HostReply:
        """Have some hosts carry out an order, and return their merged reply.

        Args:
            order: What all of them are to do. It is serialised once.
            parts: What is meant for one host alone, by its number. Only these hosts are asked.
        """
        if not parts:
            return HostReply()
        broadcast = self._broadcast(order)
        actors = [self._actors[host] for host in parts]
        pending = [
            actor.ask.remote(broadcast, serialisation.dumps(part), self._shares_memory)
            for actor, part in zip(actors, parts.values())
        ]
        while len(pending) > FAN_IN:
            actors = actors[::FAN_IN]  # The first actor of each group merges the group's replies.
            pending = [
                actor.merge.remote(*pending[group * FAN_IN : (group + 1) * FAN_IN])
                for group, actor in enumerate(actors)
            ]
        return reduce(HostReply.merge, fetch(pending))

    def _all_can_read_outbox(self) -> bool:
        probe = self._outbox.write(b"")
        if probe is None:
            return False
        return all(fetch([actor.can_read.remote(probe) for actor in self._actors]))

    def _broadcast(self, order: Order[Payload]) -> Any:
        """Return an order in the form that is cheapest to hand to every actor."""
        message = serialisation.dumps(order)
        posted = self._outbox.post(message) if self._shares_memory else message
        if isinstance(posted, bytes) and len(posted) > INLINE_BYTES:
            return ray.put(posted)
        return posted
