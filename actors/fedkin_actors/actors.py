"""The client actor and the server actor.

Ray's own retries are off, since a repeated call would train a client twice. Every method returns
a message for `replies.unpack`.
"""

import gc
import os
from dataclasses import replace
from functools import reduce
from typing import Any

import ray
import torch

from fedkin.core import devices
from fedkin.core.threads import keep_freed_memory
from fedkin.rounds.messages import HostReply
from fedkin.runtime.host import Host, LocalHosts
from fedkin.runtime.server import Server
from fedkin.runtime.setup import RunSetup
from fedkin_actors import serialisation
from fedkin_actors.ray_hosts import RayHosts
from fedkin_actors.replies import reply, unpack
from fedkin_actors.serialisation import SharedMessage
from fedkin_actors.shared_memory import Outbox, Posted, SharedMemoryHandle


def _load_setup(message: bytes, population: SharedMessage) -> RunSetup:
    """Put a run's setup together. Its rows travel apart, so that a node holds them once."""
    variables, setup = serialisation.loads(message)
    os.environ.update(variables)  # a user's package may read them when the setup imports it
    return replace(serialisation.loads(setup), population=serialisation.loads_shared(population))


class _Actor:
    """What both actors have: a device, some cores, and an outbox in shared memory."""

    def __init__(self, cpus: float, gpus: float) -> None:
        keep_freed_memory()
        self.outbox = Outbox()
        self.cores = max(1, int(cpus))
        self.why_no_gpu = devices.why_no_gpu() if gpus else None
        self.device = "cuda" if gpus and not self.why_no_gpu else "cpu"
        if self.device == "cuda":
            devices.take_share(float(gpus))

    def gpu_problem(self) -> bytes:
        """Reply with what keeps this actor from using its GPU, or with None."""

        def describe() -> str | None:
            if not self.why_no_gpu:
                return None
            return f"on {ray.util.get_node_ip_address()}, {self.why_no_gpu}"

        return reply(describe)

    def compute(self, function: bytes, item: bytes) -> bytes:
        """Reply with `function(device, item)`, where `device` names this actor's."""
        return reply(lambda: serialisation.loads(function)(self.device, serialisation.loads(item)))

    def _drop_last_run(self, attribute: str) -> None:
        """Free the last run's state before the next one's comes.

        Its engine is a cycle of references, and may hold GPU memory.
        """
        had_run = bool(vars(self).pop(attribute, None))
        if had_run and self.device == "cuda":
            gc.collect()

    def _training_threads(self, setup: RunSetup) -> int:
        return 1 if setup.train.engine == "eager" else self.cores


@ray.remote(max_restarts=0, max_task_retries=0)
class ClientActor(_Actor):
    """An actor that holds a `Host`, which keeps some clients' state and trains them."""

    def open(self, setup: bytes, population: SharedMessage) -> bytes:
        """Set the actor up for a run, in place of any earlier one."""

        def start() -> None:
            self._drop_last_run("host")
            run_setup = _load_setup(setup, population)
            torch.set_num_threads(self._training_threads(run_setup))
            self.host = Host(run_setup, self.device)

        return reply(start)

    def can_read(self, probe: SharedMemoryHandle) -> bytes:
        """Reply whether this actor can read an empty message in another actor's memory."""
        try:
            return serialisation.dumps(probe.read() == b"")
        except OSError:
            return serialisation.dumps(False)

    def ask(self, order: Posted, part: bytes, shares_memory: bool) -> Posted:
        """Carry out an order, and reply with the host's `HostReply`.

        Args:
            order: The order, which is the same for all hosts.
            part: What is meant for this host alone.
            shares_memory: Whether the server can read the reply from this actor's memory.
        """
        answer = reply(lambda: self.host.serve(unpack(order), serialisation.loads(part)))
        return self.outbox.post(answer) if shares_memory else answer

    def merge(self, *answers: bytes) -> bytes:
        """Merge several hosts' replies into one."""
        return reply(lambda: reduce(HostReply.merge, map(unpack, answers)))


@ray.remote(max_restarts=0, max_task_retries=0)
class ServerActor(_Actor):
    """An actor that holds a run's `Server`."""

    def open(self, setup: bytes, population: SharedMessage, clients: list[Any]) -> bytes:
        """Set the actor up for a run. Without client actors, it hosts the clients itself."""

        def start() -> None:
            self._drop_last_run("server")
            run_setup = _load_setup(setup, population)
            torch.set_num_threads(1)
            hosts = (
                RayHosts(clients, self.outbox) if clients else LocalHosts(run_setup, 1, self.device)
            )
            # Clients wait while teachers train, so the server may use their cores.
            self.server = Server(run_setup, hosts, self.device, self._training_threads(run_setup))

        return reply(start)

    def call(self, message: bytes) -> bytes:
        """Call a function on the `Server`. The message holds it and its further arguments."""
        function, arguments = serialisation.loads(message)
        return reply(lambda: function(self.server, *arguments))
