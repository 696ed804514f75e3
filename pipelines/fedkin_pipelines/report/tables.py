"""The comparison as text, Markdown, LaTeX or CSV."""

import csv
import io
import re
from collections.abc import Collection

from fedkin_pipelines.report import words
from fedkin_pipelines.report.figures import NONE, number, places, shown, size
from fedkin_pipelines.results.folder import ResultsFolder
from fedkin_pipelines.results.tables import inert
from fedkin_pipelines.verdict import comparison
from fedkin_pipelines.verdict.comparison import Contest
from fedkin_pipelines.verdict.contenders import Contender
from fedkin_pipelines.verdict.joining import HARMS, PAYS, UNCLEAR, Joining, Site

PRINTED_SITES = 20
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$", NONE: "--"}
LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "χ": r"$\chi$", "²": "$^2$", "[": "{[}"} | {
    c: "\\" + c for c in "&%$#_{}"
}


def _filled(rows: list[dict[str, str]]) -> list[list[str]]:
    """The header and the rows, without the columns in which nobody has a figure."""
    names = [name for name in rows[0] if any(row.get(name, NONE) not in (NONE, "") for row in rows)]
    return [names, *([row.get(name, "") for name in names] for row in rows)]


def cells(federation: Contest) -> list[list[str]]:
    """A row for each contender, and one for the trivial predictor."""
    metric, score = federation.metric, federation.score.replace("_", " ")

    def row(c: Contender) -> dict[str, str]:
        return {
            "method": c.label,
            score: number(federation, c.mean(federation.score), c.interval),
            "worst tenth": number(federation, c.mean(f"worst_{metric}")),
            "newcomers": number(federation, c.mean(f"newcomer_{metric}")),
            "variance": shown(c.mean("fairness"), ".4f" if federation.sign > 0 else ".3g"),
            "above local": shown(c.mean("above_local") if c.method != "local" else None, ".0%"),
            "bytes": size(c.traffic),
            "seconds": shown(c.mean("seconds"), ".1f"),
            "standing": c.standing if len(federation.scored) > 1 else "",
        }

    trivial = [{"method": "(trivial)", score: number(federation, federation.trivial)}]
    return _filled([*map(row, federation.contenders), *trivial * (federation.trivial is not None)])


def measures(federation: Contest) -> list[list[str]]:
    """Every measure of the task, for each contender."""
    prefix, own = federation.score.removesuffix(federation.metric), federation.task.measures.items()
    rows = [{m.words: shown(c.mean(prefix + name), ".3f") for name, m in own} for c in federation.contenders]
    return _filled([{"method": c.label} | row for c, row in zip(federation.contenders, rows)])


def sites(joining: Joining, few: int) -> list[list[str]]:
    """A row for each client. If there are more than `few`, those with an answer come first, and the largest."""
    contest, signed, found = joining.contest, f"+z.{places(joining.contest)}f", joining.sites

    def row(site: Site) -> dict[str, str]:
        return {
            "site": site.client + " (newcomer)" * site.newcomer,
            "rows": f"{site.rows:,}",
            "events": shown(site.events, ","),
            "tested": f"{site.test_rows:,}",
            "alone": number(contest, site.alone),
            "joined": number(contest, site.joined),
            "method": site.method or NONE,
            "gain": "tie" if site.gain == 0 else shown(site.gain, signed),
            "95% interval": NONE if site.low is None else f"{site.low:{signed}} to {site.high:{signed}}",
            "answer": site.answer * joining.judged,
        }

    if len(found) > few:
        found = sorted(found, key=lambda site: ((HARMS, PAYS, UNCLEAR).index(site.answer), -site.rows))
    return _filled(list(map(row, found)))


def rank_table(every: list[Contest]) -> tuple[str, list[list[str]]] | None:
    if not (found := comparison.ranks(every)):
        return None
    test = "" if found["p"] is None else f" (Friedman: χ² = {found['statistic']:.2f}, p = {found['p']:.3g})"
    rows = [[label, f"{rank:.2f}"] for label, rank in found["ranks"]]
    return f"Mean rank over {len(every)} federations{test}", [["method", "mean rank"], *rows]


def aligned(title: str, rows: list[list[str]], left: Collection[str] = ("method", "standing", "site", "answer")) -> str:
    """Plain text, in which the columns named in `left` are flush left."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    sides = [name in left for name in rows[0]]
    lines = ["  ".join(c.ljust(w) if flush else c.rjust(w) for c, w, flush in zip(row, widths, sides)) for row in rows]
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
        ["federation", "method", "seeds", "metric", "score", "interval", "worst_tenth", *figures, "standing", "trivial"]
    )
    for f in every:
        for c in f.contenders:
            start = [
                f.title,
                c.label,
                len({run["seed"] for run in c.runs}),
                f.score,
                c.mean(f.score),
                c.interval,
                c.mean(f"worst_{f.metric}"),
            ]
            writer.writerow(map(inert, [*start, *map(c.mean, figures), c.standing, f.trivial]))
    return file.getvalue().rstrip("\n")


def render(results: ResultsFolder, form: str, every: list[Contest] | None = None) -> str:
    """`every` is the results' federations, if they are at hand."""
    every = comparison.federations(results) if every is None else every
    if form == "csv":
        return _csv(every)
    tables = []
    for federation in every:
        tables.append((federation.title, cells(federation)))
        if form == "text" and (joining := Joining(federation)).natural and joining.judged:
            rest = f" The first {PRINTED_SITES}:" * (len(joining.sites) > PRINTED_SITES)
            tables.append((words.answer(joining) + rest, sites(joining, PRINTED_SITES)[: 1 + PRINTED_SITES]))
    tables += filter(None, [rank_table(every)])
    if failed := [[run["method"], run["id"]] for run in results.runs if run["status"] != "finished"]:
        tables.append(("Failed runs", [["method", "run"], *failed]))
    return "\n\n".join({"text": aligned, "markdown": _markdown, "latex": _latex}[form](*table) for table in tables)
