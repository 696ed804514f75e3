"""The look of figure files, and grids of panels that stay legible with many methods and settings."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedkin_pipelines.report import drawing
from fedkin_pipelines.report.drawing import wrapped

T = TypeVar("T")
WIDTH, COLUMNS, METHODS = 6.75, 4, 28
"""Inches across two columns of text; and the most settings and methods in one file."""
STYLE: Any = drawing.STYLE | {
    "font.size": 7.5,
    "axes.titlesize": 8,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}


@dataclass(frozen=True)
class Sheet:
    name: str
    figure: Figure
    caption: str


def parts(items: Sequence[T], most: int) -> list[Sequence[T]]:
    """The fewest runs of at most so many, about equally long."""
    count = math.ceil(len(items) / most)
    ends = [math.ceil(len(items) * place / count) for place in range(count + 1)] if count else []
    return [items[start:end] for start, end in itertools.pairwise(ends)]


def files(name: str, panels: Sequence[T]) -> Iterator[tuple[str, Sequence[T]]]:
    """Panels that do not fit side by side go on in `name-2`."""
    for place, own in enumerate(parts(panels, COLUMNS)):
        yield name + f"-{place + 1}" * (place > 0), own


def looks(names: Sequence[str]) -> list[dict[str, dict[str, Any]]]:
    """For each row of panels, its methods with their styles: no more than there are colours."""
    return [dict(zip(own, drawing.styles())) for own in parts(names, len(drawing.COLOURS))]


def grid(rows: list[dict[str, dict[str, Any]]], titles: Sequence[str], xlabel: str) -> tuple[Figure, Any]:
    """A row of panels for each of `looks`, with its legend at its side, and a column for each title."""
    lines = max(sum(1 + wrapped(name).count("\n") for name in row) for row in rows)
    height = max(1.75 if len(rows) == 1 else 1.55, 0.15 * lines + 0.2) * len(rows) + 0.45
    figure = Figure((WIDTH if len(titles) > 1 else 0.68 * WIDTH, height), layout="constrained")
    panels = figure.subplots(len(rows), len(titles), sharex="col", sharey="col", squeeze=False)
    for row, own in zip(rows, panels):
        handles = [Line2D([], [], **style) for style in row.values()]
        own[-1].legend(handles, [f" {wrapped(name)}" for name in row], loc="center left", bbox_to_anchor=(1, 0.5))
    for title, top, bottom in zip(titles, panels[0], panels[-1]):
        top.set_title(wrapped(title, 80 // len(titles)))
        bottom.set_xlabel(xlabel)
    for axes in panels.flat:
        axes.grid(axis="y", color="#ebebeb", lw=0.5)
        axes.set_axisbelow(True)
    return figure, panels


def name_scores(panels: Any, names: Sequence[str]) -> None:
    """The vertical axes: at the left, and wherever the measure changes."""
    for place, name in enumerate(names):
        for axes in panels[:, place] if not place or name != names[place - 1] else ():
            axes.set_ylabel(name)
