"""The speed of each client's device: seconds for a row of training, and Mbit/s down and up."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedkin.core.errors import InputError, unknown
from fedkin.core.names import fold
from fedkin.core.seeding import rng
from fedkin.data.settings import Data
from fedkin.data.tabular import containers
from fedkin.data.tabular.columns import Field
from fedkin.data.tabular.schema import Schema
from fedkin.data.tabular.sheets import Sheet, SheetRequest
from fedkin.storage import mirror, stores

BUILT_IN = ("uniform", "phones")
COLUMNS = ("seconds_per_row", "mbps_down", "mbps_up")
CLIENT = "client"
"""The column of a table of profiles that names the clients, if it has one."""

UNIFORM = (0.005, 300.0, 300.0)
MEDIAN_PHONE = (0.005 * np.e, 10.0, 3.0)
"""The processor's speed has FedScale's log-normal form. The speeds of the links are fedkin's."""
PHONE_SPREAD = 0.6


def of(devices: str, names: Sequence[str], seed: int) -> np.ndarray:
    """Return a profile for each client.

    Args:
        devices: The config's `time.devices`, which is one of `BUILT_IN` or the path of a table.
        names: The names of the clients.
        seed: The run's seed.

    Returns:
        The values of `COLUMNS` for each client, [clients, 3].

    Raises:
        InputError: If the table is missing, or does not give each client one valid profile.
    """
    if devices == "uniform":
        return np.tile(UNIFORM, (len(names), 1))
    if devices == "phones":
        factors = rng(seed, "devices").lognormal(0, PHONE_SPREAD, (len(names), len(COLUMNS)))
        return np.array(MEDIAN_PHONE) * factors

    path = mirror.local(stores.place(devices))
    if not path.is_file():
        error = unknown("time.devices", Path(devices).name, BUILT_IN)
        raise InputError(f"{error} Nor is there a file {devices}.")
    sheet = containers.read(path, SheetRequest(Data(), COLUMNS))
    table = _read_profiles(sheet)
    if CLIENT in sheet.columns:
        return table[_rows_by_name(sheet, names, path.name)]
    _refuse_other_columns(sheet, path.name)
    shuffled = rng(seed, "devices").permutation(max(len(names), len(table)))
    return table[shuffled[: len(names)] % len(table)]


def _read_profiles(sheet: Sheet) -> np.ndarray:
    columns = Schema([Field(name, "number") for name in COLUMNS], Data()).read([sheet])
    for column in columns:
        sheet.refuse(sheet.column(column.name), ~(column.values > 0), "must be a number above 0.")
    return np.stack([column.values for column in columns], 1)


def _refuse_other_columns(sheet: Sheet, file_name: str) -> None:
    """Refuse a column that may be meant to name the clients, since profiles are dealt at random."""
    for key, cells in sheet.columns.items():
        if key not in COLUMNS:
            raise InputError(
                f"{file_name} has a column {cells.name!r}."
                " If it names clients, call it `client`; else remove it."
            )


def _rows_by_name(sheet: Sheet, names: Sequence[str], file_name: str) -> list[int]:
    """Return the row of the table that belongs to each client."""
    texts, codes = sheet.column(CLIENT).spellings
    rows = {fold(texts[code]): row for row, code in enumerate(codes)}
    if len(rows) < len(codes):
        raise InputError(f"{file_name} has two rows for one client.")
    for name in names:
        if fold(name) not in rows:
            raise InputError(f"{file_name} has no row for the client {name!r}.")
    return [rows[fold(name)] for name in names]
