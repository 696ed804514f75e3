"""A look over a table, for columns that seem a mistake and for sites that seem to mean different things."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from fedkin.core.errors import InputError
from fedkin.data import folders, sentinels
from fedkin.data.settings import Data
from fedkin.data.tabular.columns import Column

HEAD, SITES, SITE_ROWS, CODES = 4096, 200, 2000, 6
PERSON = r"patient|subject|participant|person|individual|customer|user|device|pat|pt|subj|member"
PERSON_ID = re.compile(
    rf"(({PERSON})[ _.-]?(id|no|nr|nbr|num|number|code|key)?|mrn|pid|usubjid)", re.IGNORECASE
)
ANY_ID = re.compile(rf"(?i:{PERSON_ID.pattern}|(.*[ _.-])?id)|.*[a-z]I[dD]")
LEAK = "rows of one person fall on both sides of the split, which flatters every score"


class Unfit(InputError):
    """A column cannot serve in its role. The message quotes no cell, so a real site may pass it on."""


def refuse_unused_split(columns: Sequence[Column], settings: Data) -> None:
    """A column that says train and test is the data's own split. As an input, its test rows would be trained on."""
    for column in columns:
        is_split = column.field.kind == "category" and folders.are_parts(
            [name for name in column.names if name]
        )
        if is_split and not settings.merge_test and not settings.trusts(column.name):
            raise Unfit(
                f"Column {column.name!r} says which rows are for training and which are held out. Name it in"
                " split.column, or in data.drop to split afresh. data.trust takes it as an input."
            )


def suspicions(
    columns: Sequence[Column], settings: Data, groups: np.ndarray | None
) -> Iterator[str]:
    for name in filter(PERSON_ID.fullmatch, settings.drop if groups is None else ()):
        yield f"Column {name!r} is dropped. If its values repeat, {LEAK}; name it in split.by instead."
    for column in columns:
        if (
            len(column.values) >= 10
            and column.field.kind != "text"
            and not settings.trusts(column.name)
        ):
            yield from _like_an_id(column, columns, groups)
            yield from _with_sentinel(column)


def _like_an_id(
    column: Column, columns: Sequence[Column], groups: np.ndarray | None
) -> Iterator[str]:
    head = column.values[:HEAD][column.known[:HEAD]]
    is_category = column.field.kind == "category"
    if not is_category and not (column.field.kind == "number" and (head == head.round()).all()):
        return
    distinct, codes = np.unique(column.values, return_inverse=True)
    if len(distinct) == len(codes):
        if is_category or np.ptp(distinct) < 4 * len(codes) or ANY_ID.fullmatch(column.name):
            yield f"Column {column.name!r} looks like a row id. If it is one, name it in data.drop."
    elif groups is None and _is_person(column, codes, columns):
        yield f"Column {column.name!r} looks like a repeated id. If it is one, {LEAK}; name it in split.by."


def _with_sentinel(column: Column) -> Iterator[str]:
    if column.field.kind == "number" and (code := sentinels.among(column.values)) is not None:
        yield (
            f"Column {column.name!r} has {code}, far from its other values, and it is read as a number. If it stands"
            f" for missing, set data.recode: {{{column.name}: {{{code}: null}}}}."
        )


def _is_person(column: Column, codes: np.ndarray, columns: Sequence[Column]) -> bool:
    """By its name, or since each of its many values has one age, or one value of some such varied column."""
    count = codes.max() + 1
    if count >= 10 and ANY_ID.fullmatch(column.name):
        return True
    if count < 20 or not 1.2 <= len(codes) / count <= 100:
        return False
    order = codes.argsort(kind="stable")[:HEAD]
    same = codes[order][1:] == codes[order][:-1]
    for other in columns[:50]:
        values = np.nan_to_num(other.values[order])
        steady = same.sum() >= 20 and (values[1:] == values[:-1])[same].mean() >= 0.98
        varied = np.unique(values, return_counts=True)[1]
        if steady and other is not column and len(varied) >= 15 and varied.max() < len(values) / 2:
            return len(varied) < (~same).sum() + 1 or column.field.kind == "category"
    return False


def disagreements(
    columns: Sequence[Column], clients: np.ndarray, names: Sequence[str]
) -> Iterator[str]:
    """At most one for each column, from a sample of the rows of the largest clients."""
    sizes, order = (
        np.bincount(clients),
        clients.astype(np.min_scalar_type(len(names))).argsort(kind="stable"),
    )
    ends = sizes.cumsum()
    largest = [site for site in (-sizes).argsort(kind="stable")[:SITES] if sizes[site] >= 10]
    rows = {
        names[i]: order[ends[i] - sizes[i] : ends[i] : -(-sizes[i] // SITE_ROWS)] for i in largest
    }
    for column in columns:
        samples = {name: (part := column[own]).values[part.known] for name, own in rows.items()}
        samples = {name: values for name, values in samples.items() if len(values) >= 10}
        if len(samples) < 2 or column.field.kind in ("text", "date"):
            continue
        count = len(np.unique(np.concatenate([values[:200] for values in samples.values()])))
        found = _other_scale(column, samples) if column.field.numeric and count > CODES else None
        if count <= (CODES if column.field.numeric else 50):
            found = _other_codes(column, samples)
        if found:
            yield f"The sites disagree in column {column.name!r}: {found}"


def _other_scale(column: Column, samples: dict[str, np.ndarray]) -> str | None:
    """The middle halves lie apart, and one median is twice the other or more."""
    quartiles = {
        name: np.sort(values)[len(values) * np.arange(1, 4) // 4]
        for name, values in samples.items()
    }
    usual = min(
        quartiles,
        key=lambda name: sum(abs(quartiles[name][1] - other[1]) for other in quartiles.values()),
    )
    for name, own in quartiles.items():
        low, high = sorted([own, quartiles[usual]], key=lambda found: found[1])
        small, large = sorted([abs(low[1]), abs(high[1])])
        if low[2] < high[0] and large >= 2 * small and large >= np.ptp(low) + np.ptp(high):
            return (
                f"its median is {column.show(own[1])} at {name!r} and {column.show(quartiles[usual][1])} at {usual!r}."
                " If the units differ, convert a site's file. If a value stands for missing, data.recode makes it null."
            )
    return None


def _other_codes(column: Column, samples: dict[str, np.ndarray]) -> str | None:
    """Each of two sites often has a value that the other never has."""

    def own(mine: np.ndarray, theirs: np.ndarray) -> str:
        values, counts = np.unique(mine[~np.isin(mine, theirs)], return_counts=True)
        telling = (counts >= 3) & (
            (1 - counts / len(mine)) ** len(theirs) < 0.01
        )  # its absence is no accident
        return ", ".join(map(column.show, values[telling][:5]))

    (first, usual), *others = samples.items()
    if all(np.ptp(values) == 0 for values in samples.values()):
        return None  # it describes the site
    for name, values in others:
        if (mine := own(values, usual)) and (theirs := own(usual, values)):
            return (
                f"{name!r} has {mine} and never {theirs}, and {first!r} the reverse. If they are spellings of the same"
                f" things, set data.recode: {{{column.name}: {{old: new}}}}."
            )
    return None
