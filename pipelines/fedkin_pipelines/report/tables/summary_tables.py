"""The comparison as text, Markdown, LaTeX or CSV."""

from typing import Any

from fedkin_pipelines.report import words
from fedkin_pipelines.report.number_formats import NONE, number, places, shown, size
from fedkin_pipelines.report.tables import markup
from fedkin_pipelines.results.folder import ResultsFolder
from fedkin_pipelines.verdict import comparison, variants
from fedkin_pipelines.verdict.comparison import Comparison
from fedkin_pipelines.verdict.contenders import Contender
from fedkin_pipelines.verdict.joining import HARMS, PAYS, UNCLEAR, JoiningVerdict, SiteAnswer

PRINTED_SITES = 20


def _filled(rows: list[dict[str, str]]) -> list[list[str]]:
    """The header and the rows, without the columns in which nobody has a figure."""
    names = [name for name in rows[0] if any(row.get(name, NONE) not in (NONE, "") for row in rows)]
    return [names, *([row.get(name, "") for name in names] for row in rows)]


def _to_target(contender: Contender) -> str:
    """A mean of only the runs that got there would flatter it."""
    if (contender.runs[0]["config"].get("time") or {}).get("target") is None or contender.is_blend:
        return NONE
    missed = len(contender.runs) - len(contender.values("seconds_to_target"))
    return (
        f"never in {missed} of {len(contender.runs)}"
        if missed
        else f"{contender.mean('seconds_to_target'):,.1f}"
    )


def cells(federation: Comparison) -> list[list[str]]:
    """A row for each contender, and rows in brackets for the baselines and the trivial predictor."""
    metric, score = federation.metric, federation.score.replace("_", " ")

    def row(c: Contender) -> dict[str, str]:
        return {
            "method": c.label,
            score: number(federation, c.mean(federation.score), c.interval),
            "worst tenth": number(federation, c.mean(f"worst_{metric}")),
            "newcomers": number(federation, c.mean(f"newcomer_{metric}")),
            "variance": shown(c.mean("fairness"), ".4f" if federation.sign > 0 else ".3g"),
            "above local": shown(c.mean("above_local") if c.role != "alone" else None, ".0%"),
            "bytes": NONE if c.mean("bytes_up") is None else size(c.traffic),
            "seconds": shown(c.mean("seconds"), ".1f"),
            "ε": shown(max(c.values("epsilon"), default=None), ".3g"),
            "simulated s": shown(c.mean("simulated_seconds"), ",.1f"),
            "to target": _to_target(c),
            "wasted": shown(c.mean("wasted_share"), ".0%"),
            "slowest tenth": number(federation, c.mean("slowest_score")),
            "standing": c.standing if len(federation.scored) > 1 else "",
        }

    trivial = [{"method": "(trivial)", score: number(federation, federation.trivial)}]
    baselines = [row(c) | {"method": f"({c.label})"} for c in federation.baselines]
    return _filled(
        [*map(row, federation.contenders), *baselines, *trivial * (federation.trivial is not None)]
    )


def measures(federation: Comparison) -> list[list[str]]:
    """Every measure of the task, for each contender."""
    prefix, own = federation.score.removesuffix(federation.metric), federation.task.measures.items()
    rows = [
        {m.words: shown(c.mean(prefix + name), ".3f") for name, m in own}
        for c in federation.contenders
    ]
    return _filled([{"method": c.label} | row for c, row in zip(federation.contenders, rows)])


def sites(joining: JoiningVerdict, few: int) -> list[list[str]]:
    """A row for each client. If there are more than `few`, those with an answer come first, and the largest."""
    contest, signed, found = joining.contest, f"+z.{places(joining.contest)}f", joining.sites

    def row(site: SiteAnswer) -> dict[str, str]:
        return {
            "site": site.client + " (newcomer)" * site.newcomer,
            "rows": f"{site.rows:,}",
            "events": shown(site.events, ","),
            "tested": f"{site.test_rows:,}",
            "alone": number(contest, site.alone),
            "alone by": site.alone_method or NONE if len(joining.alone) > 1 else NONE,
            "joined": number(contest, site.joined),
            "method": site.method or NONE,
            "gain": "tie" if site.gain == 0 else shown(site.gain, signed),
            "95% interval": NONE
            if site.low is None
            else f"{site.low:{signed}} to {site.high:{signed}}",
            "answer": site.answer * joining.judged,
        }

    if len(found) > few:
        found = sorted(
            found, key=lambda site: ((HARMS, PAYS, UNCLEAR).index(site.answer), -site.rows)
        )
    return _filled(list(map(row, found)))


