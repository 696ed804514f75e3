"""Reads `data.pool`: a public table without labels, in place of rows that are set aside."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedkin.core.errors import InputError
from fedkin.data.federating.federate import FederatedData
from fedkin.data.settings import Data
from fedkin.data.tabular import containers
from fedkin.data.tabular.preprocessing import Preprocessing
from fedkin.data.tabular.schema import EXPORTED_KEYS, Schema
from fedkin.data.tabular.sheets import SheetRequest
from fedkin.storage import files


def digest(file: Path) -> str:
    """Return the hash of the pool's file."""
    try:
        return files.digest(file.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the pool {file}: {error.strerror}.") from error


def added(federated: FederatedData, file: Path, data: Data) -> FederatedData:
    """Return the federation with a table's rows appended as its pool.

    They are read as the clients' rows are, and have no part in fitting the preprocessing.

    Args:
        federated: The federation, without a pool.
        file: The table.
        data: The config's `data`.

    Raises:
        InputError: If the clients' data is not a table in memory.
    """
    preprocessing = federated.preprocessing
    stored = federated.population.inputs.stored
    if not preprocessing.columns or preprocessing.readers or not isinstance(stored, torch.Tensor):
        raise InputError(
            "data.pool is for tables that fit in memory, and not for a pretrained model's text."
        )
    return with_rows(federated, _encoded_rows(file, preprocessing, data))


def with_rows(federated: FederatedData, rows: torch.Tensor) -> FederatedData:
    """Return a federation of tables in memory, with these encoded rows appended as its pool."""
    population = federated.population
    stored = population.inputs.stored
    assert isinstance(stored, torch.Tensor)

    def with_blanks(labels: np.ndarray) -> np.ndarray:
        return np.concatenate([labels, np.zeros((len(rows), *labels.shape[1:]), labels.dtype)])

    spread = rows.std(0, correction=0) if federated.preprocessing.kind == "features" else None
    population = replace(
        population,
        inputs=replace(population.inputs, stored=torch.cat([stored, rows]), spread=spread),
        labels=torch.from_numpy(with_blanks(population.labels.numpy())),
        measured=None if population.measured is None else with_blanks(population.measured),
        pool=len(stored) + np.arange(len(rows)),
    )
    return replace(federated, population=population)


def _encoded_rows(file: Path, preprocessing: Preprocessing, data: Data) -> torch.Tensor:
    """Read the columns that the clients' tables have from a file, and encode them as theirs are."""
    schema = Schema.stored(
        preprocessing.columns, {key: getattr(data, key) for key in EXPORTED_KEYS}
    )
    names = [field.name for field in schema.fields]
    sheet = containers.read(file, SheetRequest(schema.settings, names, only=True))
    recoded = sheet.recoded(schema.settings)[0]
    return torch.from_numpy(preprocessing.encode(schema.read([recoded])))
