"""ROC and calibration curves, or their like for the task, with the sites joined and alone."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy

from fedkin.tasks import binary
from fedkin.tasks.classification import Classification
from fedkin.tasks.task import Task
from fedkin_pipelines.report.plots import drawing
from fedkin_pipelines.report.plots.drawing import GREY, HEAT, Picture, canvas, picture, short
from fedkin_pipelines.results.predictions import Predictions
from fedkin_pipelines.verdict.evidence import by_client
from fedkin_pipelines.verdict.joining import JoiningVerdict

GRID, BANDS, CLASSES = np.linspace(0, 1, 201), 10, 30
Sides = dict[str, list[Predictions]]
"""For each contender, the test rows of each client and fold."""


def pictures(joining: JoiningVerdict) -> Iterator[Picture]:
    task, sides = joining.contest.task, Sides()
    for contender in [*joining.joined[:1], *joining.alone[:1]] or [joining.contest.leader]:
        splits = [split for split in joining.first_seed(contender) if split.has_predictions]
        name = f"{'joined' if contender.role == 'federated' else contender.role} ({short(contender.label)})"
        sides[name] = [own for split in splits for _, own in by_client(split.test_predictions())]
    if all(sides.values()):
        yield from DRAWN["risks" if "auroc" in task.measures else task.plot](task, sides)


def _joined(parts: list[Predictions]) -> Predictions:
    return Predictions(*map(np.concatenate, zip(*parts)))


def _lines(lines: dict[str, Any], diagonal: bool, markers: bool, **settings: Any) -> Any:
    figure, axes = canvas()
    for (name, (x, y)), style, dashes in zip(lines.items(), drawing.styles(), ("-", "--")):
        axes.plot(x, y, label=name, ls=dashes, lw=1.6, ms=4 * markers, **style)
    if diagonal:
        ends = np.concatenate([np.ravel(line) for line in lines.values()])
        axes.plot(*[[ends.min(), ends.max()]] * 2, color=GREY, lw=0.8, zorder=1)
    axes.set(**settings)
    axes.legend()
    return figure


def _calibration(pairs: dict[str, tuple[np.ndarray, np.ndarray]], said: str, seen: str) -> Picture:
    def banded(predicted: np.ndarray, observed: np.ndarray) -> np.ndarray:
        edges = np.quantile(
            predicted, np.linspace(0, 1, min(BANDS, 2 + len(predicted) // 20) + 1)[1:-1]
        )
        band = np.unique(edges.searchsorted(predicted), return_inverse=True)[1]
        return np.array([np.bincount(band, x) for x in (predicted, observed)]) / np.bincount(band)

    figure = _lines(
        {name: banded(*pair) for name, pair in pairs.items()}, True, True, xlabel=said, ylabel=seen
    )
    caption = "Test rows in bands of equal size, by their prediction. On the grey line, predictions are right on average."
    return picture(figure, "Calibration", caption)


def _outcomes(
    task: Task, held: Predictions, ranked: bool = False
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each outcome's risks, or if they are to be `ranked` its log odds, and whether it happened."""
    predictions, flags = held.predictions, held.labels
    if isinstance(task, Classification):
        predictions, flags = task.of_outcome(predictions), flags[:, None] == task.positive
    risks = binary.rankings(predictions, flags) if ranked else predictions
    yield from ((risk[flag >= 0], flag[flag >= 0] > 0) for risk, flag in zip(risks.T, flags.T))


def _roc(risk: np.ndarray, yes: np.ndarray) -> np.ndarray:
    level = np.unique(-risk, return_inverse=True)[1]
    false, true = (
        np.append(0, np.bincount(level, side).cumsum() / side.sum()) for side in (~yes, yes)
    )
    return np.interp(GRID, false, true)


def _risks(task: Task, sides: Sides) -> Iterator[Picture]:
    lines = {}
    for name, parts in sides.items():
        own = [
            pair
            for part in parts
            for pair in _outcomes(task, part, ranked=True)
            if 0 < pair[1].sum() < len(pair[1])
        ]
        if own:
            mean = np.average([_roc(*pair) for pair in own], 0, [len(risk) for risk, _ in own])
            lines[name] = np.append(0, GRID), np.append(0, mean)
    if lines:
        figure = _lines(
            lines, True, False, xlabel="false alarms (1 − specificity)", ylabel="sensitivity"
        )
        caption = "The mean of the sites' own curves, weighted by their test rows. The grey line is a coin toss."
        yield picture(figure, "ROC curve", caption)
    pairs: Any = {
        k: tuple(map(np.concatenate, zip(*_outcomes(task, _joined(parts)))))
        for k, parts in sides.items()
    }
    yield _calibration(pairs, "predicted risk", "share with the outcome")


