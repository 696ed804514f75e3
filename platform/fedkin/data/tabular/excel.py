"""Reads a `Sheet` from one worksheet of an Excel workbook."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedkin.core.errors import InputError, unknown
from fedkin.core.names import fold
from fedkin.data import file_types
from fedkin.data.tabular.sheets import HEADER_WITHIN, Sheet, SheetRequest


def read(path: Path, request: SheetRequest) -> Sheet:
    """Read the worksheet that `data.sheet` names, or else the first with the needed columns.

    Raises:
        InputError: If the file cannot be read, or it is not clear which worksheet is meant.
    """
    notices: list[str] = []
    worksheet = _choose_worksheet(_open(path), path, request, notices)
    first, *rows = list(worksheet.rows_from_header()) or [()]
    while rows and all(cell is None for cell in rows[-1]):
        rows.pop()
    header = ["" if cell is None else str(cell) for cell in first]
    arrays = (
        [row[place] if place < len(row) else None for row in rows]
        for place in request.chosen(header, path.name)
    )
    lines = worksheet.header.position + 2 + np.arange(len(rows))
    return request.sheet(path.name, header, arrays, lines, notices=notices)


def _open(path: Path) -> Any:
    file_types.require(path, "an Excel workbook")
    try:
        import openpyxl
    except ImportError as error:
        raise InputError("Reading Excel needs the `excel` extra: pip install openpyxl") from error
    try:
        return openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except Exception as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}") from error


class _Worksheet:
    """One of openpyxl's worksheets, with the row that seems to be its header."""

    def __init__(self, page: Any, request: SheetRequest) -> None:
        self._page = page
        self._request = request
        self.title: str = page.title
        self.header = request.header_in(list(itertools.islice(self._rows(), HEADER_WITHIN)))

    def _rows(self) -> Iterator[tuple[Any, ...]]:
        self._page.reset_dimensions()  # The size that a file states for itself may be wrong.
        return iter(self._page.iter_rows(values_only=True))

    def rows_from_header(self) -> Iterator[tuple[Any, ...]]:
        """Return the header and all rows below it."""
        return itertools.islice(self._rows(), self.header.position, None)

    def column_names(self) -> set[str]:
        """Return the folded names in the header."""
        header = next(self.rows_from_header(), ())
        return {fold(self._request.name(str(cell))) for cell in header if cell is not None}


def _choose_worksheet(
    book: Any, path: Path, request: SheetRequest, notices: list[str]
) -> _Worksheet:
    wanted = request.settings.sheet
    titles = [page.title for page in book.worksheets]
    if wanted is not None and wanted not in titles and not request.only:
        raise unknown(f"sheet of {path.name}", wanted, titles)
    if wanted and wanted in titles:
        return _Worksheet(book[wanted], request)

    worksheets = [_Worksheet(page, request) for page in book.worksheets]
    most_matches = max(worksheet.header.matches for worksheet in worksheets)
    best, *rivals = [sheet for sheet in worksheets if sheet.header.matches == most_matches]
    if not rivals or not most_matches:
        return best
    if not request.only:
        _refuse_twins(best, rivals, path)
    notices.append(
        f"Only sheet {best.title!r} of {path.name} is read, not {rivals[0].title!r}."
        " data.sheet chooses."
    )
    return best


def _refuse_twins(best: _Worksheet, rivals: list[_Worksheet], path: Path) -> None:
    """Refuse a workbook in which another worksheet has most of the same columns."""
    names = best.column_names()
    for rival in rivals:
        if 2 * len(rival.column_names() & names) > len(names):
            raise InputError(
                f"The sheets {best.title!r} and {rival.title!r} of {path.name} both hold such a"
                " table. Choose one with data.sheet. If they are sites, or parts of the split,"
                " save each as a file of that name in one folder."
            )
