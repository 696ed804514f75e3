"""A data set's text column as rows of token ids: one for each text, or for `next-token` as many as a text needs."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from fedkin.core.errors import InputError
from fedkin.data import tokens
from fedkin.data.dataset import Dataset
from fedkin.data.settings import ENOUGH
from fedkin.data.tabular.columns import Column
from fedkin.data.tabular.preprocessing import Preprocessing
from fedkin.data.tokens import Characters, Reader, Tokenizer
from fedkin.storage import packs
from fedkin.tasks.next_token import NO_TARGET

CHARACTERS = 80


def _column(dataset: Dataset, who: str) -> tuple[Column, list[str]]:
    columns = dataset.inputs if isinstance(dataset.inputs, list) else []
    if not (texts := [column for column in columns if column.field.kind == "text"]):
        raise InputError(
            f"{who} needs text: a table, with data.text set to the column that has it."
        )
    others = ", ".join(repr(column.name) for column in columns if column is not texts[0])[:300]
    return texts[0], [
        *dataset.notices,
        *[f"{who} reads only {texts[0].name!r}, and not {others}."] * bool(others),
    ]


def _preprocessing(
    column: Column, readers: Sequence[Reader], x: np.ndarray, ends: bool
) -> Preprocessing:
    return Preprocessing(
        "tokens", list(x.shape[1:]), False, [asdict(column.field)], list(map(asdict, readers)), ends
    )


def tokenised(dataset: Dataset, readers: Sequence[Tokenizer], length: int) -> Dataset:
    """It keeps its digest, so that it is dealt and compared as the same table is for other models."""
    column, notices = _column(dataset, "A pretrained model of text")
    length = min(length, *(reader.longest for reader in readers))
    x = tokens.encode(readers, column.names, length)[column.values]
    if full := int(x[..., -1].reshape(len(x), -1).any(1).sum()):
        notices.append(
            f"{full:,} of {len(x):,} texts fill the {length} tokens that are read of each (model.length)."
        )
    how = _preprocessing(column, readers, x, False)
    return replace(
        dataset, inputs=x, kind="tokens", notices=notices, read_by=how, known_digest=dataset.digest
    )


def _without_overlap(texts: Sequence[str]) -> np.ndarray:
    """Of windows that move on by a character, as LEAF's do, those that share no predicted character."""
    kept, moved = [0], 0
    for place in range(1, len(texts)):
        moved += 1
        if texts[place][:-1] != texts[place - 1][1:] or moved >= len(texts[place]) - 1:
            kept.append(place)
            moved = 0
    return np.array(kept)


def windows(dataset: Dataset, reader: Reader | None, length: int | None) -> Dataset:
    """Each token but a text's first is a target once. A text's rows are a group, and so stay on one side."""
    column, notices = _column(dataset, "next-token")
    reader = reader or Characters.of(column.names, ENOUGH)
    length = min(length or CHARACTERS, reader.longest if isinstance(reader, Tokenizer) else 1 << 20)
    rows, ids = np.arange(len(column.values)), reader.tokens(column.names)
    last_only = dataset.sliding and isinstance(reader, Characters)
    if dataset.sliding and not last_only:
        rows = _without_overlap([column.names[code] for code in column.values])
    if last_only:
        ids = [own[-length - 1 :] for own in ids]
    pieces = [
        [own[start : start + length + 1] for start in range(0, len(own) - 1, length)] for own in ids
    ]
    counts = np.array(list(map(len, pieces)))[column.values[rows]]
    if not counts.any():
        raise InputError(
            f"No text in {column.name!r} has two tokens, so there is nothing to predict."
        )
    if not counts.all():
        notices.append(
            f"{(counts == 0).sum():,} text(s) have fewer than two tokens, and are left out."
        )
    cut = [piece for code in column.values[rows] for piece in pieces[code]]
    rows, width = np.repeat(rows, counts), max(map(len, cut)) - 1
    width = width if last_only else max(width, min(length, 16))
    x = tokens.padded([piece[:-1] for piece in cut], width, reader.shift)
    targets = [
        [NO_TARGET] * (len(piece) - 2) + piece[-1:] if last_only else piece[1:] for piece in cut
    ]
    y, how = tokens.padded(targets, width, 0, NO_TARGET), _preprocessing(column, [reader], x, True)
    own = {name: getattr(dataset, name) for name in ("clients", "groups", "parts")}
    sides = {name: None if values is None else values[rows] for name, values in own.items()}
    if sides["groups"] is None and counts.max() > 1:
        sides["groups"] = rows
    found = replace(
        dataset,
        **sides,  # type: ignore[arg-type]
        inputs=x,
        kind="tokens",
        labels=y,
        vocabulary=reader.size,
        notices=notices,
        read_by=how,
        origins=rows if dataset.origins is None else dataset.origins[rows],
        known_digest=None,
    )
    return replace(found, known_digest=packs.digest([found.digest, reader.size]))