def _classes(task: Task, sides: Sides) -> Iterator[Picture]:
    held = {name: _joined(parts) for name, parts in sides.items()}
    if task.classes <= CLASSES:
        (name, first), counts = next(iter(held.items())), np.zeros((task.classes, task.classes))
        np.add.at(counts, (first.labels, first.predictions.argmax(1)), 1)
        figure, axes = canvas()
        image = axes.imshow(
            counts / counts.sum(1, keepdims=True).clip(1),
            cmap=HEAT,
            vmin=0,
            vmax=1,
            interpolation="none",
        )
        figure.colorbar(image, label="share of the true class")
        names = [short(label, 14) for label in task.labels]
        axes.set_xticks(range(task.classes), names, rotation=90 * (max(map(len, names)) > 2))
        axes.set_yticks(range(task.classes), names)
        axes.set(xlabel="predicted", ylabel="true")
        yield picture(figure, "Which classes are confused", f"All test rows, {name}.")
    pairs = {
        name: (own.predictions.max(1), own.predictions.argmax(1) == own.labels)
        for name, own in held.items()
    }
    yield _calibration(pairs, "probability of the predicted class", "share that is right")


def _measurements(_: Task, sides: Sides) -> Iterator[Picture]:
    pairs = {
        name: ((own := _joined(parts)).predictions[:, 0], own.labels)
        for name, parts in sides.items()
    }
    lines = {
        name: (np.quantile(abs(p - y), GRID[:-4]), GRID[:-4]) for name, (p, y) in pairs.items()
    }
    figure = _lines(
        lines,
        False,
        False,
        xlabel="error, in the outcome's units",
        ylabel="share of rows within it",
    )
    yield picture(
        figure, "How close the predictions come", "All test rows. Up and to the left is better."
    )
    yield _calibration(pairs, "predicted value", "mean true value")


def _times(_: Task, sides: Sides) -> Iterator[Picture]:
    for name, parts in sides.items():
        thirds = np.concatenate(
            [3 * (scipy.stats.rankdata(x.predictions[:, 0]) - 0.5) // len(x.labels) for x in parts]
        )
        labels, (figure, axes) = _joined(parts).labels, canvas()
        for third, (words, style) in enumerate(zip(("low", "middle", "high"), drawing.styles())):
            if len(own := labels[thirds == third]):
                times = GRID * own[:, 0].max()
                free = scipy.stats.ecdf(
                    scipy.stats.CensoredData.right_censored(own[:, 0], own[:, 1] == 0)
                ).sf.evaluate(times)
                axes.step(
                    times,
                    free,
                    where="post",
                    label=f"{words} predicted risk",
                    markevery=40,
                    ms=4,
                    **style,
                )
        axes.set(xlabel="time", ylabel="share still without the event", ylim=(0, 1.02))
        axes.legend()
        caption = "Kaplan–Meier curves of each site's test rows, in thirds by predicted risk. Further apart is better."
        yield picture(figure, f"Survival by predicted risk, {name}", caption)


def _masks(task: Task, sides: Sides) -> Iterator[Picture]:
    dice = {name: task.columns(*_joined(parts)[-2:])["dice"] for name, parts in sides.items()}
    lines = {name: (np.quantile(own, GRID), 1 - GRID) for name, own in dice.items()}
    figure = _lines(lines, False, False, xlabel="Dice", ylabel="share of images that reach it")
    yield picture(
        figure, "How well images are outlined", "All test images. Up and to the right is better."
    )


def _texts(task: Task, sides: Sides) -> Iterator[Picture]:
    rows = {name: _joined(parts).predictions for name, parts in sides.items()}
    lines = {name: (np.quantile(own[:, 2] / own[:, 1], GRID), GRID) for name, own in rows.items()}
    figure = _lines(
        lines, False, False, xlabel="loss of a token", ylabel="share of rows that stay below it"
    )
    yield picture(
        figure, "How well texts are foreseen", "All test rows. Up and to the left is better."
    )


DRAWN: dict[str, Callable[[Task, Sides], Iterator[Picture]]] = {
    "risks": _risks,
    "classes": _classes,
    "measurements": _measurements,
    "times": _times,
    "masks": _masks,
    "texts": _texts,
}
