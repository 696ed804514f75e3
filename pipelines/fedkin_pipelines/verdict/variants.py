"""Groups runs into federations, and within each into variants, and gives both their unique names.

A *federation* is one set of clients and rows. A *variant* is one method with one set of settings.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from fedkin.core.roles import Role
from fedkin_pipelines.results.folder import Summary
from fedkin_pipelines.verdict import run_settings
from fedkin_pipelines.verdict.naming import assignments, numbered, plural, value_text
from fedkin_pipelines.verdict.run_settings import FEDERATION_KEYS, Settings


@dataclass(eq=False)
class Variant:
    """One method with one set of settings, over its seeds and folds in one federation."""

    runs: list[Summary]
    settings: Settings
    name: str = ""
    named_keys: Collection[str] = ()
    """The keys whose values its name shows."""

    @property
    def role(self) -> Role:
        """What its method stands for in the verdict on joining."""
        return self.runs[0]["role"]

    @property
    def stem(self) -> str:
        """The start of its name, which is the user's label or else the method's name."""
        return self.runs[0]["config"].get("label") or self.runs[0]["method"]


@dataclass(eq=False)
class FederationRuns:
    """The runs of one federation, or those of them that share the values of some further keys."""

    runs: list[Summary]
    settings: Settings
    variants: list[Variant]
    title: str = ""
    title_parts: Collection[str] = ()


def grouped(runs: Iterable[Summary], by: Collection[str] = ()) -> list[FederationRuns]:
    """Group runs into federations and variants, and name both.

    Args:
        runs: The summaries of any runs, finished or not.
        by: Keys whose values divide a federation further. A run without such a key is in all parts.

    Returns:
        The federations or their parts, in the order in which the runs first meet them.
    """
    runs_by_federation = defaultdict[str, list[Summary]](list)
    for run in runs:
        settings = run_settings.federation_settings(run, without=["data.source"])
        identity = json.dumps([run["data_digest"], run["code_version"], settings], sort_keys=True)
        runs_by_federation[identity].append(run)

    training_keys = [key for key in by if not run_settings.is_under(key, FEDERATION_KEYS)]
    federations = []
    for federation_runs in runs_by_federation.values():
        federations += _divide(federation_runs, training_keys)
    _name_variants(federations)
    _name_federations(federations, by)
    return federations


def columns(runs: list[Summary]) -> dict[str, Settings]:
    """Return each run's variant, federation and values of the keys that tell runs apart, by id."""
    keys = run_settings.distinguishing_keys(runs)
    columns_by_run = {}
    for federation in grouped(runs):
        for variant in federation.variants:
            names = {"variant": variant.name, "federation": federation.title}
            for run in variant.runs:
                config = run_settings.flat_config(run) | dict.fromkeys(run.get("idle", ()))
                columns_by_run[run["id"]] = names | {key: config.get(key) for key in keys}
    return columns_by_run


def _divide(runs: list[Summary], keys: Collection[str]) -> list[FederationRuns]:
    """Divide one federation's runs by each combination of values of some training keys."""
    numerics = runs[0]["code_version"].rpartition("-")[2]
    parts = [(runs, run_settings.federation_settings(runs[0]) | {"numerics": numerics})]
    for key in keys:
        parts = [
            (matching_runs, settings | {key: value})
            for part_runs, settings in parts
            for value, matching_runs in _runs_by_value(part_runs, key)
        ]
    return [
        FederationRuns(part_runs, settings, _variants(part_runs, without=keys))
        for part_runs, settings in parts
    ]


def _runs_by_value(runs: list[Summary], key: str) -> list[tuple[Any, list[Summary]]]:
    """Return each value of a key, with the runs that have that value or none."""
    unset = json.dumps(None)
    run_values = [json.dumps(run_settings.value_of(run, key)) for run in runs]
    distinct_values = [value for value in dict.fromkeys(run_values) if value != unset]
    groups = []
    for value in distinct_values or [unset]:
        matching = [run for run, run_value in zip(runs, run_values) if run_value in (value, unset)]
        groups.append((json.loads(value), matching))
    return groups


