"""Texts that are overlapping windows of a longer one. Split at random, they would put the test text in training."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedkin.core.errors import InputError
from fedkin.data.dataset import Dataset
from fedkin.data.folders import TRAIN
from fedkin.data.settings import Data
from fedkin.data.tabular.columns import Column

LEAST_OVERLAP = 20
"""In characters. A window's end is the next one's start."""
LONGEST_OVERLAP = 4000
SAMPLED_TEXTS = 100
WINDOW_SHARE = 0.1
"""The share of the texts that must overlap another for the data to count as windows."""
BLOCKS = 20
NONE = -1


class Links(NamedTuple):
    """For each row, the row that goes on with its text, and at which of its characters that one starts."""

    following: np.ndarray
    offsets: np.ndarray


def kept_together(dataset: Dataset, settings: Data) -> Dataset:
    """The data set in a form in which no split can put the same piece of text on both sides."""
    columns = dataset.inputs if isinstance(dataset.inputs, list) else []
    column = next((column for column in columns if column.field.kind == "text"), None)
    if column is None or not _are_windows(column.names):
        return dataset
    links = _links(column)
    if dataset.clients is not None and dataset.task.predicts_tokens:
        links = _within(links, dataset.clients)
    if dataset.parts is not None and not settings.merge_test:
        if (
            not dataset.sliding
        ):  # LEAF's windows share their context, but never the character to predict.
            _check_parts(links, dataset.parts, column.name)
        links = _within(links, dataset.parts)
    if dataset.groups is not None:  # split.by already says which rows belong together.
        return dataset
    chains = _chains(links)
    said = f"The texts in {column.name!r} are overlapping windows."
    if dataset.task.predicts_tokens and not dataset.sliding:
        joined = _without_overlap(dataset, column, links, chains)
        notice = f"{said} They are joined into {len(joined.labels):,} texts, so that no character is predicted twice."
        return replace(joined, notices=[*dataset.notices, notice])
    notice = f"{said} Neighbours stay on one side of the split."
    return replace(
        dataset, groups=_groups(dataset, column, links, chains), notices=[*dataset.notices, notice]
    )


def _continues(text: str, offset: int, other: str) -> bool:
    """Whether `other` starts at that offset and goes beyond the text. One that repeats itself would fit anywhere."""
    extends = len(other) > len(text) - offset and other.startswith(text[offset:])
    return extends and other.find(other[:LEAST_OVERLAP], 1, 2 * LEAST_OVERLAP) < 0


def _successor(text: str, texts: Sequence[str]) -> tuple[int, int]:
    """Which of the sorted `texts` overlaps the end of this one furthest, and from which offset."""
    for offset in range(max(1, len(text) - LONGEST_OVERLAP), len(text) - LEAST_OVERLAP + 1):
        place = bisect_left(texts, text[offset:] + "\0")
        if place < len(texts) and _continues(text, offset, texts[place]):
            return place, offset
    return NONE, 0


def _are_windows(texts: Sequence[str]) -> bool:
    sample = texts[:: max(1, len(texts) // SAMPLED_TEXTS)]
    overlapping = sum(_successor(text, texts)[0] != NONE for text in sample)
    return overlapping >= max(3, WINDOW_SHARE * len(sample))


def _offset(text: str, other: str) -> int:
    """Where in the text `other` starts, or 0 if it does not go on with it."""
    offset = text.find(other[:LEAST_OVERLAP], 1)
    return (
        offset if 0 < offset <= len(text) - LEAST_OVERLAP and _continues(text, offset, other) else 0
    )


def _are_in_order(texts: Sequence[str], sorted_texts: Sequence[str]) -> bool:
    """Whether a window that overlaps the one in the row before is also the first to follow it."""
    rows = range(0, len(texts) - 1, max(1, len(texts) // SAMPLED_TEXTS))
    offsets = {row: offset for row in rows if (offset := _offset(texts[row], texts[row + 1]))}
    return len(offsets) >= 3 and all(
        _successor(texts[row], sorted_texts)[1] == offsets[row] for row in offsets
    )


def _links(column: Column) -> Links:
    """Windows are mostly saved in order, which spares the search among all texts."""
    texts = [column.names[code] for code in column.values]
    in_order = _are_in_order(texts, column.names)
    row_of = np.zeros(len(column.names), np.int64)
    row_of[column.values] = np.arange(len(texts))
    links = Links(np.full(len(texts), NONE), np.zeros(len(texts), np.int64))
    for row, (text, after) in enumerate(zip(texts, [*texts[1:], ""])):
        offset = _offset(text, after) if in_order else 0
        if offset:
            links.following[row] = row + 1
        else:
            place, offset = _successor(text, column.names)
            links.following[row] = NONE if place == NONE else row_of[place]
        links.offsets[row] = offset
    return links


def _within(links: Links, sides: np.ndarray) -> Links:
    """Without the links from one side to another."""
    return links._replace(
        following=np.where(sides[links.following] == sides, links.following, NONE)
    )


def _check_parts(links: Links, parts: np.ndarray, name: str) -> None:
    """A text that is cut once has one link across the cut. Windows that were dealt at random have many."""
    crossing = (links.following != NONE) & (parts != TRAIN) & (parts[links.following] == TRAIN)
    if crossing.sum() > max(2, 0.2 * np.count_nonzero(parts != TRAIN)):
        raise InputError(
            f"The texts in {name!r} are overlapping windows, and {crossing.sum():,} held-out ones overlap a training"
            " row. data.merge_test=true splits afresh, and keeps them apart."
        )


def _chains(links: Links) -> list[list[int]]:
    """Each row once, in runs that follow one text."""
    following = links.following.tolist()
    is_first = np.ones(len(following), bool)
    is_first[links.following[links.following != NONE]] = False
    visited = [False] * len(following)
    chains = []
    for row in np.argsort(~is_first, kind="stable").tolist():
        chain = []
        while row != NONE and not visited[row]:
            visited[row] = True
            chain.append(row)
            row = following[row]
        if chain:
            chains.append(chain)
    return chains


def _groups(dataset: Dataset, column: Column, links: Links, chains: list[list[int]]) -> np.ndarray:
    """A text with one label is one group. One whose windows have their own labels is cut into long stretches."""
    groups = np.full(len(dataset.labels), NONE)
    count = 0
    for chain in chains:
        if dataset.sliding or (dataset.labels[chain] != dataset.labels[chain[0]]).any():
            starts = links.offsets[chain].cumsum() - links.offsets[chain]
            stretch = max(len(column.names[column.values[chain[0]]]), (starts[-1] + 1) / BLOCKS)
            groups[chain] = count + starts // stretch
        elif (joins := links.following[chain[-1]]) != NONE and groups[joins] != NONE:
            groups[chain] = groups[joins]
        else:
            groups[chain] = count
        count += BLOCKS + 1
    return np.unique(groups, return_inverse=True)[1]


def _without_overlap(
    dataset: Dataset, column: Column, links: Links, chains: list[list[int]]
) -> Dataset:
    """Each text is joined, and cut into pieces of about a window. A piece ends with the next one's first letter."""
    pieces: dict[int, str] = {}
    for chain in chains:
        first, piece = chain[0], ""
        for row in chain:
            text = column.names[column.values[row]]
            if len(piece) >= len(text):
                pieces[first] = piece + text[0]
                first, piece = row, ""
            is_end = links.following[row] == NONE
            piece += text if is_end else text[: links.offsets[row] + (row == chain[-1])]
        pieces[first] = piece
    rows = np.array(sorted(pieces))
    return replace(
        dataset,
        inputs=[Column.of_texts(column.field, [pieces[row] for row in rows], np.arange(len(rows)))],
        labels=dataset.labels[rows],
        clients=None if dataset.clients is None else dataset.clients[rows],
        parts=None if dataset.parts is None else dataset.parts[rows],
        origins=rows if dataset.origins is None else dataset.origins[rows],
    )
