"""The recodes that a site has served, so that no later study recodes a few people otherwise.

Two studies that read a column alike but for one person would show that person in their difference.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedkin.core.names import fold
from fedkin.data.settings import ENOUGH
from fedkin.data.tabular.cells import Cells
from fedkin.sites.local.table import SavedTable
from fedkin.sites.protocol.refusal import Declined
from fedkin.storage import files, formats

FILE = "recodes.json"
Recode = Mapping[str, Any]
"""The new value for each old one. It is empty for a column that is read as it is."""


class ServedRecodes:
    """Each way in which studies have read each column, as it is stored in a site's folder."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self._served: dict[str, list[Recode]] = {}
        if self._path.exists():
            self._served = files.read_versioned(self._path, formats.RECODES, "columns")["columns"]
        self._is_saved = True

    def admit(self, table: SavedTable) -> None:
        """Add a study's readings to those in memory, unless one of them sets a few people apart.

        Raises:
            Declined: If one does.
        """
        recodes = {fold(name): changes for name, changes in (table.data.recode or {}).items()}
        for key in table.read:
            served = self._served.setdefault(fold(table.saved_names[key]), [])
            recode = json.loads(json.dumps(recodes.get(key, {})))
            if recode in served:
                continue
            cells = table.sheet.columns[key]
            if served and _sets_a_few_apart(cells, [*served, recode], _people(table)):
                raise Declined(
                    f"its column {cells.name!r} would be read in two ways that differ for fewer"
                    f" than {ENOUGH} people, in this study or beside an earlier one. Keep one"
                    " data.recode for that column"
                )
            served.append(recode)
            self._is_saved = False

    def save(self) -> None:
        """Store the readings. This must come before anything leaves that was computed from them."""
        if not self._is_saved:
            files.write_versioned(self._path, formats.RECODES, {"columns": self._served})
            self._is_saved = True


def _people(table: SavedTable) -> np.ndarray:
    by = table.split.by
    return np.arange(len(table.sheet)) if by is None else table.sheet.column(by).spellings[1]


def _sets_a_few_apart(cells: Cells, recodes: Iterable[Recode], people: np.ndarray) -> bool:
    """Return whether sums and differences of some readings of a column could isolate a few people.

    People are grouped by which of their readings agree with each other, and with the file. Every
    group whose readings do not all agree must be large enough.
    """
    readings = [cells, *(cells.recoded(x, False)[0] if x else cells for x in recodes)]
    texts = [np.array(each.spellings[0], object)[each.spellings[1]] for each in readings]
    groups: dict[tuple[int, ...], set[int]] = defaultdict(set)
    for person, *values in zip(people.tolist(), *texts):
        if len(set(values[1:])) > 1:
            groups[tuple(map(values.index, values))].add(person)
    return any(len(group) < ENOUGH for group in groups.values())
