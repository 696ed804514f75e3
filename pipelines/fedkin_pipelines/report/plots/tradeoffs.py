"""What a condition costs: the score against ε, the faulty share, bytes or simulated time."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from fedkin_pipelines.report.number_formats import size
from fedkin_pipelines.report.plots import drawing
from fedkin_pipelines.report.plots.drawing import Picture, canvas, picture, wrapped
from fedkin_pipelines.verdict import variants
from fedkin_pipelines.verdict.comparison import Comparison
from fedkin_pipelines.verdict.contenders import Contender

LINES = 14
Point = tuple[Comparison, Contender]


class Axis(NamedTuple):
    words: str
    sections: tuple[str, ...]
    """A sweep of any of their keys draws it."""
    along: tuple[str, ...]
    """The keys that move a point along a line. All others make another line."""
    place: Callable[[Contender], float | None]


def _share(contender: Contender) -> float:
    return (contender.runs[0]["config"].get("faulty") or {}).get("fraction", 0.0)


AXES = (
    Axis(
        "ε",
        ("privacy",),
        ("privacy.epsilon", "privacy.noise"),
        lambda c: max(c.values("epsilon"), default=None),
    ),
    Axis("the share of faulty clients", ("faulty", "aggregate"), ("faulty.fraction",), _share),
    Axis(
        "bytes up",
        ("compress",),
        ("compress.fraction", "compress.levels"),
        lambda c: c.mean("bytes_up"),
    ),
    Axis("simulated seconds", ("time",), (), lambda c: c.mean("simulated_seconds")),
)


def _settings(contender: Contender) -> dict[str, Any]:
    run = contender.runs[0]
    return variants.settings(run, True) | variants.settings(run, False)


def _lines(axis: Axis, points: Sequence[Point]) -> dict[str, list[Point]]:
    found, stems = (
        defaultdict[tuple[str, str], list[Point]](list),
        defaultdict[str, list[Any]](list),
    )
    for point in points:
        run, own = (
            point[1].runs[0],
            {k: v for k, v in _settings(point[1]).items() if k not in axis.along},
        )
        stems[stem := run["config"].get("label") or run["method"]].append(own)
        found[stem, json.dumps(own, sort_keys=True)].append(point)
    names = (
        " ".join([stem, *variants.in_words(json.loads(own), variants.varying(stems[stem]))])
        for stem, own in found
    )
    return dict(zip(variants.numbered(names), found.values()))


def _over_time(contest: Comparison, contender: Contender) -> tuple[np.ndarray, np.ndarray]:
    """Each evaluated round's clock and score, as means over the splits that have it."""
    rounds = defaultdict[int, list[Any]](list)
    for run in contender.runs:
        for row in contest.results.rounds(run["id"]).to_pylist():
            if row.get(contest.score) is not None and row.get("simulated_seconds"):
                rounds[row["round"]].append((row["simulated_seconds"], row[contest.score]))
    x, y = (
        np.array([np.mean(own, 0) for own in rounds.values() if len(own) == len(contender.runs)])
        .reshape(-1, 2)
        .T
    )
    return x, y


def _picture(axis: Axis, points: Sequence[Point]) -> Picture:
    lines, dashed = _lines(axis, points), False
    shown, (figure, axes) = (
        list(lines.items())[:LINES],
        canvas(height=3.4 + 0.1 * min(len(lines), LINES)),
    )
    for number, ((name, own), style) in enumerate(zip(shown, drawing.styles())):
        style |= {
            "label": f" {wrapped(name, 60)}",
            "ms": 5,
            "mfc": "white" if number >= len(drawing.COLOURS) else None,
        }
        placed = sorted(
            (x, c.mean(c.score), c.interval or 0)
            for _, c in own
            if (x := axis.place(c)) is not None and (x or "faulty" in axis.sections)
        )
        if not placed:
            axes.axhline(
                own[0][1].mean(own[0][1].score),
                color=style["color"],
                ls="--",
                lw=1,
                label=style["label"],
            )
            dashed = True
        elif "time" in axis.sections:
            clock, scores = _over_time(*own[0])
            axes.plot(clock, scores, markevery=[len(clock) - 1] * bool(len(clock)), lw=1.2, **style)
        else:
            axes.errorbar(*np.array(placed).T, lw=1.2, elinewidth=0.6, **style)
    axes.set(xlabel=axis.words, ylabel=points[0][0].score.replace("_", " "))
    low, high = axes.dataLim.intervalx
    if "faulty" not in axis.sections and 0 < 8 * low < high:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda x, _: size(x) if "compress" in axis.sections else f"{x:g}")
    )
    figure.legend(
        loc="outside lower center",
        ncols=max(1, min(3, 76 // (6 + max(len(name) for name, _ in shown)))),
    )
    caption = "Means over the splits" + (
        "." if "time" in axis.sections else ", with 95% intervals."
    )
    caption += " Only honest clients are scored." * ("faulty" in axis.sections)
    caption += (
        " A dashed line is a run without this condition, or one that spends nothing." * dashed
    )
    caption += f" These are the first {LINES} of {len(lines)} lines." * (len(lines) > LINES)
    return picture(figure, f"Score against {axis.words}", caption)


def pictures(every: Sequence[Comparison]) -> Iterator[Picture]:
    by_score = defaultdict[str, list[Point]](list)
    for contest in every:
        by_score[contest.score] += [(contest, own) for own in contest.scored if not own.is_blend]
    for points in filter(None, by_score.values()):
        varied = {
            key.partition(".")[0] for key in variants.varying([_settings(own) for _, own in points])
        }
        for axis in AXES:
            compared = (
                "time" in axis.sections and len(points) > 1
            )  # methods differ in time under any devices
            if (compared or varied.intersection(axis.sections)) and any(
                axis.place(own) is not None for _, own in points
            ):
                yield _picture(axis, points)
