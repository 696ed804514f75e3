"""Which rows go to the pool, to training, to validation and to the test, and who comes late.

What is drawn is a unit: a row, or all the rows of a group. `units` has each row's unit, numbered
from 0. `preset_parts` has each row's part in the data's own split, which is `TRAIN` if it has none.
"""

import numpy as np

from fedkin.core.errors import InputError, unknown
from fedkin.core.names import fold
from fedkin.core.seeding import rng
from fedkin.data.folders import TEST, TRAIN, VALIDATION
from fedkin.data.population import ClientRows, Part
from fedkin.data.settings import Split

OPEN = -1
"""The part of a unit that has not been given one yet."""
BLOCK = 1024
"""Clients are worked on a block at a time, which keeps a million of them quick and small."""
NAMES: dict[Part, int] = {"train": TRAIN, "validation": VALIDATION, "test": TEST}


def pool(
    units: np.ndarray, preset_parts: np.ndarray, owners: np.ndarray | None, count: int, seed: int
) -> np.ndarray:
    """Draw the rows of the public pool, in whole units that the data does not hold out.

    Args:
        units: Each row's unit.
        preset_parts: Each row's part in the data's own split.
        owners: Each row's client, if the partition is natural. Every such client keeps a unit.
        count: The most rows to draw.
        seed: The seed of the draw.

    Raises:
        InputError: If fewer than `count` rows can be spared.
    """
    if not count:
        return np.zeros(0, np.int64)
    rank_of_unit = rng(seed, "pool").permutation(units.max() + 1).argsort()
    rows = rank_of_unit[units].argsort(kind="stable")
    rows = rows[preset_parts[rows] == TRAIN]
    if owners is None:
        reserved = rows[-1:]
    else:
        _, first_of_owner = np.unique(owners[rows], return_index=True)
        reserved = rows[first_of_owner]
    rows = rows[~np.isin(units[rows], units[reserved])]
    if count > len(rows):
        raise InputError(f"split.public is {count:,}, and only {len(rows):,} rows can be spared.")
    drawn = rows[:count]
    cut_unit = units[rows[count : count + 1]]  # the count may end in the middle of this one
    return drawn[~np.isin(units[drawn], cut_unit)]