def rank_table(every: list[Comparison]) -> tuple[str, list[list[str]]] | None:
    if not (found := comparison.ranks(every)):
        return None
    test = (
        ""
        if found["p"] is None
        else f" (Friedman: χ² = {found['statistic']:.2f}, p = {found['p']:.3g})"
    )
    rows = [[label, f"{rank:.2f}"] for label, rank in found["ranks"]]
    return f"Mean rank over {len(every)} federations{test}", [["method", "mean rank"], *rows]


def _csv(every: list[Comparison]) -> str:
    figures = (
        "macro_f1",
        "fairness",
        "above_local",
        "incentivized",
        "bytes_up",
        "bytes_down",
        "seconds",
    )
    more = [
        x
        for x in ("epsilon", "simulated_seconds", "wasted_share")
        if any(r.get(x) for f in every for r in f.runs)
    ]
    start = ["federation", "method", "seeds", "metric", "score", "interval", "worst_tenth"]
    rows: list[list[Any]] = [[*start, *figures, "standing", "trivial", *more]]
    for f in every:
        for c in f.contenders:
            scores = [
                f.score,
                c.mean(f.score),
                c.interval,
                c.mean(f"worst_{f.metric}"),
                *map(c.mean, figures),
            ]
            rows.append(
                [
                    f.title,
                    c.label,
                    len({run["seed"] for run in c.runs}),
                    *scores,
                    c.standing,
                    f.trivial,
                ]
            )
            rows[-1] += map(c.mean, more)
    return markup.comma_separated(rows)


def tuning(results: ResultsFolder, every: list[Comparison]) -> list[list[str]]:
    """A row for each trial."""
    places = {
        run["id"]: (x.name, f.title) for f in every for x in f.setting.variants for run in x.runs
    }

    def row(trial: dict[str, Any]) -> dict[str, str]:
        name, federation = places.get(trial.get("run"), (trial["method"], NONE))
        stopped = f"stopped after {trial['rounds']} round(s)" if trial.get("stopped") else ""
        return {
            "method": name,
            "federation": federation,
            "seed": str(trial.get("seed", "")),
            "values": " ".join(
                f"{key}={variants.text(value)}" for key, value in trial["values"].items()
            ),
            "validation score": "failed"
            if trial["validation"] is None
            else f"{trial['validation']:.3f}",
            "choice": "chosen" if trial["chosen"] else stopped,
        }

    return _filled(list(map(row, results.summary["tuning"]))) if results.summary["tuning"] else []


def render(results: ResultsFolder, form: str, every: list[Comparison] | None = None) -> str:
    """`every` is the results' federations, if they are at hand."""
    every = comparison.federations(results) if every is None else every
    if form == "csv":
        return _csv(every)
    table = markup.FORMS[form]
    blocks = []
    for federation in every:
        blocks.append(table(federation.title, cells(federation)))
        if form == "text":
            blocks += _verdict(JoiningVerdict(federation))
    if ranks := rank_table(every):
        blocks.append(table(*ranks))
    if results.failed:
        failed = [[run.get("baseline") or run["method"], run["id"]] for run in results.failed]
        blocks.append(table("Failed runs", [["method", "run"], *failed]))
    return "\n\n".join(blocks)


def _verdict(joining: JoiningVerdict) -> list[str]:
    """Return the terminal's paragraphs after a federation's table, with every warning of the page's first box."""
    opening = words.opening(joining)
    paragraphs = [words.best(joining.contest)]
    if words.GUESSING in opening:
        paragraphs.append(opening[words.GUESSING])
    answer = opening[words.ANSWER]
    if joining.natural and joining.judged:
        if len(joining.sites) > PRINTED_SITES:
            answer += f" The first {PRINTED_SITES}:"
        answer = markup.aligned(answer, sites(joining, PRINTED_SITES)[: 1 + PRINTED_SITES])
    return ["\n".join(paragraphs), answer]
