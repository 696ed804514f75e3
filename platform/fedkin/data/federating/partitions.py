"""Ways to deal rows to generated clients. Each gives, for every client, positions in `labels`."""

import heapq
from collections.abc import Callable

import numpy as np

from fedkin.core.errors import InputError
from fedkin.data.population import ClientRows
from fedkin.data.settings import Partition


def largest_remainder(shares: np.ndarray, total: int) -> np.ndarray:
    exact = shares / shares.sum() * total
    counts = exact.astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts


def _dirichlet(rng: np.random.Generator, alpha: float, allowed: np.ndarray) -> np.ndarray:
    """Drawn in log space, where a tiny α cannot make every share zero."""
    logs = (
        np.log(rng.gamma(alpha + 1, size=len(allowed)))
        + np.log1p(-rng.random(len(allowed))) / alpha
    )
    logs[~allowed] = -np.inf
    return np.exp(logs - logs.max())


def _require_rows(rows: int, settings: Partition, each: int) -> None:
    if rows < settings.clients * each:
        lower = "partition.clients" + (" or partition.min_size" if each > 1 else "")
        raise InputError(
            f"{rows:,} rows cannot give {settings.clients:,} clients {each} or more each. Lower {lower}."
        )


def _by_counts(labels: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> ClientRows:
    """`counts` is [classes, clients], over the classes in sorted order."""
    owner = np.empty(len(labels), np.int64)
    for label, row in zip(np.unique(labels), counts):
        owner[rng.permutation(np.flatnonzero(labels == label))] = np.repeat(
            np.arange(len(row)), row
        )
    return by_owner(owner, counts.shape[1])


def by_owner(owner: np.ndarray, clients: int) -> ClientRows:
    return ClientRows.sized(np.argsort(owner, kind="stable"), np.bincount(owner, minlength=clients))


def iid(labels: np.ndarray, settings: Partition, rng: np.random.Generator) -> ClientRows:
    _require_rows(len(labels), settings, 1)
    each, more = divmod(len(labels), settings.clients)
    return ClientRows.sized(
        rng.permutation(len(labels)), each + (np.arange(settings.clients) < more)
    )


def dirichlet(
    labels: np.ndarray, settings: Partition, rng: np.random.Generator, notices: list[str]
) -> ClientRows:
    _require_rows(len(labels), settings, settings.min_size)
    sizes, rows = np.zeros(settings.clients, np.int64), []
    for total in np.unique(labels, return_counts=True)[1]:
        allowed = (sizes < len(labels) / settings.clients) | (not settings.balance)
        rows.append(largest_remainder(_dirichlet(rng, settings.alpha or 0.1, allowed), total))
        sizes += rows[-1]
    counts, moved = np.stack(rows), 0
    largest = [(-int(size), client) for client, size in enumerate(sizes)]
    heapq.heapify(largest)
    for client in np.flatnonzero(sizes < settings.min_size):
        for _ in range(settings.min_size - sizes[client]):
            size, donor = largest[0]
            label = counts[:, donor].argmax()
            counts[label, donor] -= 1
            counts[label, client] += 1
            heapq.heapreplace(largest, (size + 1, donor))
            moved += 1
    if moved:
        notices.append(
            f"{moved} row(s) were moved from the largest clients so that each has {settings.min_size}."
        )
    return _by_counts(labels, counts, rng)


def pathological(labels: np.ndarray, settings: Partition, rng: np.random.Generator) -> ClientRows:
    totals, k = np.unique(labels, return_counts=True)[1], settings.classes
    if k > len(totals) or settings.clients * k < len(totals):
        raise InputError(
            f"{settings.clients} clients with {k} classes each cannot share out {len(totals)} classes."
            " Change partition.clients or partition.classes."
        )
    _require_rows(len(labels), settings, k)
    order, places = rng.permutation(len(totals)), np.arange(settings.clients * k)
    holds = np.zeros((len(totals), settings.clients))
    holds[order[places % len(totals)], places // k] = 1
    if (short := totals < holds.sum(1)).any():
        rows, holders = totals[short][0], int(holds.sum(1)[short][0])
        raise InputError(
            f"A class has {rows} rows for {holders} holders. Lower partition.clients or partition.classes."
        )
    return _by_counts(labels, np.stack(list(map(largest_remainder, holds, totals))), rng)


def quantity(labels: np.ndarray, settings: Partition, rng: np.random.Generator) -> ClientRows:
    _require_rows(len(labels), settings, settings.min_size)
    shares = _dirichlet(rng, settings.alpha or 1.0, np.ones(settings.clients, bool))
    sizes = settings.min_size + largest_remainder(
        shares, len(labels) - settings.clients * settings.min_size
    )
    return ClientRows.sized(rng.permutation(len(labels)), sizes)


def groups(labels: np.ndarray, settings: Partition, rng: np.random.Generator) -> ClientRows:
    """Client i is in group i mod K. Rotation groups are dealt iid, and their images are turned afterwards."""
    count, classes = settings.groups, np.unique(labels)
    most = min(settings.clients, 4 if settings.by == "rotation" else len(classes))
    if count > most:
        raise InputError(
            f"partition.groups is {count}, and these clients and data allow at most {most} by {settings.by}."
        )
    if settings.by == "rotation":
        return iid(labels, settings, rng)
    hands = [labels[:0]] * settings.clients
    for group, own in enumerate(np.array_split(rng.permutation(classes), count)):
        rows, members = (
            rng.permutation(np.flatnonzero(np.isin(labels, own))),
            len(hands[group::count]),
        )
        if len(rows) < members:
            raise InputError(
                f"Group {group} has {len(rows)} rows for {members} clients. Lower partition.clients."
            )
        hands[group::count] = np.array_split(rows, members)
    return ClientRows.of(hands)


GENERATED: dict[str, Callable[[np.ndarray, Partition, np.random.Generator], ClientRows]] = {
    "iid": iid,
    "pathological": pathological,
    "quantity": quantity,
    "groups": groups,
}


def deal(
    labels: np.ndarray, settings: Partition, rng: np.random.Generator, notices: list[str]
) -> ClientRows:
    if settings.kind == "dirichlet":
        return dirichlet(labels, settings, rng, notices)
    return GENERATED[str(settings.kind)](labels, settings, rng)
