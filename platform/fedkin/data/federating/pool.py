"""`data.pool`: a public table without labels, in place of rows that are set aside."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedkin.core.errors import InputError
from fedkin.data.federating.federate import FederatedData
from fedkin.data.settings import Data
from fedkin.data.tabular import containers
from fedkin.data.tabular.schema import TRAVELS, Schema
from fedkin.data.tabular.sheets import SheetRequest
from fedkin.storage import files


def digest(file: Path) -> str:
    try:
        return files.digest(file.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the pool {file}: {error.strerror}.") from error


def added(federated: FederatedData, file: Path, data: Data) -> FederatedData:
    """Its rows come last. They are read as the clients' are, and have no part in the preprocessing."""
    fitted, population = federated.preprocessing, federated.population
    if (
        not fitted.columns
        or fitted.readers
        or not isinstance(stored := population.inputs.stored, torch.Tensor)
    ):
        raise InputError(
            "data.pool is for tables that fit in memory, and not for a pretrained model's text."
        )
    schema = Schema.stored(fitted.columns, {key: getattr(data, key) for key in TRAVELS})
    sheet = containers.read(
        file, SheetRequest(schema.settings, [field.name for field in schema.fields], only=True)
    )
    rows = torch.from_numpy(fitted.encode(schema.read([sheet.recoded(schema.settings)[0]])))

    def blanked(labels: np.ndarray) -> np.ndarray:
        return np.concatenate([labels, np.zeros((len(rows), *labels.shape[1:]), labels.dtype)])

    spread = rows.std(0, correction=0) if fitted.kind == "features" else None
    population = replace(
        population,
        inputs=replace(population.inputs, stored=torch.cat([stored, rows]), spread=spread),
        labels=torch.from_numpy(blanked(population.labels.numpy())),
        measured=None if population.measured is None else blanked(population.measured),
        pool=len(stored) + np.arange(len(rows)),
    )
    return replace(federated, population=population)
