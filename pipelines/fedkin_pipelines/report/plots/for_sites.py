"""Draws what those who decide on joining need: each site's gain, and what predictions rest on."""

from collections.abc import Iterator

import numpy as np

from fedkin_pipelines.report.plots import prediction_curves
from fedkin_pipelines.report.plots.drawing import (
    COLOURS,
    HEIGHT,
    Picture,
    canvas,
    picture,
    shortened,
)
from fedkin_pipelines.results.folder import IMPORTANCE
from fedkin_pipelines.results.tables import read_table
from fedkin_pipelines.verdict.comparison import Comparison
from fedkin_pipelines.verdict.joining import HARMS, PAYS, UNCLEAR, JoiningVerdict, SiteAnswer

MAX_SITES = 30
MAX_COLUMNS = 20
ROW_HEIGHT = 0.17
"""The inches that one site or one column takes."""
ANSWER_STYLES = {PAYS: (COLOURS[0], "s"), UNCLEAR: ("#777777", "o"), HARMS: (COLOURS[1], "v")}
"""The colour and the marker of each answer."""


def pictures(verdict: JoiningVerdict) -> Iterator[Picture]:
    """Yield the sites' gains, the curves of the predictions, and the importance of the inputs."""
    judged_sites = [site for site in verdict.sites if site.low is not None]
    if judged_sites:
        yield _forest_plot(verdict.comparison, judged_sites)
    if len(judged_sites) > MAX_SITES:
        yield _gain_histogram(verdict)
    if verdict.comparison.scored:
        yield from prediction_curves.pictures(verdict)
        yield from _importance(verdict.comparison)


def gain_label(comparison: Comparison) -> str:
    """Name an improvement, such as `gain in accuracy` or `fall in RMSE`."""
    change = "gain" if comparison.sign > 0 else "fall"
    return f"{change} in {comparison.measure.words}"


def _forest_plot(comparison: Comparison, judged_sites: list[SiteAnswer]) -> Picture:
    largest = sorted(judged_sites, key=lambda site: -site.rows)[:MAX_SITES]
    sites = sorted(largest, key=lambda site: -(site.gain or 0))
    figure, axes = canvas(height=max(HEIGHT, ROW_HEIGHT * len(sites) + 1))
    axes.axvline(0, color="black", lw=0.8)
    for answer, (colour, marker) in ANSWER_STYLES.items():
        rows = [row for row, site in enumerate(sites) if site.answer == answer]
        if not rows:
            continue
        lows = [sites[row].low for row in rows]
        highs = [sites[row].high for row in rows]
        gains = [sites[row].gain for row in rows]
        axes.hlines(rows, lows, highs, color=colour, lw=1.4)
        axes.plot(gains, rows, marker, color=colour, ms=5, label=answer)
    names = [f"{shortened(site.client, 22)} ({site.rows:,})" for site in sites]
    axes.set_yticks(range(len(sites)), names)
    axes.set(
        xlabel=f"{gain_label(comparison)}\n← better alone | better joined →",
        ylim=(len(sites) - 0.5, -0.5),
    )
    figure.legend(loc="outside upper right", ncols=3)
    caption = (
        "Each site, with its rows. A line is a 95% interval;"
        " one that crosses 0 leaves the answer unclear."
    )
    if len(judged_sites) > MAX_SITES:
        caption += f" These are the {MAX_SITES} largest of {len(judged_sites):,} sites."
    return picture(figure, "What each site gains by joining", caption)


def _gain_histogram(verdict: JoiningVerdict) -> Picture:
    gains: dict[str, list[float]] = {answer: [] for answer in ANSWER_STYLES}
    for site in verdict.sites:
        if site.gain is not None:
            gains[site.answer].append(site.gain)
    figure, axes = canvas()
    axes.hist(
        list(gains.values()),
        bins=25,
        stacked=True,
        color=[colour for colour, _ in ANSWER_STYLES.values()],
        label=list(gains),
        histtype="stepfilled",
    )
    axes.axvline(0, color="black", lw=0.8)
    axes.set(xlabel=gain_label(verdict.comparison), ylabel="sites")
    figure.legend(loc="outside upper right", ncols=3)
    return picture(figure, "The gains of all sites", "A small site's gain varies widely by chance.")


def _importance(comparison: Comparison) -> Iterator[Picture]:
    """Yield the leader's permutation importance, if that was measured."""
    path = comparison.results.path(comparison.leader.runs[0]["id"], IMPORTANCE)
    if not path.exists():
        return
    rows = [row for row in read_table(path).to_pylist() if row["importance"] is not None]
    if not rows:
        return
    shown = sorted(rows, key=lambda row: -row["importance"])[:MAX_COLUMNS]
    figure, axes = canvas(height=max(HEIGHT, ROW_HEIGHT * len(shown) + 0.8))
    axes.barh(np.arange(len(shown)), [row["importance"] for row in shown], color=COLOURS[0])
    axes.axvline(0, color="black", lw=0.8)
    axes.set_yticks(range(len(shown)), [shortened(row["column"], 24) for row in shown])
    worsening = "fall" if comparison.sign > 0 else "rise"
    axes.set(
        xlabel=f"{worsening} in {comparison.measure.words} when the column is shuffled",
        ylim=(len(shown) - 0.4, -0.6),
    )
    caption = (
        f"Permutation importance under {comparison.leader.label}, on one split's test rows."
        " It shows what the model uses, not what causes the outcome;"
        " columns that say the same thing hide each other."
    )
    if len(rows) > MAX_COLUMNS:
        caption += f" These are the first {MAX_COLUMNS} of {len(rows)}."
    yield picture(figure, "Which inputs the predictions rest on", caption)
