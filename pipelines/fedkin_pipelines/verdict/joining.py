"""For each client: whether joining pays. Its method is chosen without the test rows."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from fedkin.tasks.scores import defined, mean
from fedkin_pipelines.verdict.comparison import BETTER, TIE, Contest
from fedkin_pipelines.verdict.contenders import Contender
from fedkin_pipelines.verdict.evidence import Evidence, size
from fedkin_pipelines.verdict.incentives import likeness
from fedkin_pipelines.verdict.intervals import estimate

PAYS, HARMS, UNCLEAR = "pays", "harms", "unclear"


@dataclass(frozen=True)
class Site:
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
    high: float | None = None
    answer: str = UNCLEAR
    newcomer: bool = False


class Joining:
    def __init__(self, contest: Contest) -> None:
        self.contest, first = contest, contest.runs[0]
        scored = contest.whole if contest.personal else []
        federated = [c for c in scored if c.method not in ("local", "central")]
        self.unserved = [c for c in federated if c.mean("bytes_down") == 0]
        """No client got anything under these, as under FedPer on a model that is all head."""
        self.joined = [c for c in federated if c not in self.unserved]
        self.alone = [c for c in scored if c.method == "local"]
        if contest.on_validation:
            for side in (self.joined, self.alone):
                side.sort(key=contest.by_validation, reverse=True)
        else:
            self.joined = sorted(self.joined, key=lambda c: c.method != "fedavg")[:1]
            like = (self.joined or self.alone or contest.listed)[0].runs[0]
            self.alone = sorted(self.alone, key=lambda c: -likeness(like, c.runs[0]))[:1]
        self.natural = first["config"]["partition"]["kind"] == "natural"
        """Else each seed has other clients, and only the first is judged."""
        own = {run["partition_digest"]: run for run in contest.runs if self.natural or run["seed"] == first["seed"]}
        self._keys, self._seed = list(own), first["seed"]
        self._comparisons = max(1, len(self.joined) * len(self.alone)) if len(own) > 1 else 1
        counts: dict[str, dict[int, dict[str, dict[str, Any]]]] = {}
        for key, run in own.items():
            for name, row in Evidence(contest.results, run, True).clients.items():
                counts.setdefault(name, {}).setdefault(run["seed"], {})[key] = row
        self.sites = [self._site(name, list(seeds.values())) for name, seeds in counts.items()]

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

    def _choose(self, contenders: list[Contender], client: str) -> Contender | None:
        """By its own validation rows. Where those tie or are lacking, the federation's decide."""

        def merit(contender: Contender) -> float:
            rows = [split.clients[client] for split in self._splits(contender, client).values()]
            values = np.array([row[f"validation_{self.contest.metric}"] for row in rows], float)
            found = mean(values[~np.isnan(values)])
            return -np.inf if found is None else round(self.contest.sign * found, 12)

        return max(contenders, key=merit) if len(contenders) > 1 else next(iter(contenders), None)

    def _site(self, client: str, seeds: list[dict[str, dict[str, Any]]]) -> Site:
        """`seeds` has the client's row in each split of each seed."""
        first = next(iter(seeds[0].values()))
        chosen = [self._choose(side, client) for side in (self.alone, self.joined)]
        alone, joined = (
            {key: x.each[client] for key, x in self._splits(c, client).items() if client in x.each} if c else {}
            for c in chosen
        )
        if chosen[0]:  # a model that was never trained, or missed rounds, does not stand for going alone
            rows = {key: chosen[0].splits[key].clients[client] for key in alone}
            alone = {
                k: alone[k] for k, row in rows.items() if row.get("took_part", True) and not row.get("missed_rounds")
            }
        both = [key for key in joined if key in alone]
        means = (mean(np.array([side[key].value for key in both or side])) for side in (alone, joined))
        tested = max(sum(row["n_test"] for key, row in x.items() if key in (both or joined or alone)) for x in seeds)
        counts = (
            client,
            size(first, "n"),
            size(first, "events") if "events_train" in first else first.get("events"),
            tested,
        )
        known: list[Any] = [*counts, chosen[1].label if chosen[1] else None, *means]
        site = Site(*known, newcomer=first.get("newcomer", False))  # type: ignore[misc]
        if not both:
            return site
        gap, sign = estimate([joined[key].minus(alone[key]) for key in both]), self.contest.sign
        gain, margin = sign * gap.mean + 0.0, gap.margin(self._comparisons)
        most = 1.0 if self.contest.measure.step else np.inf
        low, high = (defined(np.clip(gain + side * margin, -most, most)) for side in (-1, 1))
        answer = (UNCLEAR, PAYS, HARMS)[sign * gap.side(self._comparisons)]
        return replace(site, gain=gain, low=low, high=high, answer=answer)

    def described(self) -> dict[str, Any]:
        """As in verdict.json."""
        contest = self.contest
        return {
            "federation": contest.title,
            "metric": contest.score,
            "best": contest.leader.label if contest.scored else None,
            "chosen_on": "validation" if contest.on_validation else "test",
            "beyond_noise": contest.beyond_noise,
            "tied": [c.label for c in contest.standing(TIE)],
            "better_on_test": [c.label for c in contest.standing(BETTER)],
            "trivial": contest.trivial,
            "beats_trivial": [c.label for c in contest.above_trivial],
            "methods": [
                {
                    "method": c.label,
                    "score": c.mean(c.score),
                    "interval": c.interval,
                    "splits": len(c.splits),
                    "standing": c.standing or "worse",
                }
                for c in contest.scored
            ],
            "clients": list(map(asdict, self.sites)),
        }
