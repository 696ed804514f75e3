"""Reads a `Sheet` from a file of SPSS, Stata or SAS.

Values that such a file declares as missing are read as missing.
"""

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
"""The function of pyreadstat that reads each kind of file, by its suffix."""
XPORT_RECORD_BYTES = 80


def read(path: Path, request: SheetRequest) -> Sheet:
    """Read the requested columns of a file whose suffix is in `READERS`.

    Raises:
        InputError: If the file cannot be read, or pyreadstat is not installed.
    """
    _check_file(path)
    _, metadata = _read_with_pyreadstat(path, metadataonly=True)
    header = metadata.column_names
    names = [header[place] for place in request.chosen(header, path.name)]
    size = 8 * (metadata.number_rows or 0) * len(names)
    memory.require(size, f"The rows of {path}", "Name columns in data.drop, or cut it.")
    frame, metadata = _read_with_pyreadstat(path, usecols=names)
    arrays = [_values(frame[name], metadata.variable_value_labels.get(name, {})) for name in names]
    return request.sheet(path.name, header, arrays, 1 + np.arange(len(frame)), has_nulls=True)


def _check_file(path: Path) -> None:
    kind = file_types.identify(path)
    if kind != "text":  # These formats have no signature that `identify` knows.
        raise InputError(f"{path} is {kind}, not a file of SPSS, Stata or SAS as its name says.")
    # An XPORT file does not state its number of rows, so only its size shows that it is cut.
    if path.suffix.lower() == ".xpt" and path.stat().st_size % XPORT_RECORD_BYTES:
        raise InputError(f"{path} is cut short: it ends in the middle of a record.")


def _read_with_pyreadstat(path: Path, **options: Any) -> tuple[Any, Any]:
    """Return the file's rows as a DataFrame, and its metadata."""
    try:
        import pyreadstat
    except ImportError as error:
        raise InputError(
            f"Reading {path.name} needs the `spss-stata-sas` extra: pip install pyreadstat"
        ) from error
    reader = getattr(pyreadstat, READERS[path.suffix.lower()])
    errors = (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError)
    try:
        return reader(path, **options)
    except errors as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _values(series: Any, value_labels: Mapping[Any, str]) -> pa.Array:
    """Convert a column, and replace its codes by their labels if most of them have one.

    A measurement has labels for a few of its values at most, and so stays a number.
    """
    array = pa.array(series, from_pandas=True)
    if pa.types.is_floating(array.type):  # These formats hold ids and codes as floats.
        known = series.dropna()
        is_whole = (known % 1 == 0) & (known.abs() < 2**53)
        if is_whole.all():
            array = array.cast(pa.int64())
    if not value_labels:
        return array
    encoded = array.dictionary_encode()
    codes = encoded.dictionary.to_pylist()
    if 2 * sum(code in value_labels for code in codes) <= len(codes):
        return array
    labels = [value_labels.get(code) or str(code) for code in codes]
    return pa.DictionaryArray.from_arrays(encoded.indices, pa.array(labels, pa.string()))
