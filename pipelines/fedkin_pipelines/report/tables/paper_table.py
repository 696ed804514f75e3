"""One table of methods against settings, with a caption that says how to read it."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from fedkin_pipelines.config.sections import SHARED_CHOICE
from fedkin_pipelines.report.number_formats import NONE
from fedkin_pipelines.report.tables import markup
from fedkin_pipelines.report.tables.results_grid import ResultsGrid, axis_name, digits, scale
from fedkin_pipelines.report.words import listed
from fedkin_pipelines.verdict import comparison, variants
from fedkin_pipelines.verdict.comparison import Comparison
from fedkin_pipelines.verdict.contenders import Contender

BEST, TOP, TIED, UNSURE, PARTIAL, FAILED = "best", "top", "tied", "unsure", "partial", "failed"
SIGNS = {TIED: "†", UNSURE: "?", PARTIAL: "‡"}
MARKS = {comparison.TIE: TIED, comparison.CLOSE: TIED, comparison.UNKNOWN: UNSURE}
NOT_OF_SCORES = (
    "train.keep_predictors",
    "train.checkpoint_every",
    "train.layer_study",
    "train.engine",
    "code",
)


def _marks(contest: Comparison) -> dict[str, list[str]]:
    found = {variant.name: [FAILED] for variant in contest.setting.variants}
    found |= {contender.label: [] for contender in contest.listed}
    for own in contest.scored:
        if len(contest.scored) > 1 and (mark := _mark(contest, own)):
            found[own.label].append(mark)
        if len(own.splits) < contest.splits:
            found[own.label].append(PARTIAL)
    return found


def _mark(contest: Comparison, contender: Contender) -> str | None:
    """The top of a column is called best only if validation rows chose it too."""
    if contest.equals_top(contender):
        return BEST if contender.standing == comparison.BEST else TOP
    return MARKS.get(contest.standing_to_top(contender))


def _cell(contest: Comparison, contender: Contender | None, marks: list[str]) -> str:
    if contender is None:
        return FAILED if marks else NONE
    figures = (contender.mean(contest.score), contender.interval)
    text = " ± ".join(
        f"{x * scale(contest):z.{digits(contest)}f}" for x in figures if x is not None
    )
    text += "".join(SIGNS.get(mark, "") for mark in marks)
    return markup.Bold(text) if BEST in marks or TOP in marks else text


def _scored(board: ResultsGrid) -> str:
    measures = set(map(axis_name, board.columns))
    what = measures.pop() if len(measures) == 1 else "test scores"
    whose = {
        "each client's own model" if contest.personal else "the shared model"
        for contest in board.columns
    }
    rounds = {
        run["config"]["train"].get("select", "last")
        for contest in board.columns
        for run in contest.runs
    }
    when = {"last": "after the last round", "validation": "in the best round by validation"}
    text = f"T{what[1:]} of {' or '.join(sorted(whose))} {' or '.join(when[x] for x in sorted(rounds))}"
    lower = all(contest.sign < 0 for contest in board.columns)
    return text + f" ({board.common})" * bool(board.common) + "; lower is better" * lower + "."


def _tuning(board: ResultsGrid) -> str:
    trials = Counter(trial.get("run") for trial in board.results.summary["tuning"])
    runs = [(c.label, run) for contest in board.columns for c in contest.listed for run in c.runs]
    if not any(run["tuned"] for _, run in runs):
        return "Nothing is tuned."
    counts = defaultdict[str, set[int]](set)
    for name, run in runs:
        counts[name] |= {trials[run["id"]]} - {0}
    having = defaultdict[str, list[str]](list)
    for name, own in counts.items():
        having[" to ".join(map(str, sorted({min(own), max(own)}))) if own else "none"].append(name)
    if set(having) == {"none"}:
        return "Settings are chosen on validation rows."
    if len(having) == 1:
        return f"Each method is tuned on validation rows in {next(iter(having))} trials."
    return f"Trials on validation rows: {'; '.join(f'{count} for {listed(own)}' for count, own in having.items())}."


def _unlike(board: ResultsGrid) -> list[str]:
    """Keys in which cells differ, and which neither a row's name nor a column's shows."""
    values = defaultdict[tuple[str, str], set[str]](set)
    every = [
        x
        for contest in board.columns
        for x in contest.setting.variants
        if "blends" not in x.runs[0]
    ]
    of_models = dict.fromkeys(
        key for variant in every for key in variant.settings if key.startswith("model.")
    )
    for variant in every:
        for key, value in (
            of_models | variant.settings
        ).items():  # a model's options are absent at their defaults
            if key not in ("method", *NOT_OF_SCORES, *variant.said) and value not in (
                variants.TUNED,
                variants.IDLE,
            ):
                model = str(variant.settings.get("model.name")) * (
                    key in of_models and key != "model.name"
                )
                values[key, variant.name if key.startswith("method.") else model].add(
                    json.dumps(value)
                )
    return list(dict.fromkeys(key for (key, _), own in values.items() if len(own) > 1))


def _baselines(board: ResultsGrid) -> Iterator[str]:
    """Give the scores of the further ways of working alone, column by column, since they have no row."""
    for label in dict.fromkeys(
        baseline.label for contest in board.columns for baseline in contest.baselines
    ):
        cells = []
        for contest in board.columns:
            baseline = next((other for other in contest.baselines if other.label == label), None)
            cells.append(_cell(contest, baseline, []))
        yield f"Working alone ({label}) scores {'; '.join(cells)}."


def _caption(board: ResultsGrid, marks: set[str], bold: str) -> Iterator[str]:
    yield _scored(board)
    many = max(contest.splits for contest in board.columns) > 1
    yield f"Mean over {board.splits()}" if many else "One split"
    covers = (
        "the test rows and training, and allows for rows that splits share"
        if many
        else "the test rows alone"
    )
    yield f"± half the width of a 95% confidence interval, which covers {covers}."
    if marks & {BEST, TOP}:
        yield f"{bold}: the top mean of its column."
    meanings = {
        TIED: "†: within noise of the top, and surely within 5 points of it, or 5% of an error.",
        UNSURE: "?: too few rows or seeds to tell whether it is behind the top.",
        PARTIAL: "‡: has a score on only some splits.",
    }
    yield from (meaning for mark, meaning in meanings.items() if mark in marks)
    if marks & {TIED, UNSURE}:
        yield "Comparisons are paired, and corrected for the number of pairs."
    yield from _baselines(board)
    yield _tuning(board)
    if any(notice.startswith(SHARED_CHOICE) for notice in board.results.summary.get("notices", ())):
        yield "The first seed chose for all, on rows that are among the others' test rows."
    for key in board.by:
        loose = [
            x.name
            for own in board.columns
            for x in own.setting.variants
            if variants.value_of(x.runs[0], key) is None
        ]
        if loose:
            names = listed(list(dict.fromkeys(loose)))
            yield f"For {names}, {key} is tuned or has no effect, whatever the heading says."
    if board.failed:
        yield f"Left out, since every run failed: {'; '.join(board.failed)}."
    if keys := _unlike(board):
        yield f"Cells also differ in {listed(keys, 8)}."


def _figures(board: ResultsGrid, marks: list[dict[str, list[str]]]) -> Iterator[list[Any]]:
    yield [
        "method",
        *(f"{name}{part}" for name in board.headings for part in ("", " interval", " mark")),
    ]
    for name in board.rows:
        row: list[Any] = [name]
        for contest, cells, own in zip(board.columns, board.cells, marks):
            found = (
                (cells[name].mean(contest.score), cells[name].interval)
                if name in cells
                else (None, None)
            )
            row += [x and float(f"{x * scale(contest):.8g}") for x in found] + [
                " ".join(own.get(name, []))
            ]
        yield row


def render(board: ResultsGrid, form: str) -> str:
    marks = list(map(_marks, board.columns))
    if form == "csv":
        return markup.comma_separated(_figures(board, marks))
    columns = list(zip(board.columns, board.cells, marks))
    rows = [
        [name, *(_cell(x, cells.get(name), own.get(name, [])) for x, cells, own in columns)]
        for name in board.rows
    ]
    used = {mark for own in marks for found in own.values() for mark in found}
    caption = " ".join(_caption(board, used, "In brackets" if form == "text" else "Bold"))
    return markup.FORMS[form](caption, [["method", *board.headings], *rows])
