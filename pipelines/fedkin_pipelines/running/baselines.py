"""The runs that a command adds, so that "alone" is the best that a client can do by itself.

They are planned once the command's own runs have finished, since only then is it known how much
each of those has trained.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fedkin.methods.local import Local
from fedkin.methods.ridge import Ridge
from fedkin_pipelines.config.loading import Raw
from fedkin_pipelines.planning.experiment import Experiment
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.planning.tuning import Summaries
from fedkin_pipelines.results.folder import Summary
from fedkin_pipelines.results.runs import variant
from fedkin_pipelines.verdict import variants
from fedkin_pipelines.verdict.incentives import likeness
from fedkin_pipelines.verdict.variants import Variant

ROUNDING = 1e-6


class _BaselineRecipe(NamedTuple):
    """A baseline, as changes to the config of one of the command's runs."""

    name: str
    source: RunSpec
    changes: Raw


def are_wanted(specs: Sequence[RunSpec]) -> bool:
    """Return whether some runs ask if joining pays: one works alone, and another joins."""
    return specs[0].config.baselines and {"alone", "federated"} <= {spec.role for spec in specs}


def plan(experiment: Experiment, specs: Sequence[RunSpec], done: Summaries) -> list[RunSpec]:
    """Return the baselines for a command's finished runs, except those that are among them."""
    if not are_wanted(specs):
        return []
    by_id = {spec.id: spec for spec in specs if not spec.members}
    summaries = [{**done[spec.id], **variant(spec)} for spec in by_id.values()]
    baselines: dict[str, RunSpec] = {}
    for federation in variants.grouped(summaries):
        alone = [each for each in federation.variants if each.role == "alone"]
        joined = [each for each in federation.variants if each.role == "federated"]
        if not alone or not joined:
            continue
        for recipe in (*_ridge(alone, by_id), *_longer(alone, joined, by_id)):
            baseline = experiment.varied(recipe.source, recipe.changes | {"label": None})
            if baseline.id not in by_id:
                baselines.setdefault(baseline.id, replace(baseline, baseline=recipe.name))
    return list(baselines.values())


def _ridge(alone: list[Variant], by_id: dict[str, RunSpec]) -> Iterator[_BaselineRecipe]:
    """Yield a penalised regression for each split of a table, unless the command has one."""
    if any(by_id[each.runs[0]["id"]].setup.method == Ridge() for each in alone):
        return
    for run in alone[0].runs:
        spec = by_id[run["id"]]
        population = spec.setup.population
        if population.inputs.is_flat and spec.setup.task.name in Ridge.tasks:
            # One round fits it, but under drift it must reach the rows of the last round.
            rounds = spec.config.train.rounds if population.change else 1
            train = {"rounds": max(rounds, 1), "eval_every": 0, "select": "last", "layer_study": []}
            yield _BaselineRecipe("ridge", spec, {"method": "ridge", "train": train})


def _longer(
    alone: list[Variant], joined: list[Variant], by_id: dict[str, RunSpec]
) -> Iterator[_BaselineRecipe]:
    """Yield `local` with as many passes through a client's rows as any method that joins took."""
    for partner, rival_runs in _rivals_by_partner(alone, joined).items():
        for run in partner.runs:
            if run["status"] != "finished":
                continue
            spec = by_id[run["id"]]
            rounds = max(spec.config.train.rounds, 1)
            newcomer_rounds = spec.setup.newcomer_rounds
            passes = _passes_per_round(rival_runs, rounds, newcomer_rounds)
            if passes <= _passes_per_round([run], rounds, newcomer_rounds) + ROUNDING:
                continue
            changes: Raw = {"train.rounds": rounds, "method.passes": passes}
            if isinstance(spec.setup.method, Local):
                name = partner.name.replace(partner.stem, f"{partner.stem}-longer", 1)
                yield _BaselineRecipe(name, spec, changes)
            else:
                yield _BaselineRecipe("local-longer", spec, {"method": "local"} | changes)


def _rivals_by_partner(alone: list[Variant], joined: list[Variant]) -> dict[Variant, list[Summary]]:
    """Group the finished runs that join by the variant of training alone that is most like each."""
    rivals: dict[Variant, list[Summary]] = {}
    for method in joined:
        partner = max(alone, key=lambda other: _fitness_as_partner(other, method))
        finished = [run for run in method.runs if run["status"] == "finished"]
        rivals.setdefault(partner, []).extend(finished)
    return rivals


def _fitness_as_partner(alone: Variant, joined: Variant) -> tuple[bool, int]:
    trains_by_passes = any(run.get("own_passes") for run in alone.runs)
    return trains_by_passes, likeness(joined.runs[0], alone.runs[0])


def _passes_per_round(runs: Sequence[Summary], rounds: int, newcomer_rounds: int) -> float:
    """Return the pace at which members and newcomers get as many passes as in any of these runs."""
    of_members = [(run.get("own_passes") or 0) / rounds for run in runs]
    of_newcomers = [(run.get("newcomer_own_passes") or 0) / newcomer_rounds for run in runs]
    return max([*of_members, *of_newcomers], default=0.0)
