"""Draws a paper's test scores against rounds and against bytes, with a band over the seeds."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from fedkin_pipelines.report.plots import drawing, sheets
from fedkin_pipelines.report.plots.drawing import LineStyle
from fedkin_pipelines.report.plots.sheets import FigureSheet, RowStyles, scale_group
from fedkin_pipelines.report.tables.results_grid import ResultsGrid, display_scale
from fedkin_pipelines.results.folder import Summary
from fedkin_pipelines.verdict.comparison import Comparison
from fedkin_pipelines.verdict.contenders import Contender

EARLY_SHARE = 0.4
"""Scores in this first share of the rounds may fall off the panel, so that later ones show."""


class LearningCurve(NamedTuple):
    """One contender's scores, in the rounds in which every split was evaluated."""

    rounds: np.ndarray
    bytes: np.ndarray
    """The mean number of bytes sent up and down by each of those rounds."""
    scores: np.ndarray
    """The scores, [splits, rounds]."""
    is_cut: bool
    """Whether some splits were evaluated in further rounds."""


class CurveColumn(NamedTuple):
    """What one column of panels shows."""

    comparison: Comparison
    title: str
    curves: dict[str, LearningCurve]
    """Each method's curve, by its name."""


def figures(grid: ResultsGrid) -> Iterator[FigureSheet]:
    """Yield the figures against rounds, and then those against bytes."""
    methods = grid.best_rows(sheets.MAX_METHODS)
    rows = sheets.styled_rows(methods)
    columns = []
    for comparison, title, cells in zip(grid.columns, grid.panel_titles, grid.cells):
        curves = {name: _curve(comparison, cells[name]) for name in methods if name in cells}
        if curves:
            columns.append(CurveColumn(comparison, title, curves))
    for name, shown in sheets.paginate("curves-rounds", columns):
        yield _sheet(grid, name, rows, shown, by_bytes=False)
    for name, shown in sheets.paginate("curves-bytes", columns):
        yield _sheet(grid, name, rows, shown, by_bytes=True)


def _curve(comparison: Comparison, contender: Contender) -> LearningCurve:
    splits = [_evaluations(comparison, split.run) for split in contender.splits.values()]
    rounds = sorted(set.intersection(*map(set, splits)))
    values = np.array([[split[number] for number in rounds] for split in splits])
    values = values.reshape(len(splits), len(rounds), 2)  # There may be no common round.
    return LearningCurve(
        rounds=np.array(rounds),
        bytes=values[..., 0].mean(0),
        scores=values[..., 1] * display_scale(comparison),
        is_cut=any(len(split) > len(rounds) for split in splits),
    )


def _evaluations(comparison: Comparison, run: Summary) -> dict[float, tuple[float, float]]:
    """Return the bytes sent so far and the score, for each round in which a run was evaluated."""
    table = comparison.results.rounds(run["id"])

    def column(name: str) -> np.ndarray:
        return np.array(table[name].to_pylist(), float)

    total_bytes = np.nansum([column("bytes_up"), column("bytes_down")], 0).cumsum()
    points = zip(column("round"), total_bytes, column(comparison.score_name))
    return {number: (sent, score) for number, sent, score in points if not np.isnan(score)}


def _sheet(
    grid: ResultsGrid,
    name: str,
    rows: list[RowStyles],
    columns: Sequence[CurveColumn],
    by_bytes: bool,
) -> FigureSheet:
    headings = [(column.comparison, column.title) for column in columns]
    figure, panels = sheets.panel_grid(rows, headings, "bytes up and down" if by_bytes else "round")
    is_clipped = False
    for column, column_panels in zip(columns, panels.T):
        for axes, styles in zip(column_panels, rows):
            methods = [method for method in styles if method in column.curves]
            for index, method in enumerate(methods):
                _draw_curve(axes, column.curves[method], by_bytes, styles[method], index)
        top_panel = column_panels[0]  # The panels below share its axes.
        low, high = top_panel.set_ylim(_score_limits(column.comparison, columns))
        for curve in column.curves.values():
            if ((curve.scores < low) | (curve.scores > high)).any():
                is_clipped = True
        if by_bytes:
            _format_byte_axis(top_panel, column)
        else:
            drawing.use_integer_ticks(top_panel.xaxis)
    return FigureSheet(name, figure, _caption(grid, columns, by_bytes, is_clipped))


def _draw_curve(
    axes: Any, curve: LearningCurve, by_bytes: bool, style: LineStyle, index: int
) -> None:
    """Draw one curve with its band. `index` staggers its markers against the other curves'."""
    x = curve.bytes if by_bytes else curve.rounds
    if not len(x):
        return
    mean = curve.scores.mean(0)
    if by_bytes and not x.any():
        axes.axhline(mean[-1], color=style["color"], ls="--", lw=0.9)
        return
    visible = x > 0 if by_bytes else slice(None)  # A log axis has no place for 0.
    spacing = max(1, len(x) // 4)
    axes.plot(x[visible], mean[visible], markevery=(index % spacing, spacing), **style)
    lowest = curve.scores.min(0)[visible]
    highest = curve.scores.max(0)[visible]
    axes.fill_between(x[visible], lowest, highest, color=style["color"], alpha=0.12, lw=0)


def _score_limits(
    comparison: Comparison, columns: Sequence[CurveColumn]
) -> tuple[float, float] | None:
    """Return limits from the worst late mean to the best score, of all that share this scale."""
    curves = [
        curve
        for column in columns
        if scale_group(column.comparison) == scale_group(comparison)
        for curve in column.curves.values()
        if len(curve.rounds)
    ]
    if not curves:
        return None
    sign = comparison.sign
    late = [curve.scores[:, curve.rounds >= EARLY_SHARE * curve.rounds[-1]] for curve in curves]
    worst = min((sign * scores.mean(0)).min() for scores in late)
    best = max((sign * curve.scores).max() for curve in curves)
    low, high = sorted([sign * worst, sign * best])
    padding = 0.08 * (high - low)
    return (low - padding, high + padding) if high > low else None


def _format_byte_axis(axes: Any, column: CurveColumn) -> None:
    totals = [total for curve in column.curves.values() for total in curve.bytes if total > 0]
    if not totals:
        axes.set_xticks([])
        return
    middle = np.sqrt(min(totals) * max(totals))
    reach = max(np.sqrt(max(totals) / min(totals)) * 1.2, 3.5)  # At least one power of ten shows.
    axes.set(xscale="log", xlim=(middle / reach, middle * reach))
    axes.xaxis.set_major_locator(LogLocator(numticks=4))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _caption(
    grid: ResultsGrid, columns: Sequence[CurveColumn], by_bytes: bool, is_clipped: bool
) -> str:
    curves = [curve for column in columns for curve in column.curves.values()]
    against = "the bytes sent so far by all clients and the server" if by_bytes else "rounds"
    caption = (
        f"Test score against {against}. Lines are means over {grid.describe_splits()},"
        " and bands run from the lowest to the highest of them."
    )
    if is_clipped:
        caption += " The worst scores lie off the panels."
    if any(curve.is_cut for curve in curves):
        caption += " A line has only the rounds in which all of them were evaluated."
    if by_bytes and any(not curve.bytes.any() for curve in curves):
        caption += " A method that sends nothing is a dashed line at its last score."
    return caption
