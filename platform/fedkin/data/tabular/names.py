"""The columns that are no inputs: labels, clients, groups and parts. Names keep their spelling."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from fedkin.core.errors import InputError
from fedkin.core.names import NUMBER, fold
from fedkin.data.folders import PARTS
from fedkin.data.tabular.cells import STRAIGHT, whole
from fedkin.data.tabular.readings import BOOLEANS
from fedkin.data.tabular.sheets import Sheet

TRUTHS = {name: str(int(value)) for name, value in BOOLEANS.items()} | {"0": "0", "1": "1"}


def of_labels(sheets: Sequence[Sheet], label: str, classes: bool, notices: list[str]) -> tuple[np.ndarray, list[str]]:
    """`classes` says that the user knows them to be codes, so that `1.0` and `1` differ."""
    texts, codes = _spellings(sheets, label)
    texts = [re.sub(r"^([-+]?\d+),(\d+)$", r"\1.\2", text) for text in texts]
    texts = texts if classes else list(map(whole, texts))
    truths = [TRUTHS.get(text) for text in set(map(fold, texts))]
    mixed = None not in truths and len(set(truths)) < len(truths)
    return _numbered(texts, codes, (lambda text: TRUTHS[fold(text)]) if mixed else fold, label, notices)


def of_rows(sheets: Sequence[Sheet], name: str, role: str, notices: list[str]) -> tuple[np.ndarray, list[str]]:
    """Each row's client or group. A person's number may have lost its leading zeros in one site's spreadsheet."""
    for sheet in sheets:
        texts, codes = sheet.column(name).spellings
        if (nameless := (np.array(texts, object) == "")[codes]).any():
            raise InputError(f"{sheet.where(sheet.column(name), nameless)}: the row names no {role}.")
    padding = re.compile(r"^0+(?=\d+$)" if role == "group" else "^")
    return _numbered(*_spellings(sheets, name), lambda text: padding.sub("", fold(whole(text))), name, notices)


def count(sheet: Sheet, name: str) -> int:
    """Of the names in a column."""
    texts, codes = sheet.column(name).spellings
    return len({fold(whole(texts[code])).translate(STRAIGHT) for code in np.unique(codes)} - {""})


def of_parts(sheet: Sheet, name: str) -> np.ndarray:
    texts, codes = sheet.column(name).spellings
    parts = np.array([PARTS.get(fold(text), -1) for text in texts], np.int8)[codes]
    why = "is not train, validation or test, as split.column needs. data.recode can give it one of those names."
    sheet.refuse(sheet.column(name), parts < 0, why)
    return parts


def _spellings(sheets: Sequence[Sheet], name: str) -> tuple[list[str], np.ndarray]:
    parts = [sheet.column(name).spellings for sheet in sheets]
    starts = np.cumsum([0, *(len(texts) for texts, _ in parts)])
    codes = np.concatenate([codes + start for (_, codes), start in zip(parts, starts)])
    return [text for texts, _ in parts for text in texts], codes


def _numbered(
    texts: list[str], codes: np.ndarray, key_of: Callable[[str], str], column: str, notices: list[str]
) -> tuple[np.ndarray, list[str]]:
    """Spellings with one key are one name, written the commonest way."""
    keys, spellings = [key_of(text).translate(STRAIGHT) for text in texts], dict[str, Counter[str]]()
    for key, text, count in zip(keys, texts, np.bincount(codes, minlength=len(texts))):
        spellings.setdefault(key, Counter())[text] += int(count)
    if merged := [" and ".join(map(repr, seen)) for seen in spellings.values() if len(seen) > 1]:
        notices.append(f"In column {column!r}, {merged[0]} are taken as one name.")
    numeric = all(map(NUMBER.fullmatch, spellings))
    order = {key: place for place, key in enumerate(sorted(spellings, key=lambda k: (float(k) if numeric else 0, k)))}
    return np.array([order[key] for key in keys])[codes], [spellings[key].most_common(1)[0][0] for key in order]
