"""Which rows go to the pool, to training, to validation and to the test, and which clients come late.

What is drawn is a unit: a row, or all the rows of a group. `units` numbers them from 0, for each row.
"""

import numpy as np

from fedkin.core.errors import InputError, unknown
from fedkin.core.names import fold
from fedkin.core.seeding import rng
from fedkin.data.folders import TEST, TRAIN, VALIDATION
from fedkin.data.partitions import Hands
from fedkin.data.population import Part, Shares
from fedkin.data.settings import Split

OPEN = -1
NAMES: dict[Part, int] = {"train": TRAIN, "validation": VALIDATION, "test": TEST}


def pool(units: np.ndarray, given: np.ndarray, owners: np.ndarray | None, count: int, seed: int) -> np.ndarray:
    """At most `count` rows, in whole units that the data does not hold out."""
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


def _stratified(order: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Each stratum spread evenly, so that every stretch of the order has its share."""
    place = np.zeros(len(order))
    for stratum in np.unique(strata):
        own = strata == stratum
        place[own] = (np.arange(own.sum()) + 0.5) / own.sum()
    return order[place.argsort(kind="stable")]


def _folds(orders: list[np.ndarray], units: int, folds: int) -> np.ndarray:
    """The fold that tests each unit, dealt in turn."""
    dealt, found = np.concatenate(orders), np.full(units, -1)
    first = np.sort(np.unique(dealt, return_index=True)[1])
    found[dealt[first]] = np.arange(len(first)) % folds
    return found


def split(
    hands: Hands, units: np.ndarray, given: np.ndarray, strata: np.ndarray, settings: Split, seed: int
) -> dict[Part, Shares]:
    """The parts that the data does not give are drawn from its training units. `strata` has each unit's.

    Each gets a unit if one is left, and training always keeps one. Two clients put a shared unit on one side.
    """
    generator, grouped = rng(seed, "split"), len(strata) < len(units)
    side = np.full(len(strata), OPEN)
    side[units[given != TRAIN]] = given[given != TRAIN]
    if settings.folds and TEST in side:
        raise InputError("split.folds cannot go with the data's own test rows. data.merge_test=true splits afresh.")
    shares = (TEST, 0 if settings.folds else settings.test), (VALIDATION, settings.validation)
    drawn = [(part, share) for part, share in shares if share and part not in side]
    orders = [generator.permutation(np.unique(units[hand]) if grouped else units[hand]) for hand in hands]
    orders = [order[side[order] == OPEN] for order in orders]
    tested = np.zeros(len(side), bool)
    if settings.folds:  # dealt in turn, one stratum after another
        dealt = [order[strata[order].argsort(kind="stable")] for order in orders] if settings.stratify else orders
        tested = _folds(dealt, len(side), settings.folds) == (settings.fold or 0)
    if settings.stratify:
        orders = [_stratified(order, 2 * strata[order] + tested[order]) for order in orders]
    side[tested] = TEST
    side[[order[~tested[order] | tested[order].all()][-1] for order in orders]] = TRAIN
    place = np.zeros(len(strata), np.int64)
    for order in orders:
        for part, share in drawn:
            missing = max(1, round(share * len(order))) - np.count_nonzero(side[order] == part)
            side[order[side[order] == OPEN][: max(missing, 0)]] = part
        side[order[side[order] == OPEN]], place[order] = TRAIN, np.arange(len(order))
    hands = [hand[place[units[hand]].argsort(kind="stable")] for hand in hands]
    return {name: Shares.of([hand[side[units[hand]] == part] for hand in hands]) for name, part in NAMES.items()}


def newcomers(names: list[str], wanted: float | tuple[str, ...], seed: int) -> list[int]:
    if isinstance(wanted, tuple):
        place = {fold(name): place for place, name in enumerate(names)} | {name: i for i, name in enumerate(names)}
        for name in wanted:
            if fold(name) not in place:
                raise unknown("client in split.newcomers", name, names)
        chosen = sorted({place.get(name, place[fold(name)]) for name in wanted})
    else:
        count = int(wanted) if wanted >= 1 or not wanted else max(1, round(wanted * len(names)))
        chosen = sorted(rng(seed, "newcomers").permutation(len(names))[:count].tolist())
    if len(chosen) == len(names):
        raise InputError(f"split.newcomers would hold out all {len(names)} clients, leaving none to train.")
    return chosen
