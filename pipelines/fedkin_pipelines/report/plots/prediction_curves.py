"""Draws ROC and calibration curves, or their like for the task, with the sites joined and alone."""

from collections.abc import Callable, Iterator

import numpy as np
import scipy
from matplotlib.figure import Figure

from fedkin.tasks import binary
from fedkin.tasks.classification import Classification
from fedkin.tasks.task import Task
from fedkin_pipelines.report.plots import drawing
from fedkin_pipelines.report.plots.drawing import GREY, Picture, canvas, picture, shortened
from fedkin_pipelines.results.predictions import Predictions
from fedkin_pipelines.verdict.evidence import by_client
from fedkin_pipelines.verdict.joining import JoiningVerdict

GRID = np.linspace(0, 1, 201)
"""The points at which curves are evaluated."""
MAX_BANDS = 10
MAX_CLASSES = 30

Arms = dict[str, list[Predictions]]
"""The test rows of each client and fold, by the name of the contender that predicted them."""
Pair = tuple[np.ndarray, np.ndarray]
"""Two arrays of equal length, such as a line's x and y."""


def pictures(verdict: JoiningVerdict) -> Iterator[Picture]:
    """Yield the task's curves for the chosen method and baseline, if they have predictions."""
    contenders = [*verdict.federated[:1], *verdict.baselines[:1]] or [verdict.comparison.leader]
    arms: Arms = {}
    for contender in contenders:
        side = "joined" if contender.role == "federated" else contender.role
        splits = [split for split in verdict.disjoint_splits(contender) if split.has_predictions]
        parts = [rows for split in splits for _, rows in by_client(split.test_predictions())]
        if not parts:
            return
        arms[f"{side} ({shortened(contender.label)})"] = parts
    task = verdict.comparison.task
    predicts_risks = "auroc" in task.measures
    draw = PLOTS["risks" if predicts_risks else task.plot]
    yield from draw(task, arms)


def _concatenated(parts: list[Predictions]) -> Predictions:
    return Predictions(*(np.concatenate(column) for column in zip(*parts)))


def _pooled(arms: Arms) -> dict[str, Predictions]:
    return {name: _concatenated(parts) for name, parts in arms.items()}


def _line_plot(
    lines: dict[str, Pair],
    xlabel: str,
    ylabel: str,
    diagonal: bool = False,
    marker_size: int = 0,
) -> Figure:
    """Draw one or two named lines, of which the second is dashed."""
    figure, axes = canvas()
    for (name, (x, y)), style, dashes in zip(lines.items(), drawing.styles(), ("-", "--")):
        axes.plot(x, y, label=name, ls=dashes, lw=1.6, ms=marker_size, **style)
    if diagonal:
        coordinates = np.concatenate([np.ravel(line) for line in lines.values()])
        ends = [coordinates.min(), coordinates.max()]
        axes.plot(ends, ends, color=GREY, lw=0.8, zorder=1)
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.legend()
    return figure


def _calibration(pairs: dict[str, Pair], xlabel: str, ylabel: str) -> Picture:
    """Draw the observed against the predicted values, which `pairs` has for each row."""
    lines = {name: _band_means(*pair) for name, pair in pairs.items()}
    figure = _line_plot(lines, xlabel, ylabel, diagonal=True, marker_size=4)
    caption = (
        "Test rows in bands of equal size, by their prediction."
        " On the grey line, predictions are right on average."
    )
    return picture(figure, "Calibration", caption)


