"""The client actor and the server actor. Ray's own retries are off: a repeated call would train a client twice."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import ray
import torch

from fedkin.core import devices
from fedkin.core.errors import InputError, RunError, WorkerLost
from fedkin.core.threads import keep_freed_memory
from fedkin.rounds.messages import HostReply, Order, Own
from fedkin.runtime.host import Host, LocalHosts
from fedkin.runtime.server import Server
from fedkin.runtime.setup import RunSetup
from fedkin.user_code import tracebacks
from fedkin_actors import serialisation
from fedkin_actors.shared_memory import INLINE_BYTES, Outbox, SharedMemoryHandle, collect

FAN_IN = 8
"""The most answers that one process merges. More actors than this reduce theirs in a tree."""


def reply(function: Callable[[], Any]) -> bytes:
    """A result, or the error in its place, so that errors in code are never taken for lost actors."""
    try:
        return serialisation.dumps(function())
    except (RunError, InputError, WorkerLost) as error:
        return serialisation.dumps(type(error)(str(error)))
    except Exception as error:
        return serialisation.dumps(RunError(tracebacks.describe(error)))


def opened(posted: bytes | SharedMemoryHandle) -> Any:
    try:
        message = collect(posted)
    except OSError as error:
        raise WorkerLost(f"An actor was gone before its message was read: {error}") from error
    if isinstance(value := serialisation.loads(message), Exception):
        raise value
    return value


def fetch(references: Sequence[Any]) -> list[Any]:
    try:
        return list(map(opened, ray.get(list(references))))
    except ray.exceptions.RayError as error:
        raise WorkerLost(str(error).strip().splitlines()[0]) from error


class _Actor:
    def __init__(self, cpus: float, gpus: float) -> None:
        keep_freed_memory()
        self.outbox = Outbox()
        self.cores = max(1, int(cpus))
        self.trouble = devices.why_no_gpu() if gpus else None
        self.device = "cuda" if gpus and not self.trouble else "cpu"
        if self.device == "cuda":
            devices.take_share(float(gpus))

    def ready(self) -> bytes:
        """What keeps it from using its GPU, if anything does."""
        return reply(
            lambda: self.trouble and f"on {ray.util.get_node_ip_address()}, {self.trouble}"
        )

    def _drop(self, name: str) -> None:
        """The last run's state goes before the next one's comes. Its engine is a cycle, and may hold GPU memory."""
        if vars(self).pop(name, None) and self.device == "cuda":
            gc.collect()

    @staticmethod
    def _setup(setup: bytes, population: Any) -> RunSetup:
        return replace(serialisation.loads(setup), population=serialisation.shared(population))


@ray.remote(max_restarts=0, max_task_retries=0)
class ClientActor(_Actor):
    def open(self, setup: bytes, population: Any) -> bytes:
        def start() -> None:
            self._drop("host")
            whole = self._setup(setup, population)
            torch.set_num_threads(1 if whole.train.engine == "eager" else self.cores)
            self.host = Host(whole, self.device)

        return reply(start)

    def can_read(self, probe: SharedMemoryHandle) -> bytes:
        try:
            return serialisation.dumps(probe.read() == b"")
        except OSError:
            return serialisation.dumps(False)

    def ask(
        self, order: bytes | SharedMemoryHandle, own: bytes, nearby: bool
    ) -> bytes | SharedMemoryHandle:
        answer = reply(lambda: self.host.serve(opened(order), serialisation.loads(own)))
        return self.outbox.post(answer) if nearby else answer

    def merge(self, *answers: bytes) -> bytes:
        return reply(lambda: reduce(HostReply.merge, map(opened, answers)))


class RayHosts:
    def __init__(self, actors: Sequence[Any], outbox: Outbox) -> None:
        self.actors, self.outbox = actors, outbox
        probe = outbox.note(b"") if len(actors) <= FAN_IN else None
        self.nearby = bool(probe) and all(fetch([actor.can_read.remote(probe) for actor in actors]))

    def __len__(self) -> int:
        return len(self.actors)

    def ask(self, order: Order[Own], own: Mapping[int, Own]) -> HostReply:
        if not own:
            return HostReply()
        message = (
            self.outbox.post(serialisation.dumps(order))
            if self.nearby
            else serialisation.dumps(order)
        )
        broadcast = (
            ray.put(message)
            if isinstance(message, bytes) and len(message) > INLINE_BYTES
            else message
        )
        asked = [self.actors[host] for host in own]
        pending = [
            actor.ask.remote(broadcast, serialisation.dumps(mine), self.nearby)
            for actor, mine in zip(asked, own.values())
        ]
        while len(pending) > FAN_IN:
            asked = asked[::FAN_IN]
            pending = [
                actor.merge.remote(*pending[i * FAN_IN : (i + 1) * FAN_IN])
                for i, actor in enumerate(asked)
            ]
        return reduce(HostReply.merge, fetch(pending))


@ray.remote(max_restarts=0, max_task_retries=0)
class ServerActor(_Actor):
    def open(self, setup: bytes, population: Any, clients: list[Any]) -> bytes:
        def start() -> None:
            self._drop("server")
            whole = self._setup(setup, population)
            torch.set_num_threads(1)
            # Clients wait while teachers train, so the server may use their cores.
            threads = 1 if whole.train.engine == "eager" else self.cores
            hosts = RayHosts(clients, self.outbox) if clients else LocalHosts(whole)
            self.server = Server(whole, hosts, self.device, threads)

        return reply(start)

    def call(self, message: bytes) -> bytes:
        function, args = serialisation.loads(message)
        return reply(lambda: function(self.server, *args))
