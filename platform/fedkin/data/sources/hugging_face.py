"""A data set of Hugging Face's `datasets`, by its name or as `save_to_disk` leaves it. Its splits are kept."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkin.core.errors import InputError
from fedkin.core.names import tidy
from fedkin.data import folders, images, tables
from fedkin.data.dataset import Dataset
from fedkin.data.settings import Data, Split
from fedkin.hub.base import PREFIX, Base, reading
from fedkin.hub.libraries import require


def is_saved(path: Path) -> bool:
    return (
        (path / "dataset_dict.json").is_file()
        or (path / "state.json").is_file()
        and any(path.glob("*.arrow"))
    )  # noqa: RUF021


def is_dataset(source: object) -> bool:
    return (
        hasattr(source, "features")
        and hasattr(source, "with_format")
        and hasattr(source, "__len__")
    )


def _opened(source: str) -> dict[str, Any]:
    datasets = require("datasets")
    datasets.disable_progress_bars()
    with reading(f"the data set {source}"):
        if Path(source).is_absolute():
            found = datasets.load_from_disk(source)
        else:
            found = datasets.load_dataset(*source.split(":", 1))
    return dict(found) if isinstance(found, dict) else {"train": found}


def _kinds(part: Any, kind: str) -> list[str]:
    return [name for name, feature in part.features.items() if type(feature).__name__ == kind]


def _distinct_names(names: list[str]) -> list[str]:
    """A class whose name is blank or is another's too, as ImageNet's two cranes are, also gets its number."""
    counts = Counter(map(tidy, names))
    counts[""] += 1
    return [
        name if counts[tidy(name)] == 1 else f"{name} ({number})"
        for number, name in enumerate(names)
    ]


def _table(part: Any) -> pa.Table:
    """With classes by their names. A class of -1 is unknown."""
    table = part.with_format("arrow")[:]
    for name in _kinds(part, "ClassLabel"):
        codes = pc.if_else(pc.less(table[name], 0), None, table[name]).combine_chunks()
        named = pa.DictionaryArray.from_arrays(codes, _distinct_names(part.features[name].names))
        table = table.set_column(table.column_names.index(name), name, named)
    return table


def load(source: str, settings: Data, split: Split, seen_by: Base | None) -> Dataset:
    return from_splits(_opened(source.removeprefix(PREFIX)), settings, split, seen_by, source)


def from_splits(
    parts: dict[str, Any],
    settings: Data,
    split: Split,
    seen_by: Base | None,
    source: str = "The data set",
) -> Dataset:
    notices: list[str] = []
    first = next(iter(parts.values()))
    if (
        settings.label is None
        and not settings.task_type.predicts_tokens
        and len(named := _kinds(first, "ClassLabel")) == 1
    ):
        settings = replace(settings, label=named[0])
    found = {name: _table(part) for name, part in parts.items()}
    for name, table in list(found.items()) if len(found) > 1 else ():
        labelled = all(
            table[x].null_count < len(table) for x in settings.labels if x in table.column_names
        )
        if folders.named_part(name) is None or not labelled:
            why = "is not named train, validation or test" if labelled else "has no labels"
            notices.append(f"The split {name!r} {why}, and is left out.")
            del found[name]
    if not found:
        raise InputError(
            f"{source} has no labelled split named train, validation or test: {', '.join(parts)}."
        )
    pictured = [name for name in _kinds(first, "Image") if name not in settings.drop]
    if len(pictured) > 1:
        raise InputError(
            f"{source} has several columns of images. Name all but one in data.drop: {pictured}."
        )
    hidden = _kinds(first, "Image")
    settings = replace(settings, drop=tuple(name for name in settings.drop if name not in hidden))
    sides = folders.without_parts(list(map(Path, found)))[1]
    if sides is None and len(found) > 1:
        raise InputError(f"The splits {', '.join(found)} have none named train.")
    plain = tables.Tables([table.drop_columns(hidden) for table in found.values()], parts=sides)
    dataset = tables.load(plain, settings, split, () if pictured and not settings.text else None)
    dataset = replace(dataset, notices=[*notices, *dataset.notices])
    if not pictured or settings.text:
        return dataset
    cells = pa.chunked_array(
        [chunk for table in found.values() for chunk in table[pictured[0]].chunks]
    )
    rows = np.arange(len(cells)) if dataset.origins is None else dataset.origins
    x = images.read_cells(cells, rows, settings.size, seen_by)
    return replace(dataset, inputs=x, kind="image", from_table=True, from_files=True)
