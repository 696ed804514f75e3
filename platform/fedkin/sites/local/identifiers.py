"""Finds the columns of a site's file that look as if they identify a person."""

import re
from collections.abc import Iterator

import numpy as np

from fedkin.core.names import fold
from fedkin.data.tabular.cells import Cells
from fedkin.data.tabular.readings import MISSING
from fedkin.data.tabular.survey import ANY_ID
from fedkin.sites.local.table import SavedTable

PERSONAL = re.compile(
    r"((first|last|given|family|full|sur|fore|patient)[ _.-]?)?name|initials|address|street"
    r"|e-?mail|(tele)?phone|mobile|ssn|(nhs|insurance|record|case|passport)[ _.-]?(no|nr|number)"
    r"|dob|date[ _.-]?of[ _.-]?birth|birth[ _.-]?(date|day)|(post|zip)([ _.-]?code)?",
    re.IGNORECASE,
)
"""The names of columns that point to a person, besides those of ids."""
FEWEST_VALUES = 10
"""A column with fewer different values identifies nobody, whatever it is called."""
FEWEST_FOR_A_SERIES = 20
NEARLY_ALL = 0.9
LONG_NUMBER = 7
"""Whole numbers that all differ, and all have one length of so many digits, are no measurements."""


def among(table: SavedTable) -> Iterator[str]:
    """Yield the names, as in the file, of the identifiers that a study would read.

    The column of `split.by` is not among them. It only keeps a person's rows together.
    """
    for key in table.read:
        name = table.saved_names[key]
        if key != fold(table.split.by or "") and _identifies(name, table.sheet.columns[key]):
            yield name


def _identifies(name: str, cells: Cells) -> bool:
    texts, codes = cells.spellings
    has_value = np.array([text.lower() not in MISSING for text in texts])[codes]
    values = [texts[code] for code in np.unique(codes[has_value])]
    if len(values) < FEWEST_VALUES:
        return False
    if PERSONAL.fullmatch(name):
        return True

    are_whole = all(value.isascii() and value.isdigit() for value in values)
    is_quantity = any(
        reading.readable[has_value].mean() > 0.5 for reading in (cells.numbers, cells.dates)
    )
    if is_quantity and not are_whole:
        return False
    if ANY_ID.fullmatch(name):
        return True
    if not are_whole:
        return len(values) >= NEARLY_ALL * has_value.sum()
    return len(values) == has_value.sum() and _are_serial_numbers(values)


def _are_serial_numbers(values: list[str]) -> bool:
    """Return whether whole numbers that all differ are close to a series, or are long codes."""
    lengths = set(map(len, values))
    if len(lengths) == 1 and min(lengths) >= LONG_NUMBER:
        return True
    numbers = np.array(values, float)
    return len(values) >= FEWEST_FOR_A_SERIES and np.ptp(numbers) < 1.5 * len(values)
