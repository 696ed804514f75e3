"""All the runs of one command: the trials that tune, the runs themselves, and the blends that come after them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedkin.errors import InputError
from fedkin_pipelines import components, fingerprint, grids, schema
from fedkin_pipelines.config import Config, Raw
from fedkin_pipelines.jobs import Job, Planner
from fedkin_pipelines.results import Summary


@dataclass(frozen=True)
class Point:
    """One point of the sweep."""

    candidates: list[Job]
    trials: list[Job]
    """The same candidates under the seed that chooses; empty if there is nothing to choose."""

    def choose(self, done: Mapping[str, Summary]) -> Job:
        """By the validation score, then the validation loss. If every trial failed, the first fails again."""

        def merit(place: int) -> tuple[float, float]:
            run = done[self.trials[place].id]
            if run["status"] != "finished" or run[f"validation_{run['metric']}"] is None:
                return -1.0, 0.0
            return run[f"validation_{run['metric']}"], -run["validation_loss"]

        return self.candidates[max(range(len(self.trials)), key=merit, default=0)]


def unique(jobs: list[Job]) -> list[Job]:
    return list({job.id: job for job in jobs}.values())


class Experiment:
    """Making one raises `InputError` for whatever is wrong with any of its runs."""

    def __init__(self, raw: Raw) -> None:
        expanded = grids.expand(raw)
        planner = Planner([config for candidates in expanded for config, _ in candidates])
        self.points: list[Point] = []
        self._picks: list[Job] = []
        first_seed: dict[str, list[Job]] = {}
        for candidates in expanded:
            jobs = unique([planner.job(config, tuned) for config, tuned in candidates])
            if jobs[0].method.name == components.PICK and not jobs[0].method.code:
                self._picks += jobs
                continue
            any_seed = {} if jobs[0].config.retune else {"seed": 0}
            cell = fingerprint.hash_of([(job.resolved() | any_seed, job.code) for job in jobs])
            trials = first_seed.setdefault(cell, jobs) if len(jobs) > 1 else []
            self.points.append(Point(jobs, trials))
        self.notices = list(planner.notices)
        self.trials = unique([job for point in self.points for job in point.trials])
        for job in self.trials + self._picks:
            if not len(job.setup.population.shares["validation"].index):
                raise InputError("`tune` and `pick` choose on validation rows; set split.validation above 0.")
        self.jobs = [job for point in self.points for job in point.candidates]
        self._blends(self.jobs)
        self.config: Config = self.jobs[0].config

    def runs(self, trials: Mapping[str, Summary]) -> list[Job]:
        """The runs that the command reports, once the trials are done."""
        chosen = unique([point.choose(trials) for point in self.points])
        return chosen + self._blends(chosen)

    def _blends(self, runs: list[Job]) -> list[Job]:
        blends = []
        for pick in self._picks:
            members = [job for job in runs if job.partition_key == pick.partition_key]
            if not members or not all(job.config.train.keep_predictors for job in members):
                raise InputError("`pick` blends the other methods of a sweep, and needs their train.keep_predictors.")
            if len({job.config.train.rounds for job in members}) > 1 and pick.setup.population.change:
                raise InputError("Under drift, `pick` needs runs that have the same train.rounds.")
            blends.append(replace(pick, members=members))
        return unique(blends)

    def tuning(self, done: Mapping[str, Summary]) -> list[dict[str, Any]]:
        """Each trial with its validation score, and whether it was chosen."""
        rows = {}
        for point in self.points:
            choice = point.choose(done).tuned
            for job in point.trials:
                run = done[job.id]
                rows[job.id] = {
                    "id": job.id,
                    "method": job.method.name,
                    "seed": job.config.seed,
                    "values": schema.plain(job.tuned),
                    "validation": run.get(f"validation_{job.setup.task.metric}"),
                    "error": run["error"],
                    "chosen": job.tuned is choice or job.tuned == choice,
                }
        return list(rows.values())
