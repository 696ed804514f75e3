"""All the runs of one command: the trials that tune, the runs themselves, and the blends that come after them."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fedkin.core.errors import InputError
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.loading import Raw, put
from fedkin_pipelines.config.sections import SHARED_CHOICE, Config, Search
from fedkin_pipelines.planning import fingerprint, sweeps, unused_settings
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.planning.spec_maker import SpecMaker
from fedkin_pipelines.planning.tuning import Done, Tuning


def unique(specs: Iterable[RunSpec]) -> list[RunSpec]:
    return list({spec.id: spec for spec in specs}.values())


def _maker(raws: list[Raw]) -> SpecMaker:
    if schema.build(Config, raws[0], "").cluster.backend != "sites":
        return SpecMaker(raws)
    from fedkin_pipelines.planning.on_sites import AtDriver

    return AtDriver(raws)


class Experiment:
    """Making one raises `InputError` for whatever is wrong with any of its runs."""

    def __init__(self, raw: Raw) -> None:
        points = sweeps.expand(raw)
        maker = _maker(
            [point.with_values(values) for point in points for values in point.grid.candidates()]
        )
        self._maker = maker
        every = [Tuning(point, maker) for point in points]
        _check_keys(every, raw)
        _check_labels(every)
        self._picks: list[RunSpec] = []
        self._choosers: dict[Tuning, Tuning] = {}
        """For each point, the one whose trials choose for it."""
        cells: dict[str, Tuning] = {}
        for own in every:
            first = own.candidates[0]
            if first.is_pick:
                self._picks.append(first)
                continue
            any_seed = {} if first.config.retune else {"seed": 0}
            cell = [
                (spec.resolved() | any_seed, spec.code, spec.data_key) for spec in own.candidates
            ]
            self._choosers[own] = cells.setdefault(
                fingerprint.hash_of(cell, schema.plain(first.config.search)), own
            )
        self.searches = [own for own in cells.values() if len(own.candidates) > 1]
        self.notices, self.fairness = [*maker.notices, *maker.fairness], list(maker.fairness)
        for spec in [own.candidates[0] for own in self.searches] + self._picks:
            if not len(spec.setup.population.shares["validation"].index):
                raise InputError(
                    "`tune` and `pick` choose on validation rows; set split.validation above 0."
                )
        self.specs = [spec for own in self._choosers for spec in own.candidates]
        self._blends(self.specs)
        self.config: Config = self.specs[0].config
        self.link = getattr(maker, "link", None)
        """The way to real sites, if it runs on those."""

    def trials(self, done: Done) -> Iterator[list[RunSpec]]:
        """The next trials of all searches. They must be in `done` before more are asked for."""
        for batches in itertools.zip_longest(
            *(own.batches(done) for own in self.searches), fillvalue=()
        ):
            yield unique(spec for batch in batches for spec in batch)

    def _chosen(self, done: Done) -> dict[Tuning, RunSpec]:
        """Two variants that come to the same settings stay two runs, of which the second trains nothing."""
        found, variants = {}, defaultdict[str, list[str]](list)
        for own, chooser in sorted(self._choosers.items(), key=lambda pair: not pair[0].grid.axes):
            spec = own.candidates[0]
            if len(own.candidates) > 1:
                spec = (
                    chooser.choice(done) if chooser is own else own.spec(chooser.choice(done).tuned)
                )
            variant, others = (
                json.dumps([spec.config.label, schema.plain(spec.grid)]),
                variants[spec.id],
            )
            others += [variant] * (variant not in others)
            found[own] = replace(spec, twin=twin) if (twin := others.index(variant)) else spec
        return {own: found[own] for own in self._choosers}

    def untuned(self) -> list[RunSpec]:
        """The runs that wait for no choice."""
        return unique(own.candidates[0] for own in self._choosers if len(own.candidates) == 1)

    def runs(self, done: Done) -> list[RunSpec]:
        """The runs that the command reports, once the trials are done."""
        chosen = unique(self._chosen(done).values())
        return chosen + self._blends(chosen)

    def varied(self, spec: RunSpec, changes: Raw) -> RunSpec:
        """Return a run like one of the command's, with other values for some keys. `method` is replaced whole."""
        raw = spec.raw
        for key, value in changes.items():
            raw = put(raw, key, value)
        return self._maker.spec(raw)

    def _blends(self, runs: list[RunSpec]) -> list[RunSpec]:
        blends = []
        for pick in self._picks:
            members = [
                spec for spec in runs if spec.partition_key == pick.partition_key and not spec.twin
            ]
            members = [spec for spec in members if spec.has_conditions_of(pick)]
            if not members or not all(spec.config.train.keep_predictors for spec in members):
                raise InputError(
                    "`pick` blends the other methods of a sweep, and needs their train.keep_predictors."
                )
            if (
                len({spec.config.train.rounds for spec in members}) > 1
                and pick.setup.population.change
            ):
                raise InputError("Under drift, `pick` needs runs that have the same train.rounds.")
            blends.append(_blend(pick, members))
        return unique(blends)

    def tuning(self, done: Done) -> list[dict[str, Any]]:
        """Each trial with its validation score, and whether it was chosen."""
        chosen = self._chosen(done)
        return [
            {
                "id": spec.id,
                "run": chosen[own].id,
                "method": spec.method.name,
                "seed": spec.config.seed,
                "values": schema.plain(spec.tuned),
                "validation": done[spec.id].get(f"validation_{spec.setup.task.metric}"),
                "rounds": spec.config.train.rounds,
                "stopped": spec.id != whole,
                "error": done[spec.id]["error"],
                "chosen": whole == replace(chosen[own], twin=0).id
                if chosen[own].twin
                else whole == chosen[own].id,
            }
            for own in self.searches
            for whole, spec in own.trials.items()
        ]

    def doubts(self, done: Done) -> list[str]:
        """What a reader should know of how the choices were made."""
        chosen, edges, searches = (
            self._chosen(done),
            Counter[tuple[str, str, str]](),
            Counter[str](),
        )
        for own in (own for own in self.searches if done[chosen[own].id]["status"] == "finished"):
            spec = chosen[own]
            searches[name := spec.config.label or spec.method.name] += 1
            edges.update(
                (name, key, side)
                for key, value in spec.tuned.items()
                if (side := own.grid.edge(key, value))
            )
        told = defaultdict[str, list[str]](list)
        for (name, key, side), count in edges.most_common():
            told[name].append(f"the {side} {key} in {count} of {searches[name]}")
        found = [
            f"Choices for {name} lie on the edge of its grid: {', '.join(told[name])}. A wider grid may do better."
            for name in searches
            if name in told
        ]
        pairs = [
            (chosen[by], chosen[own])
            for own, by in self._choosers.items()
            if by is not own and by.trials
        ]
        if shared := max((_seen_before(*pair) for pair in pairs), default=0):
            found.append(
                f"{SHARED_CHOICE}, up to {shared:.0%} of a seed's test rows were validation rows when the first"
                " seed chose for it, so its score may be too high."
            )
        return found


