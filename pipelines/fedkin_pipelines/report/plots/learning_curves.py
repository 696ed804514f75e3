"""The test score against rounds and against bytes, with a band over the seeds."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from fedkin_pipelines.report.plots import drawing, sheets
from fedkin_pipelines.report.plots.sheets import FigureSheet, kind
from fedkin_pipelines.report.tables.results_grid import ResultsGrid, scale
from fedkin_pipelines.verdict.comparison import Comparison
from fedkin_pipelines.verdict.contenders import Contender

EARLY = 0.4
"""Scores in this first share of the rounds may fall off the panel, so that the last ones can be told apart."""


class Curve(NamedTuple):
    rounds: np.ndarray
    bytes: np.ndarray
    """Sent so far, up and down."""
    scores: np.ndarray
    """[splits, points]"""
    cut: bool
    """Whether some splits have further rounds."""


def curve(contest: Comparison, contender: Contender) -> Curve:
    """In the rounds in which every split has a score."""
    found = []
    for split in contender.splits.values():
        table = contest.results.rounds(split.run["id"])
        names = ("round", contest.score, "bytes_up", "bytes_down")
        rounds, scores, *sent = (np.array(table[name].to_pylist(), float) for name in names)
        points = zip(rounds, np.nansum(sent, 0).cumsum(), scores)
        found.append(
            {round: (so_far, score) for round, so_far, score in points if not np.isnan(score)}
        )
    rounds = np.array(sorted(set.intersection(*map(set, found))))
    values = np.array([[own[round] for round in rounds] for own in found]).reshape(
        len(found), len(rounds), 2
    )
    return Curve(
        rounds,
        values[..., 0].mean(0),
        values[..., 1] * scale(contest),
        max(map(len, found)) > len(rounds),
    )


def _draw(axes: Any, own: Curve, by_bytes: bool, style: dict[str, Any], place: int) -> None:
    x, mean = own.bytes if by_bytes else own.rounds, own.scores.mean(0)
    if len(x) and not x.any() and by_bytes:
        axes.axhline(mean[-1], color=style["color"], ls="--", lw=0.9)
    elif len(x):
        kept = x > 0 if by_bytes else slice(None)
        every = max(1, len(x) // 4)
        axes.plot(x[kept], mean[kept], markevery=(place % every, every), **style)
        low, high = own.scores.min(0)[kept], own.scores.max(0)[kept]
        axes.fill_between(x[kept], low, high, color=style["color"], alpha=0.12, lw=0)


def _limits(curves: list[Curve], sign: int) -> tuple[float, float] | None:
    late = [
        own.scores[:, own.rounds >= EARLY * own.rounds[-1]] for own in curves if len(own.rounds)
    ]
    if not late:
        return None
    worst = min((sign * own.mean(0)).min() for own in late)
    best = max((sign * own.scores).max() for own in curves if len(own.rounds))
    low, high = sorted([sign * worst, sign * best])
    return (low - 0.08 * (high - low), high + 0.08 * (high - low)) if high > low else None


def figures(board: ResultsGrid) -> Iterator[FigureSheet]:
    rows, columns = sheets.looks(board.best(sheets.METHODS)), []
    for contest, heading, cells in zip(board.columns, board.headings, board.cells):
        own = {name: curve(contest, cells[name]) for row in rows for name in row if name in cells}
        columns += [(contest, heading if board.columns[1:] else board.common, own)] * bool(own)
    for by_bytes, stem, xlabel in (
        (False, "curves-rounds", "round"),
        (True, "curves-bytes", "bytes up and down"),
    ):
        for name, shown in sheets.files(stem, columns):
            figure, panels = sheets.grid(rows, [own[:2] for own in shown], xlabel)
            clipped = False
            for (contest, _, curves), column in zip(shown, panels.T):
                for axes, row in zip(column, rows):
                    for place, method in enumerate(name for name in row if name in curves):
                        _draw(axes, curves[method], by_bytes, row[method], place)
                alike = [
                    x
                    for other, _, own in shown
                    for x in own.values()
                    if kind(other) == kind(contest)
                ]
                low, high = column[0].set_ylim(_limits(alike, contest.sign))
                clipped |= any(
                    ((own.scores < low) | (own.scores > high)).any() for own in curves.values()
                )
                if not by_bytes:
                    drawing.whole_numbers(column[0].xaxis)
                elif sent := [x for own in curves.values() for x in own.bytes if x > 0]:
                    _in_bytes(column[0], min(sent), max(sent))
                else:
                    column[0].set_xticks([])
            caption = (
                f"Test score against {'the bytes sent so far by all clients and the server' if by_bytes else 'rounds'}."
                f" Lines are means over {board.splits()}, and bands run from the lowest to the highest of them."
            )
            caption += " The worst scores lie off the panels." * clipped
            if any(own.cut for _, _, curves in shown for own in curves.values()):
                caption += " A line has only the rounds in which all of them were evaluated."
            silent = any(not own.bytes.any() for _, _, curves in shown for own in curves.values())
            dashed = " A method that sends nothing is a dashed line at its last score."
            yield FigureSheet(name, figure, caption + dashed * (by_bytes and silent))


def _in_bytes(axes: Any, least: float, most: float) -> None:
    middle, reach = (
        np.sqrt(least * most),
        max(np.sqrt(most / least) * 1.2, 3.5),
    )  # at least one power of ten
    axes.set(xscale="log", xlim=(middle / reach, middle * reach))
    axes.xaxis.set_major_locator(LogLocator(numticks=4))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(NullFormatter())