def _variants(runs: list[Summary], without: Collection[str]) -> list[Variant]:
    variants: dict[tuple[str, int], Variant] = {}
    runs_on_split = Counter[tuple[str, str]]()
    for run in runs:
        settings = {"method": run["method"]} | run_settings.training_settings(run, without)
        settings["code"] = None if "model" in run["tuned"] else run.get("code")
        label = run["config"].get("label")
        identity = json.dumps([settings, label, run.get("grid") or {}], sort_keys=True)
        # Two runs on one split never belong to one variant, however alike they are.
        runs_on_split[identity, run["partition_digest"]] += 1
        repeat = runs_on_split[identity, run["partition_digest"]]
        variant = variants.setdefault((identity, repeat), Variant([], settings))
        variant.runs.append(run)
    return list(variants.values())


def _name_variants(federations: list[FederationRuns]) -> None:
    """Name each variant by the keys that set it apart from others with its stem.

    The keys are gathered over all federations, so that a name means the same in each.
    """
    keys_by_stem = defaultdict[str, dict[str, None]](dict)
    stems_needing_code = set()
    for federation in federations:
        settings_by_stem = defaultdict[str, list[Settings]](list)
        for variant in federation.variants:
            settings_by_stem[variant.stem].append(variant.settings)
        for stem, rivals in settings_by_stem.items():
            varying = run_settings.varying_keys(rivals)
            keys_by_stem[stem] |= dict.fromkeys(key for key in varying if key != "code")
            if _any_alike_but_for_code(rivals):
                stems_needing_code.add(stem)

    for federation in federations:
        names = []
        for variant in federation.variants:
            variant.named_keys = keys_by_stem[variant.stem]
            keys = list(variant.named_keys)
            if variant.stem in stems_needing_code:
                keys.append("code")
            names.append(" ".join([variant.stem, *assignments(variant.settings, keys)]))
        for variant, name in zip(federation.variants, numbered(names)):
            variant.name = name


def _any_alike_but_for_code(rivals: list[Settings]) -> bool:
    """Return whether two differ at most in their code, as two live objects with one name do."""
    distinct = {json.dumps(settings | {"code": None}, sort_keys=True) for settings in rivals}
    return len(distinct) < len(rivals)


def _name_federations(federations: list[FederationRuns], by: Collection[str]) -> None:
    varying = run_settings.varying_keys([federation.settings for federation in federations])
    for federation in federations:
        federation.title_parts = _title_parts(federation, varying, by)
    titles = numbered(", ".join(federation.title_parts) for federation in federations)
    for federation, title in zip(federations, titles):
        federation.title = title


def _title_parts(federation: FederationRuns, varying: list[str], by: Collection[str]) -> list[str]:
    """Return the data, the partition, the number of clients, and whatever else sets it apart."""
    settings = federation.settings
    shown_keys = ["data.source", "partition.kind", "partition.clients"]

    partition = settings["partition.kind"]
    if partition in ("dirichlet", "quantity") and "partition.alpha" not in by:
        partition += f" {settings['partition.alpha']:g}"
        shown_keys.append("partition.alpha")
    parts = [value_text(settings["data.source"]), partition]

    client_count = next((run["clients"] for run in federation.runs if run["clients"]), None)
    if client_count:
        clients = f"{client_count:,} {plural('client', client_count)}"
        scored_count = settings.get("train.eval_clients")
        if scored_count and "train.eval_clients" not in by:
            clients += f" (up to {scored_count:,} scored)"
            shown_keys.append("train.eval_clients")
        parts.append(clients)

    other_keys = [key for key in dict.fromkeys([*by, *varying]) if key not in shown_keys]
    parts += assignments(settings, other_keys)
    return [part for part in parts if part]
