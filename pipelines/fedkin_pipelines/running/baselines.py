"""The runs that a command adds so that "alone" is the best that a client can do by itself.

They are planned once the command's own runs have finished, since only then is it known how much each has trained.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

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


def are_wanted(specs: Sequence[RunSpec]) -> bool:
    """Return whether these runs ask if joining pays, which takes one that works alone and one that joins."""
    return specs[0].config.baselines and {"alone", "federated"} <= {spec.role for spec in specs}


def plan(experiment: Experiment, specs: Sequence[RunSpec], done: Summaries) -> list[RunSpec]:
    """Return the baselines for the command's runs `specs`, less those that are among them already."""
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
        for name, source, changes in (*_ridge(alone, by_id), *_longer(alone, joined, by_id)):
            baseline = experiment.varied(source, changes | {"label": None})
            if baseline.id not in by_id:
                baselines.setdefault(baseline.id, replace(baseline, baseline=name))
    return list(baselines.values())


def _ridge(alone: list[Variant], by_id: dict[str, RunSpec]) -> Iterator[tuple[str, RunSpec, Raw]]:
    """On a table, yield a penalised regression for each split: its name, the run that it varies, and the changes."""
    if any(by_id[each.runs[0]["id"]].setup.method == Ridge() for each in alone):
        return
    for run in alone[0].runs:
        spec = by_id[run["id"]]
        population = spec.setup.population
        if population.inputs.is_flat and spec.setup.task.name in Ridge.tasks:
            rounds = spec.config.train.rounds if population.change else 1
            train = {"rounds": max(rounds, 1), "eval_every": 0, "select": "last", "layer_study": []}
            yield "ridge", spec, {"method": "ridge", "train": train}


def _longer(
    alone: list[Variant], joined: list[Variant], by_id: dict[str, RunSpec]
) -> Iterator[tuple[str, RunSpec, Raw]]:
    """Yield `local` with as many passes through a client's own rows as any method that joins has taken.

    Each such method is matched with the variant of training alone whose settings are most like its own.
    """
    rivals: dict[Variant, list[Summary]] = {}
    for method in joined:
        partner = max(alone, key=lambda other: _fitness_as_partner(other, method))
        rivals.setdefault(partner, []).extend(
            run for run in method.runs if run["status"] == "finished"
        )

    for partner, runs in rivals.items():
        for run in partner.runs:
            spec = by_id[run["id"]]
            rounds = max(spec.config.train.rounds, 1)
            pace = _pace(runs, rounds, spec.setup.newcomer_rounds)
            if (
                run["status"] != "finished"
                or pace <= _pace([run], rounds, spec.setup.newcomer_rounds) + ROUNDING
            ):
                continue
            changes: Raw = {"train.rounds": rounds, "method.passes": pace}
            if isinstance(spec.setup.method, Local):
                yield partner.name.replace(partner.stem, f"{partner.stem}-longer", 1), spec, changes
            else:
                yield "local-longer", spec, {"method": "local"} | changes


def _fitness_as_partner(alone: Variant, joined: Variant) -> tuple[bool, int]:
    trains_by_passes = any(run.get("own_passes") for run in alone.runs)
    return trains_by_passes, likeness(joined.runs[0], alone.runs[0])


def _pace(runs: Sequence[Summary], rounds: int, newcomer_rounds: int) -> float:
    """Return the passes for each round with which members and newcomers get as many as under any of these runs."""
    of_members = [(run.get("own_passes") or 0) / rounds for run in runs]
    of_newcomers = [(run.get("newcomer_own_passes") or 0) / newcomer_rounds for run in runs]
    return max([*of_members, *of_newcomers], default=0.0)
