"""Which host serves which client."""

import heapq
from collections.abc import Iterable

import numpy as np


class Placement:
    """A client without state goes to the least loaded host of each call. Once it has state, it stays where that is."""

    def __init__(self, hosts: int, clients: int) -> None:
        self.hosts = hosts
        self.one_each = hosts == clients
        self.homes: dict[int, int] = {}

    def deal(self, clients: Iterable[int], sizes: np.ndarray) -> dict[int, list[int]]:
        hands: dict[int, list[int]] = {}
        loads, free = [0] * self.hosts, []
        for client in clients:
            host = max(client, 0) if self.one_each else self.homes.get(client)
            if host is None:
                free.append(client)
            else:
                hands.setdefault(host, []).append(client)
                loads[host] += int(sizes[client])
        queue = sorted(zip(loads, range(self.hosts)))
        for client in sorted(free, key=lambda client: -sizes[client]):
            load, host = queue[0]
            hands.setdefault(host, []).append(client)
            heapq.heapreplace(queue, (load + int(sizes[client]), host))
        return dict(sorted(hands.items()))

    def settle(self, hands: dict[int, list[int]], stateful: Iterable[int]) -> None:
        if new := set(stateful) - self.homes.keys():
            self.homes |= {
                client: host for host, hand in hands.items() for client in hand if client in new
            }
