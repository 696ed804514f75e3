"""The critical-difference diagram, after Demšar (2006).

Methods are ranked in each setting. With one setting they are ranked at each client, since seeds share their rows.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import scipy
from matplotlib.figure import Figure

from fedkin_pipelines.report.plots import sheets
from fedkin_pipelines.report.plots.drawing import COLOURS, wrapped
from fedkin_pipelines.report.plots.sheets import FigureSheet
from fedkin_pipelines.report.tables.results_grid import ResultsGrid
from fedkin_pipelines.verdict import comparison
from fedkin_pipelines.verdict.intervals import LEVEL

LINE, BAR = 0.16, 0.055
"""Inches."""


def critical_difference(methods: int, blocks: int) -> float:
    """Nemenyi's."""
    quantile = scipy.stats.studentized_range.ppf(LEVEL, methods, np.inf) / math.sqrt(2)
    return float(quantile * math.sqrt(methods * (methods + 1) / (6 * blocks)))


def cliques(ranks: Sequence[float], critical: float) -> list[tuple[int, int]]:
    """In sorted ranks, the first and last of each longest run in which no two differ by the critical difference."""
    ends = np.searchsorted(ranks, np.add(ranks, critical)) - 1
    return [
        (start, int(end))
        for start, end in enumerate(ends)
        if end > max(start, ends[start - 1] if start else 0)
    ]


def _blocks(board: ResultsGrid, names: list[str]) -> np.ndarray:
    """[blocks, methods], such that higher is better."""
    if board.columns[1:]:
        return np.array(
            [
                [x.merit(own[name], x.score) for name in names]
                for x, own in zip(board.columns, board.cells)
            ]
        )
    (contest,), (cells,) = board.columns, board.cells
    splits = [
        key for key in cells[names[0]].splits if all(key in cells[name].splits for name in names)
    ]
    if (
        contest.runs[0]["config"]["partition"]["kind"] != "natural"
    ):  # then each seed has other clients
        splits = splits[:1]
    each = [[cells[name].splits[key].each for name in names] for key in splits]
    clients: dict[str, list[list[float]]] = {}
    for own in each if contest.personal else ():
        for client in (client for client in own[0] if all(client in other for other in own)):
            clients.setdefault(client, []).append(
                [contest.sign * other[client].value for other in own]
            )
    return np.array([np.mean(scores, 0).round(12) for scores in clients.values()])


def _diagram(ranked: list[tuple[float, str]], critical: float) -> Figure:
    count, half = len(ranked), math.ceil(len(ranked) / 2)
    bars, names = (
        cliques([rank for rank, _ in ranked], critical),
        [wrapped(name) for _, name in ranked],
    )
    line = LINE * (0.3 + 0.7 * max(1 + name.count("\n") for name in names))
    top = 0.16 + BAR * len(bars)
    bottom = top + line * (half - 0.5)
    figure = Figure((sheets.WIDTH * (1 if count > 8 else 0.68), bottom + 0.6), layout="constrained")
    axes, margin = figure.subplots(), 0.04 * (count - 1)
    for place, ((rank, _), name) in enumerate(zip(ranked, names)):
        left = place < half
        x, y = (
            (1 - margin, top + line * place)
            if left
            else (count + margin, top + line * (count - 1 - place))
        )
        axes.plot([rank, rank, x], [0, y, y], color="#555555", lw=0.6, clip_on=False)
        text = f"{name} ({rank:.2f}) " if left else f" ({rank:.2f}) {name}"
        axes.text(x, y, text, ha="right" if left else "left", va="center")
    for place, (first, last) in enumerate(bars):
        ends = ranked[first][0] - margin / 4, ranked[last][0] + margin / 4
        axes.hlines(0.08 + BAR * place, *ends, color=COLOURS[0], lw=2.2, zorder=3)
    axes.set(xlim=(1 - margin, count + margin), ylim=(bottom, 0), yticks=[])
    axes.set_xticks(range(1, count + 1, 1 + (count > 20)))
    axes.xaxis.set(ticks_position="top", label_position="top")
    axes.set_xlabel(f"mean rank (1 is best); critical difference {critical:.2f}")
    axes.spines[["left", "bottom"]].set_visible(False)
    axes.spines["top"].set(visible=True, bounds=(1, count))
    return figure


def figures(board: ResultsGrid) -> Iterator[FigureSheet]:
    drawn = board.best(sheets.METHODS)
    names = [name for name in board.rows if all(name in cells for cells in board.cells)]
    if len(names) < 2 or len(blocks := _blocks(board, names)) < 2:
        return
    means, _, p = comparison.mean_ranks(blocks)
    critical = critical_difference(len(names), len(blocks))
    natural = board.columns[0].runs[0]["config"]["partition"]["kind"] == "natural"
    clients = "clients" + " of the first split" * (not natural and board.columns[0].splits > 1)
    caption = (
        f"Mean rank over {len(blocks):,} {'settings' if board.columns[1:] else clients}"
        + ("" if p is None else f" (Friedman's test: p = {p:.2g})")
        + f". A bar joins methods whose ranks differ by less than Nemenyi's critical difference at 95%, {critical:.2f}."
    )
    if len({contest.runs[0]["data_digest"] for contest in board.columns}) < len(board.columns):
        caption += (
            " Settings that are made of the same data are not independent, as both tests assume."
        )
    if left_out := len(board.rows) - len(names):
        caption += f" {left_out} method(s) lack a score in some setting, and are left out."
    if len(names) <= len(drawn):
        yield FigureSheet(
            "critical-difference", _diagram(sorted(zip(means.tolist(), names)), critical), caption
        )