def commonest(strata: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return each unit's stratum, which is the commonest among its rows' `strata`."""
    unit_strata = np.zeros(units.max() + 1, strata.dtype)
    unit_strata[units] = strata
    if len(unit_strata) < len(units):
        pairs, counts = np.unique(np.stack([units, strata]), axis=1, return_counts=True)
        # The commonest pair of each unit is written last, and so stays.
        order = counts.argsort(kind="stable")
        unit_strata[pairs[0, order]] = pairs[1, order]
    return unit_strata


def split(
    client_rows: ClientRows,
    units: np.ndarray,
    preset_parts: np.ndarray,
    strata: np.ndarray,
    settings: Split,
    seed: int,
) -> dict[Part, ClientRows]:
    """Split each client's rows into training, validation and test.

    The parts that the data does not give are drawn from its training units. Each gets a unit if one
    is left, and training always keeps one. Two clients that share a unit put it in the same part.

    Args:
        client_rows: Each client's rows.
        units: Each row's unit.
        preset_parts: Each row's part in the data's own split.
        strata: Each unit's stratum.
        settings: The config's `split`.
        seed: The seed of the draws.

    Returns:
        Each client's rows in each part.

    Raises:
        InputError: If folds are asked for, and the data has its own test rows.
    """
    part_of_unit = np.full(len(strata), OPEN, np.int8)
    part_of_unit[units[preset_parts != TRAIN]] = preset_parts[preset_parts != TRAIN]
    if settings.folds and TEST in part_of_unit:
        raise InputError(
            "split.folds cannot go with the data's own test rows."
            " data.merge_test=true splits afresh."
        )
    rank_of_unit = _assign_parts(client_rows, units, strata, part_of_unit, settings, seed)

    blocks: dict[Part, list[ClientRows]] = {name: [] for name in NAMES}
    for block in client_rows.blocks(BLOCK):
        block = block.sorted_by(rank_of_unit[units[block.index]])
        parts = part_of_unit[units[block.index]]
        for name, part in NAMES.items():
            blocks[name].append(block.where(parts == part))
    return {name: ClientRows.joined(blocks.pop(name)) for name in NAMES}


def _assign_parts(
    client_rows: ClientRows,
    units: np.ndarray,
    strata: np.ndarray,
    part_of_unit: np.ndarray,
    settings: Split,
    seed: int,
) -> np.ndarray:
    """Give every open unit a part, in place. Return each unit's rank in its client's order."""
    shares = {TEST: 0 if settings.folds else settings.test, VALIDATION: settings.validation}
    to_draw = {part: share for part, share in shares.items() if share and part not in part_of_unit}

    # Each client's open units are put in a random order, from whose front the parts are drawn.
    orders = _shuffled_units(client_rows, units, len(strata), rng(seed, "split"))
    orders = orders.where(part_of_unit[orders.index] == OPEN)
    in_test_fold = np.zeros(len(strata), bool)
    if settings.folds:  # dealt in turn, one stratum after another
        sequence = orders.sorted_by(strata[orders.index]) if settings.stratify else orders
        in_test_fold = _folds(sequence.index, len(strata), settings.folds) == (settings.fold or 0)
    if settings.stratify:
        orders = ClientRows.joined(
            [_stratified(block, strata, in_test_fold) for block in orders.blocks(BLOCK)]
        )
    part_of_unit[in_test_fold] = TEST
    part_of_unit[_reserved_for_training(orders, in_test_fold)] = TRAIN

    # Clients that share a unit take turns, so that each finds where the others have put it.
    share_units = len(strata) < len(units) and np.bincount(orders.index).max() > 1
    rank_of_unit = np.zeros(len(strata), np.int32)
    for block in orders.blocks(1 if share_units else BLOCK):
        _draw(block, part_of_unit, to_draw)
        rank_of_unit[block.index] = np.arange(len(block.index)) - block.spread(block.bounds[:-1])
    return rank_of_unit


def _shuffled_units(
    client_rows: ClientRows, units: np.ndarray, count: int, generator: np.random.Generator
) -> ClientRows:
    """Return each client's distinct units in a random order. There are `count` units in all."""
    orders = ClientRows(units[client_rows.index], client_rows.bounds)
    if count < len(units):
        pairs = np.unique(client_rows.owners() * np.int64(count) + orders.index)
        owners, distinct = np.divmod(pairs, count)
        orders = ClientRows.sized(distinct, np.bincount(owners, minlength=len(client_rows)))
    for order in orders:
        generator.shuffle(order)
    return orders


def _folds(sequence: np.ndarray, count: int, folds: int) -> np.ndarray:
    """Return the fold that tests each of `count` units, dealt in turn along a sequence of them."""
    _, first = np.unique(sequence, return_index=True)
    fold_of_unit = np.full(count, -1)
    fold_of_unit[sequence[np.sort(first)]] = np.arange(len(first)) % folds
    return fold_of_unit


def _stratified(orders: ClientRows, strata: np.ndarray, in_test_fold: np.ndarray) -> ClientRows:
    """Spread each stratum along its client's order, so that every stretch has its share of it.

    The units of the test fold count as strata of their own.
    """
    kinds = 2 * strata[orders.index] + in_test_fold[orders.index]
    keys = orders.owners() * np.int64(kinds.max() + 1) + kinds
    _, cell, counts = np.unique(keys, return_inverse=True, return_counts=True)
    cell_starts = counts.cumsum() - counts
    rank_in_cell = cell.argsort(kind="stable").argsort() - cell_starts[cell]
    return orders.sorted_by((rank_in_cell + 0.5) / counts[cell])


def _reserved_for_training(orders: ClientRows, in_test_fold: np.ndarray) -> np.ndarray:
    """Return each client's last unit outside the test fold, or its very last if it has none."""
    is_outside = ~in_test_fold[orders.index]
    has_none_outside = orders.count(is_outside) == 0
    candidates = orders.where(is_outside | orders.spread(has_none_outside))
    return candidates.index[candidates.bounds[1:] - 1]


def _draw(orders: ClientRows, part_of_unit: np.ndarray, shares: dict[int, float]) -> None:
    """Fill each part from the front of the orders, in place, and leave the rest to training.

    The clients of `orders` must share no unit.
    """
    for part, share in shares.items():
        wanted = np.maximum(1, np.rint(share * orders.sizes))
        missing = wanted - orders.count(part_of_unit[orders.index] == part)
        free = orders.where(part_of_unit[orders.index] == OPEN)
        is_drawn = np.arange(len(free.index)) < free.spread(free.bounds[:-1] + missing)
        part_of_unit[free.index[is_drawn]] = part
    part_of_unit[orders.index[part_of_unit[orders.index] == OPEN]] = TRAIN


def newcomers(names: list[str], wanted: float | tuple[str, ...], seed: int) -> list[int]:
    """Return, in order, the ids of the clients that are held out of training.

    Args:
        names: All clients' names.
        wanted: The newcomers' names, or their number, or below 1 their share of the clients.
        seed: The seed of the draw.

    Raises:
        InputError: If a name is unknown, or no client would be left to train.
    """
    if isinstance(wanted, tuple):
        chosen = sorted(_ids_of(wanted, names))
    else:
        count = max(1, round(wanted * len(names))) if 0 < wanted < 1 else int(wanted)
        chosen = sorted(rng(seed, "newcomers").permutation(len(names))[:count].tolist())
    if len(chosen) == len(names):
        raise InputError(
            f"split.newcomers would hold out all {len(names)} clients, leaving none to train."
        )
    return chosen


def _ids_of(wanted: tuple[str, ...], names: list[str]) -> set[int]:
    """Find clients by their names. An exact match comes before another spelling of the name."""
    ids = {fold(name): client for client, name in enumerate(names)}
    ids |= {name: client for client, name in enumerate(names)}
    for name in wanted:
        if fold(name) not in ids:
            raise unknown("client in split.newcomers", name, names)
    return {ids.get(name, ids[fold(name)]) for name in wanted}
