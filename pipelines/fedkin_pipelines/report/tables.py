"""The comparison as text, Markdown, LaTeX or CSV."""

import csv
import io
import re
from collections.abc import Collection

from fedkin_pipelines.report import comparison
from fedkin_pipelines.report.comparison import Contender, Contest
from fedkin_pipelines.results.folder import ResultsFolder
from fedkin_pipelines.results.tables import inert

NONE = "–"
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$", NONE: "--"}
LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "χ": r"$\chi$", "²": "$^2$", "[": "{[}"} | {
    c: "\\" + c for c in "&%$#_{}"
}


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _shown(value: float | None, form: str) -> str:
    return NONE if value is None else format(value, form)


def cells(federation: Contest) -> list[list[str]]:
    """The header and a row for each contender, without the columns in which nobody has a figure."""
    metric = federation.metric

    def row(c: Contender) -> dict[str, str]:
        interval = "" if c.interval is None else f" ± {c.interval:.3f}"
        return {
            "method": c.label,
            federation.score.replace("_", " "): _shown(c.mean(federation.score), ".3f") + interval,
            "worst tenth": _shown(c.mean(f"worst_{metric}"), ".3f"),
            "newcomers": _shown(c.mean(f"newcomer_{metric}"), ".3f"),
            "variance": _shown(c.mean("fairness"), ".4f"),
            "above local": _shown(c.mean("above_local") if c.runs[0]["method"] != "local" else None, ".0%"),
            "bytes": size(c.traffic),
            "seconds": _shown(c.mean("seconds"), ".1f"),
            "standing": c.standing if len(federation.scored) > 1 else "",
        }

    rows = list(map(row, federation.contenders))
    names = [name for name in rows[0] if any(found[name] not in (NONE, "") for found in rows)]
    return [names, *([found[name] for name in names] for found in rows)]


def rank_table(every: list[Contest]) -> tuple[str, list[list[str]]] | None:
    if not (found := comparison.ranks(every)):
        return None
    test = "" if found["p"] is None else f" (Friedman: χ² = {found['statistic']:.2f}, p = {found['p']:.3g})"
    rows = [[label, f"{rank:.2f}"] for label, rank in found["ranks"]]
    return f"Mean rank over {len(every)} federations{test}", [["method", "mean rank"], *rows]


def aligned(title: str, rows: list[list[str]], words: Collection[str] = ("method", "standing")) -> str:
    """Plain text, in which the columns named in `words` are flush left."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    left = [name in words for name in rows[0]]
    lines = ["  ".join(c.ljust(w) if flush else c.rjust(w) for c, w, flush in zip(row, widths, left)) for row in rows]
    return "\n".join([title, *map(str.rstrip, lines)])


def _markdown(title: str, rows: list[list[str]]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_|<>\[\]&])", r"\\\1", " ".join(text.split()))

    lines = ["| " + " | ".join(map(escape, row)) + " |" for row in rows]
    return "\n".join([escape(title), "", lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])


def _latex(title: str, rows: list[list[str]]) -> str:
    def escape(text: str) -> str:
        return "".join(LATEX.get(character, character) for character in " ".join(text.split()))

    head, *body = (" & ".join(map(escape, row)) + r" \\" for row in rows)
    table = [rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", r"\hline", head, r"\hline", *body, r"\hline"]
    return "\n".join([r"\begin{table}", rf"\caption{{{escape(title)}}}", *table, r"\end{tabular}", r"\end{table}"])


def _csv(every: list[Contest]) -> str:
    figures = ("macro_f1", "fairness", "above_local", "incentivized", "bytes_up", "bytes_down", "seconds")
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(
        ["federation", "method", "seeds", "metric", "score", "interval", "worst_tenth", *figures, "standing"]
    )
    for f in every:
        for c in f.contenders:
            start = [f.title, c.label, len(c.runs), f.score, c.mean(f.score), c.interval, c.mean(f"worst_{f.metric}")]
            writer.writerow(map(inert, [*start, *map(c.mean, figures), c.standing]))
    return file.getvalue().rstrip("\n")


def render(results: ResultsFolder, form: str) -> str:
    every = comparison.federations(results)
    if form == "csv":
        return _csv(every)
    tables = [(federation.title, cells(federation)) for federation in every]
    tables += filter(None, [rank_table(every)])
    if failed := [[run["method"], run["id"]] for run in results.runs if run["status"] != "finished"]:
        tables.append(("Failed runs", [["method", "run"], *failed]))
    return "\n\n".join({"text": aligned, "markdown": _markdown, "latex": _latex}[form](*table) for table in tables)
