"""Each client's device: seconds for a row that it trains on, and Mbit/s down and up."""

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
from fedkin.data.tabular.sheets import SheetRequest
from fedkin.storage import mirror, stores

BUILT_IN = ("uniform", "phones")
COLUMNS, CLIENT = ("seconds_per_row", "mbps_down", "mbps_up"), "client"


def of(devices: str, names: Sequence[str], seed: int) -> np.ndarray:
    """[clients, 3]"""
    if devices == "uniform":
        return np.tile([0.005, 300.0, 300.0], (len(names), 1))
    if devices == "phones":  # FedScale's form for the processor; the links are our own
        return np.array([0.005 * np.e, 10.0, 3.0]) * rng(seed, "devices").lognormal(
            0, 0.6, (len(names), 3)
        )
    if not (path := mirror.local(stores.place(devices))).is_file():
        raise InputError(
            f"{unknown('time.devices', Path(devices).name, BUILT_IN)} Nor is there a file {devices}."
        )
    sheet = containers.read(path, SheetRequest(Data(), COLUMNS))
    columns = Schema([Field(name, "number") for name in COLUMNS], Data()).read([sheet])
    for column in columns:
        sheet.refuse(sheet.column(column.name), ~(column.values > 0), "must be a number above 0.")
    table = np.stack([column.values for column in columns], 1)
    if CLIENT not in sheet.columns:
        if others := [cells.name for key, cells in sheet.columns.items() if key not in COLUMNS]:
            raise InputError(
                f"{path.name} has a column {others[0]!r}. If it names clients, call it `client`; else remove it."
            )
        return table[
            rng(seed, "devices").permutation(max(len(names), len(table)))[: len(names)] % len(table)
        ]
    texts, codes = sheet.column(CLIENT).spellings
    rows = {fold(texts[code]): row for row, code in enumerate(codes)}
    if len(rows) < len(codes):
        raise InputError(f"{path.name} has two rows for one client.")
    if absent := [name for name in names if fold(name) not in rows]:
        raise InputError(f"{path.name} has no row for the client {absent[0]!r}.")
    return table[[rows[fold(name)] for name in names]]
