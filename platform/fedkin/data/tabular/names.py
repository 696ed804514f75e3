"""The columns whose values are names: of classes, clients, groups, and parts of the split.

Each spelling has a *key*, and spellings with the same key are one name. Unlike a category among
the inputs, a name keeps its spelling, since users see it in the results.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from fedkin.core.errors import InputError
from fedkin.core.names import FLAGS, NUMBER, fold
from fedkin.data.folders import PARTS
from fedkin.data.settings import ENOUGH, Data
from fedkin.data.tabular.cells import STRAIGHT, without_zero_decimals
from fedkin.data.tabular.readings import BOOLEANS
from fedkin.data.tabular.sheets import Sheet

COMMON_SHARE = 0.05
"""A spelling is common if it has so many rows for each row of the commonest."""
TRUTHS = {name: str(int(value)) for name, value in BOOLEANS.items()} | {"0": "0", "1": "1"}
"""The one key, "0" or "1", of each way to write no or yes."""
LEADING_ZEROS = re.compile(r"^0+(?=\d+$)")


def of_labels(
    sheets: Sequence[Sheet], label: str, settings: Data, owners: np.ndarray, notices: list[str]
) -> tuple[np.ndarray, list[str]]:
    """Read a column of classes.

    Args:
        sheets: The files.
        label: The column's name.
        settings: The config's `data` section.
        owners: The number of each row's client, or of its file.
        notices: The list to which notices for the user are added.

    Returns:
        The number of each row's class, and the names of the classes.
    """
    texts, codes = _spellings(sheets, label)
    columns = [sheet.column(label) for sheet in sheets]
    declared = [set(cells.spellings[0]) for cells in columns if cells.declared]
    texts = list(map(_with_plain_marks, texts))
    if not declared and not settings.is_categorical(label):  # Among codes, `1.0` is not `1`.
        texts = list(map(without_zero_decimals, texts))

    key_of = {text: _key(text) for text in texts}
    keys = set(key_of.values())
    truths = {TRUTHS.get(key) for key in keys}
    mixes_words_for_yes_or_no = None not in truths and len(truths) < len(keys)
    is_yes_or_no = keys <= FLAGS.keys()
    has_outcome = settings.task_type.has_times or (settings.positive is not None and len(keys) == 2)
    if mixes_words_for_yes_or_no:
        key_of = {text: TRUTHS[key] for text, key in key_of.items()}
    elif not is_yes_or_no and not has_outcome:
        key_of |= _kept_apart(texts, codes, owners, declared, label, notices)
    return _numbered(texts, codes, key_of.__getitem__, label, notices)


def _with_plain_marks(text: str) -> str:
    """Write a number with a plain minus sign and a decimal point."""
    text = re.sub(r"^−(?=\d)", "-", text)
    return re.sub(r"^([-+]?\d+),(\d+)$", r"\1.\2", text)


def _key(text: str) -> str:
    return fold(text).translate(STRAIGHT)


def _kept_apart(
    texts: list[str],
    codes: np.ndarray,
    owners: np.ndarray,
    declared: list[set[str]],
    label: str,
    notices: list[str],
) -> dict[str, str]:
    """Return new keys for spellings that look alike and are still different classes, as a and A.

    They differ if one file declares both, or if both are common at the same clients. Two clients
    that each have their own spelling mean one class, and a rare spelling is a slip for the
    commonest.
    """
    new_keys: dict[str, str] = {}
    examples = []
    for key, places_of in _places_by_key(texts).items():
        if len(places_of) == 1:
            continue
        rows_by_owner = {
            text: np.bincount(owners, np.isin(codes, places)) for text, places in places_of.items()
        }
        usual = max(rows_by_owner, key=lambda text: rows_by_owner[text].sum())
        common = max(ENOUGH, COMMON_SHARE * rows_by_owner[usual].sum())
        for text in sorted(places_of.keys() - {usual}):
            is_declared = any({text, usual} <= names for names in declared)
            differs_in_case = text.casefold() == usual.casefold()
            is_common = np.minimum(rows_by_owner[text], rows_by_owner[usual]).sum() >= common
            if not is_declared and not (differs_in_case and is_common):
                continue
            for other in places_of:
                new_keys.setdefault(other, f"{key}\0{usual}")
            new_keys[text] = f"{key}\0{text}"
            if not is_declared:
                examples.append(f"{usual!r} and {text!r}")
    if examples:
        # Since case counts in the common letters, it counts in the rare ones too.
        new_keys |= {text: f"{_key(text)}\0{text}" for text in texts if len(text) == 1}
        notices.append(
            f"In column {label!r}, {examples[0]} are both common, and are taken as two classes."
            " If they are one, give them one name in data.recode."
        )
    return new_keys


def _places_by_key(texts: Sequence[str]) -> dict[str, dict[str, list[int]]]:
    """Return the places at which each spelling occurs in `texts`, grouped by its key."""
    places: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, text in enumerate(texts):
        places[_key(text)][text].append(place)
    return places


def of_rows(
    sheets: Sequence[Sheet], name: str, role: str, notices: list[str]
) -> tuple[np.ndarray, list[str]]:
    """Read a column that names each row's client or group.

    Args:
        sheets: The files.
        name: The column's name.
        role: "client" or "group".
        notices: The list to which notices for the user are added.

    Returns:
        The number of each row's name, and the names.

    Raises:
        InputError: If a row has no name.
    """
    for sheet in sheets:
        cells = sheet.column(name)
        texts, codes = cells.spellings
        is_nameless = (np.array(texts, object) == "")[codes]
        if is_nameless.any():
            raise InputError(f"{sheet.where(cells, is_nameless)}: the row names no {role}.")
    key_of = _group_key if role == "group" else _client_key
    return _numbered(*_spellings(sheets, name), key_of, name, notices)


def _client_key(text: str) -> str:
    return _key(without_zero_decimals(text))


def _group_key(text: str) -> str:
    """Ignore leading zeros too, which a person's number may have lost in one site's spreadsheet."""
    return LEADING_ZEROS.sub("", _client_key(text))


def count(sheet: Sheet, name: str) -> int:
    """Return how many different names a column has."""
    texts, codes = sheet.column(name).spellings
    return len({_client_key(texts[code]) for code in np.unique(codes)} - {""})


def of_parts(sheet: Sheet, name: str) -> np.ndarray:
    """Read `split.column`, and return each row's part as `folders.PARTS` numbers them.

    Raises:
        InputError: If a cell names no part.
    """
    cells = sheet.column(name)
    texts, codes = cells.spellings
    parts = np.array([PARTS.get(fold(text), -1) for text in texts], np.int8)[codes]
    sheet.refuse(
        cells,
        parts < 0,
        "is not train, validation or test, as split.column needs."
        " data.recode can give it one of those names.",
    )
    return parts


def _spellings(sheets: Sequence[Sheet], name: str) -> tuple[list[str], np.ndarray]:
    """Join `Cells.spellings` over the files. A text occurs once for each file that has it."""
    all_texts: list[str] = []
    all_codes = []
    for sheet in sheets:
        texts, codes = sheet.column(name).spellings
        all_codes.append(codes.astype(np.int64) + len(all_texts))
        all_texts += texts
    return all_texts, np.concatenate(all_codes)


def _numbered(
    texts: list[str],
    codes: np.ndarray,
    key_of: Callable[[str], str],
    column: str,
    notices: list[str],
) -> tuple[np.ndarray, list[str]]:
    """Number the rows by their sorted keys, and name each key by its commonest spelling."""
    keys = list(map(key_of, texts))
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for key, text, rows in zip(keys, texts, np.bincount(codes, minlength=len(texts))):
        spellings[key][text] += int(rows)
    merged = [counts for counts in spellings.values() if len(counts) > 1]
    if merged:
        example = " and ".join(map(repr, merged[0]))
        notices.append(f"In column {column!r}, {example} are taken as one name.")
    ordered = sorted(spellings)
    if all(map(NUMBER.fullmatch, ordered)):
        ordered.sort(key=float)
    number_of = {key: number for number, key in enumerate(ordered)}
    numbers = np.array([number_of[key] for key in keys])[codes]
    return numbers, [spellings[key].most_common(1)[0][0] for key in ordered]
