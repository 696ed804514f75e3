"""The verdict in words: the outcome, whether joining pays, which method is best, and at what cost."""

from collections.abc import Sequence

from fedkin_pipelines.report.number_formats import number, size
from fedkin_pipelines.results.folder import Summary
from fedkin_pipelines.verdict import variants
from fedkin_pipelines.verdict.comparison import BETTER, CLOSE, TIE, UNKNOWN, WORSE, Comparison
from fedkin_pipelines.verdict.contenders import Contender
from fedkin_pipelines.verdict.joining import HARMS, PAYS, UNCLEAR, JoiningVerdict

NAMED, RARE = 8, 0.2
ANSWER, GUESSING = "Answer", "Against guessing"
NOTHING_CHOSEN = (
    "There are no validation rows, so no method is chosen: the order only describes these test rows."
    " Set split.validation to choose one."
)


def listed(items: Sequence[str], most: int = 4) -> str:
    shown = list(items) if len(items) <= most + 1 else [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _labels(contenders: Sequence[Contender]) -> str:
    return listed([contender.label for contender in contenders])


def _events(joining: JoiningVerdict) -> tuple[int, int | None]:
    rows = sum(site.rows for site in joining.sites)
    return rows, None if any(site.events is None for site in joining.sites) else sum(
        site.events or 0 for site in joining.sites
    )


def _outcome(joining: JoiningVerdict) -> str:
    task, data = joining.contest.task, joining.contest.runs[0]["config"]["data"]
    label = f"“{data['label']}”" if isinstance(data["label"], str) else "the label"
    if (positive := task.described().get("positive")) is not None:
        what = (
            f"Whether {label} is “{task.labels[positive]}”, and not “{task.labels[1 - positive]}”."
        )
    else:
        what = task.question.format(
            classes=task.classes,
            label=label,
            outcomes=listed([f"“{name}”" for name in task.labels], NAMED),
            by_time=f", by the time in “{data['time']}”" if data.get("time") else "",
        )
    (rows, events), count = _events(joining), len(joining.sites)
    sites = f"{count:,} {'' if joining.natural else 'generated '}site{'s' * (count > 1)}"
    having = task.event_words
    with_it = "" if events is None else f", of which {events:,} ({events / rows:.0%}) have {having}"
    return f"{what} There are {rows:,} rows at {sites}{with_it}."


def answer(joining: JoiningVerdict) -> str:
    if not joining.contest.personal:
        return "No site has a score of its own, so it is unclear whether joining pays."
    aside = (
        f" Under {_labels(joining.unserved)} no site receives anything, which is not joining."
        if joining.unserved
        else ""
    )
    if joining.contest.lacks_baseline:
        return (
            "A run that stands for working alone has failed, so it is unclear whether joining pays."
        )
    if not joining.judged:
        missing = (
            "local, which trains each site alone," if joining.joined else "a method such as fedavg"
        )
        return f"Add {missing} to sweep.method to learn whether joining pays.{aside}"

    def those(word: str) -> str:
        names = [site.client for site in joining.sites if site.answer == word]
        named = joining.natural and len(joining.sites) <= NAMED
        return listed(names, NAMED) if named else f"{len(names):,} site{'s' * (len(names) > 1)}"

    forms = {
        PAYS: "Joining pays for {}.",
        HARMS: "Joining harms {}.",
        UNCLEAR: "Whether joining pays is unclear for {}.",
    }
    text = " ".join(form.format(those(word)) for word, form in forms.items() if joining.count(word))
    if (judged := sum(site.low is not None for site in joining.sites)) >= 20:
        text += f" Of the {judged:,} with an interval, chance alone could put up to {round(judged / 40):,} on each side."
    return text + aside


def _trivial(joining: JoiningVerdict) -> str:
    contest, (rows, events) = joining.contest, _events(joining)
    text = f"The trivial predictor, {contest.task.trivial_words}, scores {number(contest, contest.trivial)}. "
    beating = contest.above_trivial
    if len(beating) == len(contest.scored):
        text += "Every method beats it."
    elif beating:
        text += f"Not shown to beat it: {_labels([c for c in contest.scored if c not in beating])}."
    elif baselines := list(filter(contest.beats_trivial, contest.baselines)):
        text += f"No method beats it beyond the noise, though working alone by {_labels(baselines)} does."
    else:
        text += "Nothing beats it beyond the noise, so no model here has been shown to be of use."
    if contest.metric == "accuracy" and events is not None and not RARE < events / rows < 1 - RARE:
        text += " Accuracy says little when the outcome is so one-sided; set metric to auroc."
    return text


def best(contest: Comparison) -> str:
    """Say which method is best, which rows chose it, and how sure its lead is."""
    if not contest.scored:
        return f"No run has a score: there are no test rows on which {contest.measure.words} is defined."
    leader, score = contest.leader, contest.measure.words
    figure = number(contest, leader.mean(contest.score), leader.interval)
    if len(contest.scored) == 1:
        return f"{leader.label} reaches a test {score} of {figure}. Add others to sweep.method to compare it."
    if contest.on_validation:
        parts = [f"{leader.label} is best on validation rows, with a test {score} of {figure}."]
    else:
        parts = [
            f"{leader.label} has the {'highest' if contest.sign > 0 else 'lowest'} test {score}, {figure}."
        ]
        parts.append(NOTHING_CHOSEN)
    sentences = {
        BETTER: "On the test rows it is beaten beyond the noise by {}, so the validation rows may have misled.",
        TIE: "It ties with {}.",
        CLOSE: "It cannot be told apart from {}, and any gap is small.",
        UNKNOWN: "It cannot be told apart from {}: with so few test rows or seeds, one cannot tell if there is a gap.",
    }
    parts += [
        words.format(_labels(found))
        for name, words in sentences.items()
        if (found := contest.standing(name))
    ]
    if failing := [contender for contender in contest.scored if contender not in contest.whole]:
        parts.append(f"{_labels(failing)} lacks a score on some splits, and so was not chosen.")
    if contest.beyond_noise:
        parts.append("Its lead over the other methods is beyond the noise.")
    if ahead := [baseline for baseline in contest.baselines if baseline.standing == BETTER]:
        parts.append(f"Working alone by {_labels(ahead)} beats it beyond the noise.")
        parts.append("Another model, rate or number of rounds may suit these data better.")
    unbeaten = [
        baseline for baseline in contest.baselines if baseline.standing not in (WORSE, BETTER)
    ]
    if unbeaten and leader.role != "alone":
        parts.append(f"It is not shown to beat working alone by {_labels(unbeaten)}.")
    return " ".join(parts)


def _flags(contest: Comparison) -> str | None:
    leader = contest.leader
    found, spared = leader.mean("sensitivity"), leader.mean("specificity")
    if found is None or spared is None:
        return None
    at = (
        "each site's threshold from its validation rows (one half where they lack a class)"
        if contest.on_validation
        else "a risk of one half"
    )
    return (
        f"At {at}, {leader.label} flags {found:.0%} of the rows with the outcome (sensitivity),"
        f" and clears {spared:.0%} of those without it (specificity)."
    )


def _for_whom(contest: Comparison) -> str:
    leader, worst, parts = contest.leader, f"worst_{contest.metric}", []
    if (share := leader.mean("above_local")) is not None and leader.role != "alone":
        cases = "of sites, counted in each split," if contest.splits > 1 else "of sites"
        parts.append(
            f"Under {leader.label}, {share:.0%} {cases} score better than under local, by any margin."
        )
    top = max(contest.merit(contender, worst) for contender in contest.scored)
    kindest = [contender for contender in contest.scored if contest.merit(contender, worst) == top]
    parts.append(
        f"The worst-served tenth score best under {_labels(kindest)} ({number(contest, contest.sign * top)})."
    )
    return " ".join(parts)


def _cost(contest: Comparison) -> str:
    def of(contender: Contender) -> str:
        traffic = f"{size(contender.traffic)} of" if contender.traffic else "no"
        return f"{traffic} traffic and {contender.mean('seconds') or 0:.1f} s"

    if (leader := contest.leader).mean("bytes_up") is None:
        return "The analyst's report has the traffic and the time."
    cheapest = min(
        [leader, *contest.standing(TIE, CLOSE, UNKNOWN)], key=lambda contender: contender.traffic
    )
    other = f" The cheapest that is not shown to be worse is {cheapest.label}, with {of(cheapest)}."
    return f"{leader.label} takes {of(leader)} of training." + other * (cheapest is not leader)


def stopped_early(runs: Sequence[Summary]) -> list[str]:
    """Return a notice of the methods whose validation score was still rising in half of their splits or more."""
    names: dict[str, None] = {}
    for federation in variants.grouped(runs):
        for variant in federation.variants:
            if 2 * sum(bool(run.get("still_rising")) for run in variant.runs) >= len(variant.runs):
                names[variant.name] = None
    if not names:
        return []
    return [
        f"The validation score was still rising at the last round of {listed(list(names), NAMED)}, so the figures may"
        " understate what more training gives. Raise train.rounds."
    ]


def opening(joining: JoiningVerdict) -> dict[str, str]:
    contest, measure = joining.contest, joining.contest.measure
    found = {
        "Outcome": _outcome(joining),
        "Score": f"{measure.words[0].upper()}{measure.words[1:]}: {measure.meaning}.",
    }
    found[ANSWER] = answer(joining)
    return found | ({} if contest.trivial is None else {GUESSING: _trivial(joining)})


def methods(contest: Comparison) -> dict[str, str]:
    if not contest.scored:
        return {"Scores": best(contest)}
    heading = "Best" if contest.on_validation else "Scores"
    found = {
        heading: best(contest),
        "In use": _flags(contest),
        "For whom": contest.personal and _for_whom(contest),
    }
    return {question: words for question, words in found.items() if words} | {
        "Cost": _cost(contest)
    }
