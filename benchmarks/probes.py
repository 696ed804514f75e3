"""Methods that measure their own run, for scale.py."""

import time
from dataclasses import dataclass

import psutil

from fedkin.methods.ditto import Ditto
from fedkin.methods.fedavg import FedAvg
from fedkin_actors import serialisation


@dataclass(frozen=True)
class ServerCost(FedAvg):
    """FedAvg without the training, which logs the server's own processor time and the bytes that reach it."""

    def round(self, fed, shared):
        loads, received = serialisation.loads, []
        serialisation.loads = lambda message: received.append(len(message)) or loads(message)
        began = time.process_time()
        try:
            return FedAvg.round(self, fed, shared)
        finally:
            serialisation.loads = loads
            fed.log(server_seconds=time.process_time() - began, server_bytes=sum(received))

    def update(self, client, shared):
        client.send(shared)


@dataclass(frozen=True)
class Memory(Ditto):
    """Ditto, which logs the resident memory of the server and the client actors every 50 rounds."""

    def round(self, fed, shared):
        if fed.round % 50 == 0:
            actors = [p for p in psutil.Process().parent().children() if "Actor" in " ".join(p.cmdline())]
            fed.log(resident=sum(actor.memory_info().rss for actor in actors))
        return Ditto.round(self, fed, shared)