def _blend(pick: RunSpec, members: list[RunSpec]) -> RunSpec:
    """It takes its members' inputs, whatever `model` it was given itself."""
    parts = {(name, repr(model.implied)) for spec in members for name, model in spec.models.items()}
    if len({spec.federated for spec in members}) > 1 or len(parts) > len(dict(parts)):
        raise InputError(
            "`pick` blends runs whose models read the same inputs. So pretrained models must have one base, length and"
            " kind of adapter, and none can be blended with another kind of model, or under fedex-lora or feddpa."
        )
    federated = members[0].federated
    return replace(
        pick,
        members=members,
        federated=federated,
        setup=replace(pick.setup, population=federated.population),
    )


def _seen_before(chooser: RunSpec, spec: RunSpec) -> float:
    chose, tested = (
        own.federated.origins[own.setup.population.shares[part].index]  # type: ignore[index]
        for own, part in ((chooser, "validation"), (spec, "test"))
    )
    return float(np.isin(tested, chose).mean()) if len(tested) else 0.0


def _check_keys(every: list[Tuning], raw: Raw) -> None:
    unused_settings.require([spec.idle for own in every for spec in own.candidates])
    items = defaultdict[str, list[Tuning]](list)
    for own in (own for own in every if own.point.item is not None):
        items[repr(own.point.item)].append(own)
    for item, found in ((found[0].point.item or {}, found) for found in items.values()):
        keys = [key.removeprefix("tune.") for key in schema.flatten(item)]
        unused_settings.require([spec.idle for own in found for spec in own.candidates], keys)
        if any(key.startswith("search") for key in item) and not any(
            own.grid.axes for own in found
        ):
            raise InputError(
                "search has no effect in an item of `runs` that is not tuned. Remove it."
            )
    config = every[0].candidates[0].config
    if "tune" not in raw and not any(
        own.grid.axes for own in every
    ):  # an override may have emptied it
        for key in ["search"] * (config.search != Search()) + ["retune"] * (not config.retune):
            raise InputError(
                f"{key} has no effect, since nothing is tuned. Remove it, or set `tune`."
            )


def _check_labels(every: list[Tuning]) -> None:
    """What else is swept is added to a label. But two items of `runs` must be told apart by their own."""
    owners: dict[tuple[str, str], Raw | None] = {}
    for own in every:
        spec, item = own.candidates[0], own.point.item
        if item and item.get("label") and spec.config.label:
            other = owners.setdefault((spec.config.label, spec.partition_key), item)
            if repr(other) != repr(item):
                raise InputError(
                    f"Two items of `runs` have the label {spec.config.label!r}. Give each its own."
                )
