"""One run's actors, in the room that Ray has granted them."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedkin.core.errors import WorkerLost
from fedkin.runtime.outcome import RunOutcome
from fedkin.runtime.run_handle import RunHandle
from fedkin.runtime.server import Progress, Server
from fedkin.user_code.opened_files import Digests
from fedkin_actors import serialisation
from fedkin_actors.actors import ClientActor, ServerActor
from fedkin_actors.capacity import Demand
from fedkin_actors.replies import fetch, gather
from fedkin_actors.reservation import Place, Reservation

POLL_SECONDS = 0.2
MAX_SERVER_THREADS = 4


class ActorGroup:
    """A server actor and its client actors, which serve one run after another.

    Args:
        demand: What each actor takes.
        reservation: The room that has been asked for them.
        stop: When this is set, any wait for the actors raises `KeyboardInterrupt`.
    """

    def __init__(self, demand: Demand, reservation: Reservation, stop: threading.Event) -> None:
        self.demand = demand
        self.reservation = reservation
        self.hosts = 0
        """The number of hosts of clients that have been started."""
        self._stop = stop
        self._clients: list[Any] = []
        self._server: Any = None

    def resize(self, hosts: int) -> None:
        """Ask for the room of so many client actors, and end any beyond that number."""
        while len(self._clients) > hosts:
            ray.kill(self._clients.pop())
        self.hosts = min(self.hosts, hosts)
        self.reservation.ask_for(hosts)

    def start(self) -> list[Any]:
        """Start an actor in each granted place that has none yet, and return the new actors."""
        places = self.reservation.places()
        new = []
        if not self.demand.clients_in_server:
            new = [self._start_client(place) for place in places[len(self._clients) :]]
            self._clients += new
        if self._server is None:
            self._server = self._start_server(places[0])
            new.append(self._server)
        self.hosts = len(places)
        return new

    def inspect(self, function: Callable[[Any], Any], timeout: float) -> list[Any]:
        """Return what a function gives in each actor, whatever release of fedkin that runs.

        Raises:
            WorkerLost: If the actors have not started after `timeout` seconds.
        """
        calls = [actor.__ray_call__.remote(function) for actor in (*self._clients, self._server)]
        self._wait_until_done(calls, timeout)
        return gather(calls)

    def gpu_problems(self, actors: list[Any], timeout: float) -> list[str]:
        """Return what keeps any of some actors from using its GPU. `timeout` is as above."""
        questions = [actor.gpu_problem.remote() for actor in actors]
        return [problem for problem in self._wait_for(questions, timeout) if problem]

    def open(self, setup: bytes, population: Any) -> RunHandle:
        """Set the actors up for a run, and return a stand-in for its `Server`.

        Args:
            setup: Its environment variables and its serialised `RunSetup`, without the population.
            population: A reference to the population in Ray's object store.
        """
        stored_setup = ray.put(setup)
        calls = [client.open.remote(stored_setup, population) for client in self._clients]
        calls.append(self._server.open.remote(stored_setup, population, self._clients))
        self._wait_for(calls)
        return _RemoteServer(self._call)

    def compute(self, function: Callable[[str, Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """Yield `function(device, item)` for each item, as the hosts' actors compute it in turn."""
        actors = self._clients or [self._server]
        stored_function = ray.put(serialisation.dumps(function))
        remaining = iter(items)
        while turn := list(islice(remaining, len(actors))):
            calls = [
                actor.compute.remote(stored_function, serialisation.dumps(item))
                for actor, item in zip(actors, turn)
            ]
            yield from self._wait_for(calls)

    def close(self) -> None:
        """End the actors, and give their resources back."""
        for actor in (self._server, *self._clients):
            if actor:
                ray.kill(actor)
        self.reservation.close()

    def _start_client(self, place: Place) -> Any:
        actor = ClientActor.options(  # type: ignore[attr-defined]
            num_cpus=self.demand.cpus,
            num_gpus=self.demand.gpus,
            scheduling_strategy=place,
        )
        return actor.remote(self.demand.cpus, self.demand.gpus)

    def _start_server(self, first_place: Place) -> Any:
        gpus = self.demand.gpus if self.demand.clients_in_server else self.demand.server_gpus
        actor = ServerActor.options(  # type: ignore[attr-defined]
            num_cpus=0,
            num_gpus=gpus,
            scheduling_strategy=self._place_of_server(first_place),
        )
        threads = min(MAX_SERVER_THREADS, self.demand.actors)
        return actor.remote(threads, gpus)

    def _place_of_server(self, first_place: Place) -> Any:
        if self.demand.server_gpus:
            return self.reservation.place_of_servers_gpu()
        if self.demand.server_trains or self.demand.clients_in_server:
            return first_place
        # The driver's node is the least likely to vanish.
        return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(server, *arguments)`, as called in the server actor."""
        call = self._server.call.remote(serialisation.dumps((function, arguments)))
        return self._wait_for([call])[0]

    def _wait_for(self, calls: list[Any], timeout: float = math.inf) -> list[Any]:
        """Return the results of some calls, and heed `stop` and the timeout meanwhile."""
        self._wait_until_done(calls, timeout)
        return fetch(calls)

    def _wait_until_done(self, calls: list[Any], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        pending = calls
        while True:
            _, pending = ray.wait(pending, num_returns=len(pending), timeout=POLL_SECONDS)
            if not pending:
                return
            if self._stop.is_set():
                raise KeyboardInterrupt
            if time.monotonic() > deadline:
                raise WorkerLost("The actors did not start in time.")


class _RemoteServer:
    """The `RunHandle` of a `Server` that lives in the server actor."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def begin(self) -> None:
        self._call(Server.begin)

    def advance(self, last: int, seconds: float) -> Progress:
        return self._call(Server.advance, last, seconds)

    def conclude(self) -> RunOutcome:
        return self._call(Server.conclude)

    def files_read(self) -> Digests:
        return self._call(Server.files_read)

    def predictors(self, host: int) -> tuple[bytes, list[int]] | None:
        return self._call(Server.predictors, host)

    def snapshot(self) -> tuple[int, bytes, list[int]]:
        return self._call(Server.snapshot)

    def restore(self, round: int, pack: bytes) -> None:
        self._call(Server.restore, round, pack)

    def dump_clients(self, clients: list[int]) -> tuple[bytes, list[int]]:
        return self._call(Server.dump_clients, clients)

    def load_clients(self, pack: bytes, clients: list[int]) -> None:
        self._call(Server.load_clients, pack, clients)
