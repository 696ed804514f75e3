"""Which rows go to the pool, to training, to validation and to the test, and which clients come late.

What is drawn is a unit: a row, or all the rows of a group. `units` numbers them from 0, for each row.
"""

import numpy as np

from fedkin.core.errors import InputError, unknown
from fedkin.core.names import fold
from fedkin.core.seeding import rng
from fedkin.data.folders import TEST, TRAIN, VALIDATION
from fedkin.data.population import ClientRows, Part
from fedkin.data.settings import Split

OPEN, BLOCK = -1, 1024
"""Clients are worked on a block at a time, which keeps a million of them quick and small."""
NAMES: dict[Part, int] = {"train": TRAIN, "validation": VALIDATION, "test": TEST}


def pool(
    units: np.ndarray, given: np.ndarray, owners: np.ndarray | None, count: int, seed: int
) -> np.ndarray:
    """At most `count` rows, in whole units that the data does not hold out."""
    if not count:
        return np.zeros(0, np.int64)
    rank = rng(seed, "pool").permutation(units.max() + 1).argsort()
    order = rank[units].argsort(kind="stable")
    order = order[given[order] == TRAIN]
    firsts = order[-1:] if owners is None else order[np.unique(owners[order], return_index=True)[1]]
    order = order[~np.isin(units[order], units[firsts])]  # every natural client keeps one
    if count > len(order):
        raise InputError(f"split.public is {count:,}, and only {len(order):,} rows can be spared.")
    return order[:count][~np.isin(units[order[:count]], units[order[count : count + 1]])]


def commonest(strata: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Each unit's stratum."""
    found = np.zeros(units.max() + 1, strata.dtype)
    found[units] = strata
    if len(found) < len(units):
        pairs, counts = np.unique(np.stack([units, strata]), axis=1, return_counts=True)
        found[pairs[0, counts.argsort(kind="stable")]] = pairs[1, counts.argsort(kind="stable")]
    return found


def _evenly(orders: ClientRows, strata: np.ndarray) -> np.ndarray:
    """Places from 0 to 1 that spread each of a client's strata, so that every stretch of its order has its share."""
    _, kind, counts = np.unique(
        orders.owners() * np.int64(strata.max() + 1) + strata,
        return_inverse=True,
        return_counts=True,
    )
    ranks = kind.argsort(kind="stable").argsort() - (counts.cumsum() - counts)[kind]
    return (ranks + 0.5) / counts[kind]


def _folds(dealt: np.ndarray, units: int, folds: int) -> np.ndarray:
    """The fold that tests each unit, dealt in turn."""
    found, first = np.full(units, -1), np.sort(np.unique(dealt, return_index=True)[1])
    found[dealt[first]] = np.arange(len(first)) % folds
    return found


def _orders(
    hands: ClientRows, units: np.ndarray, count: int, generator: np.random.Generator
) -> ClientRows:
    """Each client's units, shuffled."""
    orders = ClientRows(units[hands.index], hands.bounds)
    if count < len(units):
        owners, own = np.divmod(np.unique(hands.owners() * np.int64(count) + orders.index), count)
        orders = ClientRows.sized(own, np.bincount(owners, minlength=len(hands)))
    for order in orders:
        generator.shuffle(order)
    return orders


def _draw(orders: ClientRows, side: np.ndarray, drawn: list[tuple[int, float]]) -> None:
    """For clients that share no unit."""
    for part, share in drawn:
        missing = np.maximum(1, np.rint(share * orders.sizes)) - orders.count(
            side[orders.index] == part
        )
        free = orders.where(side[orders.index] == OPEN)
        side[free.index[np.arange(len(free.index)) < free.spread(free.bounds[:-1] + missing)]] = (
            part
        )
    side[orders.index[side[orders.index] == OPEN]] = TRAIN


def split(
    hands: ClientRows,
    units: np.ndarray,
    given: np.ndarray,
    strata: np.ndarray,
    settings: Split,
    seed: int,
) -> dict[Part, ClientRows]:
    """The parts that the data does not give are drawn from its training units. `strata` has each unit's.

    Each gets a unit if one is left, and training always keeps one. Two clients put a shared unit on one side.
    """
    side = np.full(len(strata), OPEN, np.int8)
    side[units[given != TRAIN]] = given[given != TRAIN]
    if settings.folds and TEST in side:
        raise InputError(
            "split.folds cannot go with the data's own test rows. data.merge_test=true splits afresh."
        )
    shares = (TEST, 0 if settings.folds else settings.test), (VALIDATION, settings.validation)
    drawn = [(part, share) for part, share in shares if share and part not in side]
    orders = _orders(hands, units, len(strata), rng(seed, "split"))
    orders, tested = orders.where(side[orders.index] == OPEN), np.zeros(len(side), bool)
    if settings.folds:  # dealt in turn, one stratum after another
        dealt = orders.sorted_by(strata[orders.index]) if settings.stratify else orders
        tested = _folds(dealt.index, len(side), settings.folds) == (settings.fold or 0)
    if settings.stratify:
        blocks = orders.blocks(BLOCK)
        orders = ClientRows.joined(
            [x.sorted_by(_evenly(x, 2 * strata[x.index] + tested[x.index])) for x in blocks]
        )
    side[tested] = TEST
    spare = orders.where(
        ~tested[orders.index] | orders.spread(orders.count(~tested[orders.index]) == 0)
    )
    side[spare.index[spare.bounds[1:] - 1]] = TRAIN
    place, shared = (
        np.zeros(len(strata), np.int32),
        len(strata) < len(units) and np.bincount(orders.index).max() > 1,
    )
    for block in orders.blocks(1 if shared else BLOCK):
        _draw(block, side, drawn)
        place[block.index] = np.arange(len(block.index)) - block.spread(block.bounds[:-1])
    del orders, spare, block
    parts: dict[Part, list[ClientRows]] = {name: [] for name in NAMES}
    for block in hands.blocks(BLOCK):
        block = block.sorted_by(place[units[block.index]])
        sides = side[units[block.index]]
        for name, part in NAMES.items():
            parts[name].append(block.where(sides == part))
    return {name: ClientRows.joined(parts.pop(name)) for name in NAMES}


def newcomers(names: list[str], wanted: float | tuple[str, ...], seed: int) -> list[int]:
    if isinstance(wanted, tuple):
        place = {fold(name): place for place, name in enumerate(names)} | {
            name: i for i, name in enumerate(names)
        }
        for name in wanted:
            if fold(name) not in place:
                raise unknown("client in split.newcomers", name, names)
        chosen = sorted({place.get(name, place[fold(name)]) for name in wanted})
    else:
        count = int(wanted) if wanted >= 1 or not wanted else max(1, round(wanted * len(names)))
        chosen = sorted(rng(seed, "newcomers").permutation(len(names))[:count].tolist())
    if len(chosen) == len(names):
        raise InputError(
            f"split.newcomers would hold out all {len(names)} clients, leaving none to train."
        )
    return chosen
