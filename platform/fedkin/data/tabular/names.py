"""The columns that are no inputs: labels, clients, groups and parts. Names keep their spelling."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from fedkin.core.errors import InputError
from fedkin.core.names import FLAGS, NUMBER, fold
from fedkin.data.folders import PARTS
from fedkin.data.settings import ENOUGH, Data
from fedkin.data.tabular.cells import STRAIGHT, whole
from fedkin.data.tabular.readings import BOOLEANS
from fedkin.data.tabular.sheets import Sheet

COMMON_SHARE = 0.05
"""A spelling is common if it has so many rows for each row of the commonest."""
TRUTHS = {name: str(int(value)) for name, value in BOOLEANS.items()} | {"0": "0", "1": "1"}


def of_labels(
    sheets: Sequence[Sheet], label: str, settings: Data, owners: np.ndarray, notices: list[str]
) -> tuple[np.ndarray, list[str]]:
    """Each row's class, and the classes' names. `owners` has each row's client or file."""
    texts, codes = _spellings(sheets, label)
    declared = [
        sheet.column(label).spellings[0] for sheet in sheets if sheet.column(label).declared
    ]
    texts = [
        re.sub(r"^([-+]?\d+),(\d+)$", r"\1.\2", re.sub(r"^−(?=\d)", "-", text)) for text in texts
    ]
    are_codes = declared or fold(label) in map(
        fold, settings.categorical
    )  # Then `1.0` and `1` differ.
    texts = texts if are_codes else list(map(whole, texts))
    keys = {text: _key(text) for text in texts}
    truths = [TRUTHS.get(key) for key in set(keys.values())]
    is_yes_or_no = set(keys.values()) <= FLAGS.keys()
    has_outcome = settings.task_type.has_times or (
        settings.positive is not None and len(truths) == 2
    )
    if None not in truths and len(set(truths)) < len(truths):
        keys = {text: TRUTHS[key] for text, key in keys.items()}
    elif not is_yes_or_no and not has_outcome:
        keys |= _kept_apart(texts, codes, owners, declared, label, notices)
    return _numbered(texts, codes, keys.__getitem__, label, notices)


def _key(text: str) -> str:
    return fold(text).translate(STRAIGHT)


def _kept_apart(
    texts: list[str],
    codes: np.ndarray,
    owners: np.ndarray,
    declared: list[list[str]],
    label: str,
    notices: list[str],
) -> dict[str, str]:
    """New keys for spellings that look alike and are still different classes, such as `a` and `A`.

    They differ if one file declares both, or if both are common at the same clients. Two clients that each have their
    own spelling mean one class, and a rare spelling is a slip for the commonest.
    """
    places: dict[str, dict[str, list[int]]] = {}
    for place, text in enumerate(texts):
        places.setdefault(_key(text), {}).setdefault(text, []).append(place)
    declarations = list(map(set, declared))
    apart: dict[str, str] = {}
    examples = []
    for key, spellings in places.items():
        if len(spellings) == 1:
            continue
        counts = {text: np.bincount(owners, np.isin(codes, at)) for text, at in spellings.items()}
        usual = max(counts, key=lambda text: counts[text].sum())
        common = max(ENOUGH, COMMON_SHARE * counts[usual].sum())
        for text in sorted(spellings.keys() - {usual}):
            is_declared = any({text, usual} <= names for names in declarations)
            differs_in_case = text.casefold() == usual.casefold()
            is_common = np.minimum(counts[text], counts[usual]).sum() >= common
            if is_declared or (differs_in_case and is_common):
                apart |= {other: apart.get(other, f"{key}\0{usual}") for other in spellings} | {
                    text: f"{key}\0{text}"
                }
                examples += [] if is_declared else [f"{usual!r} and {text!r}"]
    if examples:
        apart |= {
            text: f"{_key(text)}\0{text}" for text in texts if len(text) == 1
        }  # Case counts in rare letters too.
        notices.append(
            f"In column {label!r}, {examples[0]} are both common, and are taken as two classes. If they are one, give"
            " them one name in data.recode."
        )
    return apart


def of_rows(
    sheets: Sequence[Sheet], name: str, role: str, notices: list[str]
) -> tuple[np.ndarray, list[str]]:
    """Each row's client or group. A person's number may have lost its leading zeros in one site's spreadsheet."""
    for sheet in sheets:
        texts, codes = sheet.column(name).spellings
        if (nameless := (np.array(texts, object) == "")[codes]).any():
            raise InputError(
                f"{sheet.where(sheet.column(name), nameless)}: the row names no {role}."
            )
    padding = re.compile(r"^0+(?=\d+$)" if role == "group" else "^")
    return _numbered(
        *_spellings(sheets, name), lambda text: padding.sub("", _key(whole(text))), name, notices
    )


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
    texts: list[str],
    codes: np.ndarray,
    key_of: Callable[[str], str],
    column: str,
    notices: list[str],
) -> tuple[np.ndarray, list[str]]:
    """Spellings with one key are one name, written the commonest way."""
    keys, spellings = list(map(key_of, texts)), dict[str, Counter[str]]()
    for key, text, count in zip(keys, texts, np.bincount(codes, minlength=len(texts))):
        spellings.setdefault(key, Counter())[text] += int(count)
    if merged := [" and ".join(map(repr, seen)) for seen in spellings.values() if len(seen) > 1]:
        notices.append(f"In column {column!r}, {merged[0]} are taken as one name.")
    numeric = all(map(NUMBER.fullmatch, spellings))
    order = {
        key: place
        for place, key in enumerate(
            sorted(spellings, key=lambda k: (float(k) if numeric else 0, k))
        )
    }
    return np.array([order[key] for key in keys])[codes], [
        spellings[key].most_common(1)[0][0] for key in order
    ]
