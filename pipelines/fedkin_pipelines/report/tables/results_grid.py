"""Methods against settings: the rows and columns that the table and the figures share."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

from fedkin.core.errors import InputError, unknown
from fedkin_pipelines.report.number_formats import places
from fedkin_pipelines.results.folder import ResultsFolder
from fedkin_pipelines.verdict import comparison, variants
from fedkin_pipelines.verdict.comparison import Comparison
from fedkin_pipelines.verdict.contenders import Contender


def is_share(contest: Comparison) -> bool:
    return contest.sign > 0 and contest.task.scores_are_shares


def scale(contest: Comparison) -> int:
    return 100 if is_share(contest) else 1


def digits(contest: Comparison) -> int:
    return 1 if is_share(contest) else places(contest)


def axis_name(contest: Comparison) -> str:
    return f"test {contest.measure.words}" + " (%)" * is_share(contest)


def headings(every: Sequence[Comparison]) -> tuple[str, list[str]]:
    """What the settings have in common, and what sets each apart."""
    words = [contest.setting.words for contest in every]
    common = [word for word in words[0] if all(word in own for own in words)]
    mixed = len(set(map(axis_name, every))) > 1
    apart = [
        [word for word in own if word not in common]
        + [axis_name(contest)] * (mixed or len(every) == 1)
        for own, contest in zip(words, every)
    ]
    return ", ".join(common), variants.numbered(", ".join(own) or "otherwise" for own in apart)


def _require(key: str, results: ResultsFolder) -> None:
    if f"{key}.".startswith(("method.name.", "label.", "seed.", "split.fold.")) or key == "method":
        raise InputError(
            f"--by cannot take {key}: methods are the table's rows, and its cells are means over splits."
        )
    known = {
        name
        for run in results.runs
        for name in variants.settings(run, True) | variants.settings(run, False)
    }
    if not any(f"{name}.".startswith(f"{key}.") for name in known):
        raise unknown("key", key, known)
    if all(variants.value_of(run, key) is None for run in results.runs):
        raise InputError(
            f"--by cannot take {key}: in each run it is tuned, unset or without effect."
        )


class ResultsGrid:
    def __init__(
        self, results: ResultsFolder, by: Sequence[str] = (), every: list[Comparison] | None = None
    ) -> None:
        """`every` is the results' federations, if they are at hand."""
        for key in by:
            _require(key, results)
        self.results, self.by = results, list(dict.fromkeys(by))
        self.columns = comparison.federations(results, self.by) if every is None or by else every
        if not self.columns:
            raise InputError("No run has finished, so there is nothing to compare.")
        self.common, self.headings = headings(self.columns)
        self.rows = list(
            dict.fromkeys(x.name for contest in self.columns for x in contest.setting.variants)
        )

    @cached_property
    def cells(self) -> list[dict[str, Contender]]:
        """For each column, those that have a score."""
        return [
            {contender.label: contender for contender in contest.scored} for contest in self.columns
        ]

    @cached_property
    def failed(self) -> list[str]:
        """The titles of the settings in which no run has finished."""
        every = variants.grouped(self.results.runs, self.by)
        return [own.title for own in every if all(run["status"] != "finished" for run in own.runs)]

    def best(self, most: int) -> list[str]:
        """The rows that have a score, in their order. Of more than `most`, those with the best mean place."""
        ranks = defaultdict[str, list[float]](list)
        for contest in self.columns:
            for place, contender in enumerate(contest.scored):
                ranks[contender.label].append(place / len(contest.scored))
        kept = set(sorted(ranks, key=lambda name: sum(ranks[name]) / len(ranks[name]))[:most])
        return [name for name in self.rows if name in kept]

    def splits(self) -> str:
        """Such as `3 seeds`."""
        counts = Counter(contest.splits for contest in self.columns)
        unit = (
            "seed" if all(contest.splits == contest.seeds for contest in self.columns) else "split"
        )
        return (
            " to ".join(map(str, sorted({min(counts), max(counts)})))
            + f" {unit}{'s' * (max(counts) > 1)}"
        )
