"""All the runs of one command: the trials that tune, the runs themselves, and the blends that come after them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedkin.core.errors import InputError
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.loading import Raw
from fedkin_pipelines.config.sections import Config
from fedkin_pipelines.planning import components, fingerprint, sweeps
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.planning.spec_maker import SpecMaker


@dataclass(frozen=True)
class Point:
    """One point of the sweep."""

    candidates: list[RunSpec]
    trials: list[RunSpec]
    """The same candidates under the seed that chooses; empty if there is nothing to choose."""

    def choose(self, done: Mapping[str, Mapping[str, Any]]) -> RunSpec:
        """By the validation score, then the validation loss. If every trial failed, the first fails again."""

        def merit(place: int) -> tuple[float, float]:
            run = done[self.trials[place].id]
            if run["status"] != "finished" or run[f"validation_{run['metric']}"] is None:
                return -math.inf, -(run.get("validation_loss") or math.inf)
            return self.trials[place].setup.task.sign * run[f"validation_{run['metric']}"], -run["validation_loss"]

        return self.candidates[max(range(len(self.trials)), key=merit, default=0)]


def unique(specs: list[RunSpec]) -> list[RunSpec]:
    return list({spec.id: spec for spec in specs}.values())


class Experiment:
    """Making one raises `InputError` for whatever is wrong with any of its runs."""

    def __init__(self, raw: Raw) -> None:
        expanded = sweeps.expand(raw)
        maker = SpecMaker([config for candidates in expanded for config, _ in candidates])
        self.points: list[Point] = []
        self._picks: list[RunSpec] = []
        first_seed: dict[str, list[RunSpec]] = {}
        for candidates in expanded:
            specs = unique([maker.spec(config, tuned) for config, tuned in candidates])
            if specs[0].method.name == components.PICK and not specs[0].method.code:
                self._picks += specs
                continue
            any_seed = {} if specs[0].config.retune else {"seed": 0}
            cell = fingerprint.hash_of([(spec.resolved() | any_seed, spec.code) for spec in specs])
            trials = first_seed.setdefault(cell, specs) if len(specs) > 1 else []
            self.points.append(Point(specs, trials))
        self.notices = list(maker.notices)
        self.trials = unique([spec for point in self.points for spec in point.trials])
        for spec in self.trials + self._picks:
            if not len(spec.setup.population.shares["validation"].index):
                raise InputError("`tune` and `pick` choose on validation rows; set split.validation above 0.")
        self.specs = [spec for point in self.points for spec in point.candidates]
        self._blends(self.specs)
        self.config: Config = self.specs[0].config

    def runs(self, trials: Mapping[str, Mapping[str, Any]]) -> list[RunSpec]:
        """The runs that the command reports, once the trials are done."""
        chosen = unique([point.choose(trials) for point in self.points])
        return chosen + self._blends(chosen)

    def _blends(self, runs: list[RunSpec]) -> list[RunSpec]:
        blends = []
        for pick in self._picks:
            members = [spec for spec in runs if spec.partition_key == pick.partition_key]
            if not members or not all(spec.config.train.keep_predictors for spec in members):
                raise InputError("`pick` blends the other methods of a sweep, and needs their train.keep_predictors.")
            if len({spec.config.train.rounds for spec in members}) > 1 and pick.setup.population.change:
                raise InputError("Under drift, `pick` needs runs that have the same train.rounds.")
            blends.append(replace(pick, members=members))
        return unique(blends)

    def tuning(self, done: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Each trial with its validation score, and whether it was chosen."""
        rows = {}
        for point in self.points:
            choice = point.choose(done).tuned
            for spec in point.trials:
                run = done[spec.id]
                rows[spec.id] = {
                    "id": spec.id,
                    "method": spec.method.name,
                    "seed": spec.config.seed,
                    "values": schema.plain(spec.tuned),
                    "validation": run.get(f"validation_{spec.setup.task.metric}"),
                    "error": run["error"],
                    "chosen": spec.tuned is choice or spec.tuned == choice,
                }
        return list(rows.values())
