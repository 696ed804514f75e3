"""Decides which host serves which client."""

import heapq
from collections.abc import Iterable

import numpy as np


class Placement:
    """Places a client without state on the least loaded host, and one with state where that is.

    Attributes:
        homes: The host of each client that has state.
    """

    def __init__(self, hosts: int, clients: int) -> None:
        self._hosts = hosts
        self._one_host_each = hosts == clients
        self.homes: dict[int, int] = {}

    def deal(self, clients: Iterable[int], sizes: np.ndarray) -> dict[int, list[int]]:
        """Share some clients among the hosts.

        Args:
            clients: The ids of the clients of one call.
            sizes: The number of training rows of every client, which stands for its load.

        Returns:
            The clients of each host that has any, in the order of the hosts.
        """
        by_host: dict[int, list[int]] = {}
        loads = [0] * self._hosts
        homeless = []
        for client in clients:
            # The central trainer has a negative id.
            host = max(client, 0) if self._one_host_each else self.homes.get(client)
            if host is None:
                homeless.append(client)
            else:
                by_host.setdefault(host, []).append(client)
                loads[host] += int(sizes[client])

        least_loaded = sorted(zip(loads, range(self._hosts)))
        for client in sorted(homeless, key=lambda client: -sizes[client]):
            load, host = least_loaded[0]
            by_host.setdefault(host, []).append(client)
            heapq.heapreplace(least_loaded, (load + int(sizes[client]), host))
        return dict(sorted(by_host.items()))

    def settle(self, by_host: dict[int, list[int]], stateful: Iterable[int]) -> None:
        """Make each client that now has state for the first time stay on its host in `by_host`."""
        newly_stateful = set(stateful) - self.homes.keys()
        if not newly_stateful:
            return
        for host, clients in by_host.items():
            self.homes |= {client: host for client in clients if client in newly_stateful}
