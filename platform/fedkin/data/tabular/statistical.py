"""The files of SPSS, Stata and SAS. Values that such a file declares as missing are missing."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedkin.core.errors import InputError
from fedkin.data import file_types
from fedkin.data.tabular.sheets import Sheet, SheetRequest
from fedkin.storage import memory

READERS = {
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".dta": "read_dta",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
"""The function of pyreadstat that reads each kind."""
XPORT_RECORD = 80


def read(path: Path, request: SheetRequest) -> Sheet:
    if (
        kind := file_types.identify(path)
    ) != "text":  # These formats have no signature that `identify` knows.
        raise InputError(f"{path} is {kind}, not a file of SPSS, Stata or SAS as its name says.")
    if (
        path.suffix.lower() == ".xpt" and path.stat().st_size % XPORT_RECORD
    ):  # It does not state its number of rows.
        raise InputError(f"{path} is cut short: it ends in the middle of a record.")
    description = _opened(path, metadataonly=True)[1]
    header = description.column_names
    names = [header[place] for place in request.chosen(header, path.name)]
    size = 8 * (description.number_rows or 0) * len(names)
    memory.require(size, f"The rows of {path}", "Name columns in data.drop, or cut it.")
    frame, description = _opened(path, usecols=names)
    arrays = [
        _values(frame[name], description.variable_value_labels.get(name, {})) for name in names
    ]
    return request.sheet(path.name, header, arrays, 1 + np.arange(len(frame)), has_nulls=True)


def _opened(path: Path, **options: Any) -> tuple[Any, Any]:
    """The file's rows as a DataFrame, and its description."""
    try:
        import pyreadstat
    except ImportError as error:
        raise InputError(
            f"Reading {path.name} needs the `spss-stata-sas` extra: pip install pyreadstat"
        ) from error
    try:
        return getattr(pyreadstat, READERS[path.suffix.lower()])(path, **options)
    except (
        pyreadstat.ReadstatError,
        pyreadstat.PyreadstatError,
        ValueError,
        OverflowError,
    ) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _values(series: Any, value_labels: Mapping[Any, str]) -> pa.Array:
    """A column's codes become their labels if most of them have one. A measurement has labels for a few at most."""
    array = pa.array(series, from_pandas=True)
    if pa.types.is_floating(array.type):
        known = series.dropna()
        if (
            (known % 1 == 0) & (known.abs() < 2**53)
        ).all():  # These formats hold ids and codes as floats.
            array = array.cast(pa.int64())
    if not value_labels:
        return array
    encoded = array.dictionary_encode()
    codes = encoded.dictionary.to_pylist()
    if 2 * sum(code in value_labels for code in codes) <= len(codes):
        return array
    labels = [value_labels.get(code) or str(code) for code in codes]
    return pa.DictionaryArray.from_arrays(encoded.indices, pa.array(labels, pa.string()))
