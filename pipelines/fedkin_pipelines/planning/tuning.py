"""The trials at one point of a sweep, and the choice among them.

Nothing of a search is stored but its runs. Its draws are seeded, so the same results lead it down the same path again.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from fedkin.core.errors import InputError
from fedkin.core.seeding import rng, seed_of
from fedkin.tasks.scores import merit
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.loading import Raw
from fedkin_pipelines.planning.grids import Range
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.planning.spec_maker import SpecMaker
from fedkin_pipelines.planning.sweeps import SweepPoint

Done = Mapping[str, Mapping[str, Any]]
BATCH, DRAWS, STOPS = 4, 50, (0.25, 0.5)
"""Trials are drawn `BATCH` at a time on any cluster, so that its size changes no choice."""


class Tuning:
    def __init__(self, point: SweepPoint, maker: SpecMaker) -> None:
        self.point, self.grid, self._maker = point, point.grid, maker
        self.candidates = list(
            {spec.id: spec for spec in map(self.spec, self.grid.candidates())}.values()
        )
        self.trials: dict[str, RunSpec] = {}
        """By the id of the whole run: as far as it has been trained."""

    def spec(self, values: Raw, rounds: int | None = None) -> RunSpec:
        shorter = {} if rounds is None else {"train.rounds": rounds}
        raw = self.point.with_values(values | shorter)
        spec = self._maker.spec(raw)
        swept, tuned = (
            {k: v for k, v in own.items() if k not in spec.idle}
            for own in (self.point.swept, values)
        )
        return replace(spec, raw=raw, swept=swept, tuned=tuned, grid=self.grid.axes)

    def merit(self, spec: RunSpec, done: Done) -> tuple[float, float]:
        return merit(spec.setup.task, done[spec.id])

    def choice(self, done: Done) -> RunSpec:
        """Among the trials that ran to their end. If every one failed, the first fails again."""
        whole = [spec for name, spec in self.trials.items() if spec.id == name]
        first = next(iter(self.trials.values()), self.candidates[0])
        return (
            max(whole, key=lambda spec: self.merit(spec, done)) if whole else self.spec(first.tuned)
        )

    def batches(self, done: Done) -> Iterator[list[RunSpec]]:
        """Each must be in `done` before the next is asked for."""
        if self.grid.sampled or self.grid.search.stop_early:
            yield from self._search(done)
        else:
            self.trials = {spec.id: spec for spec in self.candidates}
            yield self.candidates

    def _search(self, done: Done) -> Iterator[list[RunSpec]]:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        seed, self.trials = seed_of(self.candidates[0].config.seed, "search") % 2**32, {}
        guided = optuna.samplers.TPESampler(
            n_startup_trials=BATCH * (1 + (self.grid.trials > 4 * BATCH)), seed=seed
        )
        samplers = [guided, *[optuna.samplers.RandomSampler(seed + 1)] * DRAWS]
        study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(BATCH))
        waiting = [self.candidates[i] for i in rng(seed).permutation(len(self.candidates))]
        while True:
            running: dict[Any, RunSpec] = {}
            while len(running) < BATCH and len(self.trials) < self.grid.trials:
                found = (
                    self._draw(study, samplers)
                    if self.grid.sampled
                    else waiting and (study.ask(), waiting.pop())
                )
                if not found:
                    break
                running[found[0]] = self.trials[found[1].id] = found[1]
            if not running:
                return
            for step, share in enumerate((*STOPS * self.grid.search.stop_early, 1)):
                for spec in running.values():
                    self.trials[spec.id] = self.spec(
                        spec.tuned, math.ceil(share * spec.config.train.rounds)
                    )
                if running:
                    yield [self.trials[spec.id] for spec in running.values()]
                for trial, spec in list(running.items()):
                    trial.report(score := self.merit(self.trials[spec.id], done)[0], step)
                    if share == 1 or done[self.trials[spec.id].id]["status"] != "finished":
                        study.tell(trial, score)
                    elif trial.should_prune():
                        study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                    else:
                        continue
                    del running[trial]

    def _draw(self, study: Any, samplers: list[Any]) -> tuple[Any, RunSpec] | None:
        """Values that make a run, and one that is new."""
        import optuna

        for study.sampler in samplers:
            trial = study.ask()
            try:
                spec = self.spec({key: self._value(trial, key) for key in self.grid.axes})
                if spec.id not in self.trials:
                    return trial, spec
            except InputError:  # each value is valid, and these do not go together
                pass
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
        return None

    def _value(self, trial: Any, key: str) -> Any:
        axis = self.grid.axes[key]
        if isinstance(axis, Range):
            if schema.is_whole(self.grid.settings[key]):
                return trial.suggest_int(key, int(axis.low), int(axis.high), log=axis.log)
            drawn = float(f"{trial.suggest_float(key, axis.low, axis.high, log=axis.log):.3g}")
            return min(max(drawn, axis.low), axis.high)
        if all(type(value) in (int, float) for value in axis):
            return sorted(axis)[trial.suggest_int(key, 0, len(axis) - 1)]
        return axis[trial.suggest_categorical(key, range(len(axis)))]
