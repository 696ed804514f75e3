"""For each client: whether joining pays. Its method is chosen without the test rows."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from fedkin.tasks.scores import defined, mean
from fedkin_pipelines.verdict.comparison import BETTER, TIE, Comparison
from fedkin_pipelines.verdict.contenders import Contender
from fedkin_pipelines.verdict.evidence import Evidence, size
from fedkin_pipelines.verdict.incentives import likeness
from fedkin_pipelines.verdict.intervals import Estimate, Sample, estimate

PAYS, HARMS, UNCLEAR = "pays", "harms", "unclear"
Samples = dict[str, Sample]
"""One client's test score under one method, by split."""


@dataclass(frozen=True)
class SiteAnswer:
    client: str
    rows: int
    events: int | None
    test_rows: int
    """Behind its scores: in one split, or over the folds in which it has one."""
    method: str | None = None
    alone: float | None = None
    joined: float | None = None
    gain: float | None = None
    """Above 0 if joining is better, also where a lower score is."""
    low: float | None = None
    """The low end of the gain's interval. It holds against every way of working alone, not only the chosen one."""
    high: float | None = None
    answer: str = UNCLEAR
    newcomer: bool = False
    alone_method: str | None = None


class JoiningVerdict:
    """The answers of one federation's clients.

    `joined` has the methods that may stand for joining, and `alone` the ways of working alone. The first of each is
    the federation's choice.
    """

    def __init__(self, contest: Comparison) -> None:
        self.contest = contest
        scored = contest.whole if contest.personal else []
        federated = [contender for contender in scored if contender.role == "federated"]
        self.unserved = [contender for contender in federated if contender.mean("bytes_down") == 0]
        """No client got anything under these, as under FedPer on a model that is all head."""
        self.joined = [contender for contender in federated if contender not in self.unserved]
        if contest.on_validation:
            self.joined.sort(key=contest.by_validation, reverse=True)
        else:  # with nothing to choose on, the usual method stands for joining
            self.joined = sorted(self.joined, key=lambda contender: contender.method != "fedavg")[
                :1
            ]
        self.alone = self._ways_alone(
            [contender for contender in scored if contender.role == "alone"]
        )
        self._most_like = {
            method: self._way_most_like(method) for method in self.joined if self.alone
        }

        first = contest.runs[0]
        self.natural = first["config"]["partition"]["kind"] == "natural"
        """Else each seed has other clients, and only the first is judged."""
        self._seed = first["seed"]
        judged_runs = [run for run in contest.runs if self.natural or run["seed"] == self._seed]
        run_of_split = {run["partition_digest"]: run for run in judged_runs}
        self._keys = list(run_of_split)
        rows: dict[str, dict[int, dict[str, dict[str, Any]]]] = {}
        for key, run in run_of_split.items():
            for name, row in Evidence.of(contest.results, run, True).clients.items():
                rows.setdefault(name, {}).setdefault(run["seed"], {})[key] = row
        self.sites = [self._site(name, list(seeds.values())) for name, seeds in rows.items()]

    @property
    def judged(self) -> bool:
        return bool(self.joined and self.alone)

    def count(self, answer: str) -> int:
        return sum(site.answer == answer for site in self.sites)

    def first_seed(self, contender: Contender) -> list[Evidence]:
        """Splits that test no row twice."""
        splits = list(contender.splits.values())
        return [split for split in splits if split.run["seed"] == self._seed] or splits[:1]

    def _splits(self, contender: Contender, client: str) -> dict[str, Evidence]:
        splits = {key: contender.splits[key] for key in self._keys if key in contender.splits}
        return {key: split for key, split in splits.items() if client in split.clients}

    def _client_mean(self, contender: Contender, client: str, figure: str) -> float | None:
        """Return the mean of one of a client's figures, over the splits in which it has that figure."""
        values = np.array(
            [split.clients[client][figure] for split in self._splits(contender, client).values()],
            float,
        )
        return mean(values[~np.isnan(values)])

    def _choose_joined(self, client: str) -> Contender | None:
        """Choose by the client's own validation rows. Where those tie or are lacking, the federation's decide."""

        def merit(contender: Contender) -> float:
            score = self._client_mean(contender, client, f"validation_{self.contest.metric}")
            return -np.inf if score is None else round(self.contest.sign * score, 12)

        return (
            max(self.joined, key=merit) if len(self.joined) > 1 else next(iter(self.joined), None)
        )

    def _choose_alone(self, client: str) -> Contender | None:
        """Take the federation's way of working alone, unless the client's validation rows clearly favour another."""
        if not self.contest.on_validation or len(self.alone) < 2:
            return next(iter(self.alone), None)
        figure = f"validation_{self.contest.metric}"
        scores = {
            contender: self._client_mean(contender, client, figure) for contender in self.alone
        }
        return self._first_unless_beaten(
            scores, self._client_mean(self.alone[0], client, "n_validation") or 0
        )

    def _ways_alone(self, listed: list[Contender]) -> list[Contender]:
        """Return the listed ways of working alone with the baselines, and the federation's choice first.

        A fit that tunes itself comes first, and then the longest training, unless validation rows clearly disagree.
        """
        contest = self.contest
        like = (self.joined or contest.listed)[0].runs[0]

        def preference(contender: Contender) -> tuple[bool, float, int]:
            passes = contender.mean("own_passes") or 0
            return passes > 0, -passes, -likeness(like, contender.runs[0])

        ways = sorted([*listed, *contest.baselines], key=preference)
        if not contest.on_validation or not ways:
            return ways
        clients = next(iter(ways[0].splits.values())).clients.values()
        scores = {contender: contender.mean(f"validation_{contest.metric}") for contender in ways}
        chosen = self._first_unless_beaten(scores, sum(row["n_validation"] for row in clients))
        return sorted(ways, key=lambda contender: contender is not chosen)

    def _way_most_like(self, method: Contender) -> Contender:
        """Return the way of working alone whose model and training are most like a method's."""
        return max(self.alone, key=lambda way: likeness(method.runs[0], way.runs[0]))

    def _first_unless_beaten(self, scores: dict[Contender, float | None], rows: float) -> Contender:
        """Return the first contender, or the best if it leads by over 1/√rows: in points, or as a share of an error.

        Whoever followed the noise of a few rows would often take a worse model, and that would flatter joining.
        """
        first = next(iter(scores))
        merits = {
            contender: self.contest.sign * score
            for contender, score in scores.items()
            if score is not None
        }
        if first not in merits or not rows:
            return first
        best = max(merits, key=merits.__getitem__)
        scale = 1 if self.contest.sign > 0 else abs(merits[first])
        return best if merits[best] - merits[first] > scale / np.sqrt(rows) else first

    def _samples(self, contender: Contender | None, client: str) -> Samples:
        """Return the client's scores. A model that missed its training does not stand for working alone."""
        samples = {}
        for key, split in self._splits(contender, client).items() if contender else ():
            row = split.clients[client]
            is_undertrained = not row.get("took_part", True) or row.get("missed_rounds")
            if client in split.each and not (split.run["role"] == "alone" and is_undertrained):
                samples[key] = split.each[client]
        return samples

    def _gain(self, joined: Samples, alone: Samples) -> Estimate | None:
        """Return the gain from joining, on the splits in which the client has both scores."""
        gaps = [joined[key].minus(alone[key]) for key in joined if key in alone]
        if not gaps:
            return None
        gap = estimate(gaps)
        return gap._replace(mean=self.contest.sign * gap.mean + 0.0)

    def _site(self, client: str, seeds: list[dict[str, dict[str, Any]]]) -> SiteAnswer:
        """`seeds` has the client's row in each split of each seed."""
        first = next(iter(seeds[0].values()))
        joined_method = self._choose_joined(client)
        alone_method = self._choose_alone(client)
        joined = self._samples(joined_method, client)
        alone = self._samples(alone_method, client)
        both = [key for key in joined if key in alone]
        scored_splits = both or joined or alone
        site = SiteAnswer(
            client=client,
            rows=size(first, "n"),
            events=size(first, "events") if "events_train" in first else first.get("events"),
            test_rows=max(
                sum(row["n_test"] for key, row in seed.items() if key in scored_splits)
                for seed in seeds
            ),
            method=joined_method.label if joined_method else None,
            alone=mean(np.array([alone[key].value for key in both or alone])),
            joined=mean(np.array([joined[key].value for key in both or joined])),
            newcomer=first.get("newcomer", False),
            alone_method=alone_method.label if alone_method else None,
        )
        gain = self._gain(joined, alone)
        if gain is None:
            return site
        gains = {
            way: found
            for way in self.alone
            if (found := self._gain(joined, self._samples(way, client)))
        }
        if len(gains) < len(self.alone) or self.contest.lacks_baseline:
            return replace(site, gain=gain.mean)
        assert joined_method
        return self._with_interval(
            site, gain, list(gains.values()), gains[self._most_like[joined_method]]
        )

    def _with_interval(
        self, site: SiteAnswer, gain: Estimate, against_each: list[Estimate], against_like: Estimate
    ) -> SiteAnswer:
        """Add the gain's interval and the answer.

        Joining pays only if it beats every way of working alone. It harms only if it also loses to the way that is
        most like it, so that a model or a rate that suits the data badly is not blamed on joining. With several
        splits, one's validation rows are another's test rows, so the interval is widened for the choice of method.
        """
        choices = len(self.joined) if len(self._keys) > 1 else 1
        low = min(other.mean - other.margin(choices) for other in against_each)
        high = max(other.mean + other.margin(choices) for other in (gain, against_like))
        answer = PAYS if low > 0 else HARMS if high < 0 else UNCLEAR
        most = 1.0 if self.contest.measure.step else np.inf
        return replace(
            site,
            gain=gain.mean,
            low=defined(max(low, -most)),
            high=defined(min(high, most)),
            answer=answer,
        )

    def described(self) -> dict[str, Any]:
        """As in verdict.json."""
        contest = self.contest
        return {
            "federation": contest.title,
            "metric": contest.score,
            "best": contest.leader.label if contest.on_validation else None,
            "chosen_on": "validation" if contest.on_validation else None,
            "beyond_noise": contest.beyond_noise,
            "tied": [c.label for c in contest.standing(TIE)],
            "better_on_test": [c.label for c in contest.standing(BETTER)],
            "trivial": contest.trivial,
            "beats_trivial": [c.label for c in contest.above_trivial],
            "methods": [contender.described() for contender in contest.scored],
            "baselines": [contender.described() for contender in contest.baselines],
            "clients": list(map(asdict, self.sites)),
        }