def _band_means(predicted: np.ndarray, observed: np.ndarray) -> Pair:
    """Sort rows into bands by their prediction, and return both means of each band."""
    bands = min(MAX_BANDS, 2 + len(predicted) // 20)
    inner_edges = np.quantile(predicted, np.linspace(0, 1, bands + 1)[1:-1])
    _, band_of_row = np.unique(inner_edges.searchsorted(predicted), return_inverse=True)
    sizes = np.bincount(band_of_row)
    return np.bincount(band_of_row, predicted) / sizes, np.bincount(band_of_row, observed) / sizes


def _risk_pictures(task: Task, arms: Arms) -> Iterator[Picture]:
    lines = {}
    for name, parts in arms.items():
        curve = _mean_roc_curve(task, parts)
        if curve:
            lines[name] = curve
    if lines:
        figure = _line_plot(lines, "false alarms (1 − specificity)", "sensitivity", diagonal=True)
        caption = (
            "The mean of the sites' own curves, weighted by their test rows."
            " The grey line is a coin toss."
        )
        yield picture(figure, "ROC curve", caption)

    pairs = {}
    for name, rows in _pooled(arms).items():
        risks, happened = zip(*_outcomes(task, rows))
        pairs[name] = (np.concatenate(risks), np.concatenate(happened))
    yield _calibration(pairs, "predicted risk", "share with the outcome")


def _outcomes(task: Task, rows: Predictions, log_odds: bool = False) -> Iterator[Pair]:
    """Yield each outcome's risks, or log odds, and whether it happened, where that is known."""
    predictions = rows.predictions
    flags = rows.labels
    if isinstance(task, Classification):
        predictions = task.of_outcome(predictions)
        flags = flags[:, None] == task.positive
    risks = binary.rankings(predictions, flags) if log_odds else predictions
    for risk, flag in zip(risks.T, flags.T):
        is_known = flag >= 0
        yield risk[is_known], flag[is_known] > 0


def _mean_roc_curve(task: Task, parts: list[Predictions]) -> Pair | None:
    """Average the curves of all parts and outcomes that have both classes, weighted by rows."""
    curves = []
    sizes = []
    for rows in parts:
        for risk, happened in _outcomes(task, rows, log_odds=True):
            if 0 < happened.sum() < len(happened):
                curves.append(_roc_curve(risk, happened))
                sizes.append(len(risk))
    if not curves:
        return None
    mean = np.average(curves, axis=0, weights=sizes)
    return np.append(0, GRID), np.append(0, mean)


def _roc_curve(risk: np.ndarray, happened: np.ndarray) -> np.ndarray:
    """Return the true positive rate at each false positive rate of `GRID`."""
    _, level = np.unique(-risk, return_inverse=True)

    def share_flagged(is_counted: np.ndarray) -> np.ndarray:
        return np.append(0, np.bincount(level, is_counted).cumsum() / is_counted.sum())

    return np.interp(GRID, share_flagged(~happened), share_flagged(happened))


def _class_pictures(task: Task, arms: Arms) -> Iterator[Picture]:
    pooled = _pooled(arms)
    if task.classes <= MAX_CLASSES:
        first = next(iter(pooled))
        yield _confusion_matrix(task, first, pooled[first])
    pairs = {
        name: (rows.predictions.max(1), rows.predictions.argmax(1) == rows.labels)
        for name, rows in pooled.items()
    }
    yield _calibration(pairs, "probability of the predicted class", "share that is right")


def _confusion_matrix(task: Task, name: str, rows: Predictions) -> Picture:
    counts = np.zeros((task.classes, task.classes))
    np.add.at(counts, (rows.labels, rows.predictions.argmax(1)), 1)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    figure, axes = canvas()
    image = axes.imshow(shares, cmap=drawing.COLOUR_MAP, vmin=0, vmax=1, interpolation="none")
    figure.colorbar(image, label="share of the true class")
    classes = [shortened(label, 14) for label in task.labels]
    rotation = 90 if max(map(len, classes)) > 2 else 0
    axes.set_xticks(range(task.classes), classes, rotation=rotation)
    axes.set_yticks(range(task.classes), classes)
    axes.set(xlabel="predicted", ylabel="true")
    return picture(figure, "Which classes are confused", f"All test rows, {name}.")


def _measurement_pictures(task: Task, arms: Arms) -> Iterator[Picture]:
    pairs = {name: (rows.predictions[:, 0], rows.labels) for name, rows in _pooled(arms).items()}
    shares = GRID[:-4]  # The largest 2% of the errors would stretch the axis.
    lines = {
        name: (np.quantile(abs(predicted - observed), shares), shares)
        for name, (predicted, observed) in pairs.items()
    }
    figure = _line_plot(lines, "error, in the outcome's units", "share of rows within it")
    caption = "All test rows. Up and to the left is better."
    yield picture(figure, "How close the predictions come", caption)
    yield _calibration(pairs, "predicted value", "mean true value")


def _survival_pictures(task: Task, arms: Arms) -> Iterator[Picture]:
    caption = (
        "Kaplan–Meier curves of each site's test rows, in thirds by predicted risk."
        " Further apart is better."
    )
    for name, parts in arms.items():
        tertiles = np.concatenate([_risk_tertiles(rows) for rows in parts])
        labels = _concatenated(parts).labels
        figure, axes = canvas()
        for tertile, (level, style) in enumerate(zip(("low", "middle", "high"), drawing.styles())):
            group = labels[tertiles == tertile]
            if len(group):
                times, survival = _kaplan_meier(group)
                label = f"{level} predicted risk"
                axes.step(times, survival, where="post", label=label, markevery=40, ms=4, **style)
        axes.set(xlabel="time", ylabel="share still without the event", ylim=(0, 1.02))
        axes.legend()
        yield picture(figure, f"Survival by predicted risk, {name}", caption)


def _risk_tertiles(rows: Predictions) -> np.ndarray:
    """Return the third, from 0 to 2, in which each row's predicted risk lies."""
    ranks = scipy.stats.rankdata(rows.predictions[:, 0])
    return 3 * (ranks - 0.5) // len(rows.labels)


def _kaplan_meier(labels: np.ndarray) -> Pair:
    """Return times and the share without the event by then, from labels [rows, 2]."""
    durations, events = labels.T
    data = scipy.stats.CensoredData.right_censored(durations, events == 0)
    times = GRID * durations.max()
    return times, scipy.stats.ecdf(data).sf.evaluate(times)


def _mask_pictures(task: Task, arms: Arms) -> Iterator[Picture]:
    lines = {}
    for name, rows in _pooled(arms).items():
        dice = task.columns(rows.predictions, rows.labels)["dice"]
        lines[name] = (np.quantile(dice, GRID), 1 - GRID)
    figure = _line_plot(lines, "Dice", "share of images that reach it")
    caption = "All test images. Up and to the right is better."
    yield picture(figure, "How well images are outlined", caption)


def _text_pictures(task: Task, arms: Arms) -> Iterator[Picture]:
    lines = {}
    for name, rows in _pooled(arms).items():
        tokens = rows.predictions[:, 1]
        summed_loss = rows.predictions[:, 2]
        lines[name] = (np.quantile(summed_loss / tokens, GRID), GRID)
    figure = _line_plot(lines, "loss of a token", "share of rows that stay below it")
    caption = "All test rows. Up and to the left is better."
    yield picture(figure, "How well texts are foreseen", caption)


PLOTS: dict[str, Callable[[Task, Arms], Iterator[Picture]]] = {
    "risks": _risk_pictures,
    "classes": _class_pictures,
    "measurements": _measurement_pictures,
    "times": _survival_pictures,
    "masks": _mask_pictures,
    "texts": _text_pictures,
}
"""The function that draws each kind of plot that `Task.plot` can name."""
