"""One run's folder: writing it, and finding it again as a cached run."""

from __future__ import annotations

import uuid
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import yaml

from fedkin.core.numerics import NUMERICS
from fedkin.data.population import EVERYONE
from fedkin.runtime import accounts
from fedkin.runtime.outcome import Predicted, RunOutcome
from fedkin.storage import files, formats
from fedkin.storage.checkpoints import Checkpoints
from fedkin.storage.stores import Place
from fedkin.user_code.opened_files import first_changed
from fedkin_pipelines.config import schema
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.results import predictors
from fedkin_pipelines.results.folder import Summary
from fedkin_pipelines.results.tables import read_table, table_of, write_table

RESULT = "result.json"
REVISION = "revision.txt"
ROUND_COLUMNS = ("round", "accuracy", "loss", "bytes_up", "bytes_down", "seconds")
CLIENT_COLUMNS = ("client", "n_train", "n_test", "accuracy", "macro_f1")
FIGURES = (
    *(
        "rounds",
        "clients",
        "rows",
        "classes",
        "accuracy",
        "mean_accuracy",
        "worst_accuracy",
        "macro_f1",
    ),
    *(
        "global_accuracy",
        "bytes_up",
        "bytes_down",
        "seconds",
        "seconds_per_round",
        "engine",
        "actors",
        "digest",
    ),
    *accounts.FIGURES,
)


def describe(spec: RunSpec) -> Summary:
    """What is known of a run before it has run."""
    return {
        "id": spec.id,
        "method": spec.method.name,
        "role": spec.role,
        "seed": spec.config.seed,
        "status": "failed",
        "error": None,
        "cached": False,
        "metric": spec.setup.task.metric,
        **dict.fromkeys(FIGURES),
        "mlflow_run_id": None,
        "data_digest": spec.data_key,
        "partition_digest": spec.partition_key,
        "code_version": f"numerics-{NUMERICS}",
        "code": spec.code,
        "labels": list(spec.setup.task.labels),
        "task": spec.setup.task.described(),
        **variant(spec),
    }


def variant(spec: RunSpec) -> Summary:
    """What may differ where one run serves several variants, as a trial of each."""
    made = {"swept": spec.swept, "tuned": spec.tuned, "grid": spec.grid, "idle": list(spec.idle)}
    return schema.plain(made) | {"baseline": spec.baseline, "config": spec.resolved()}


def write_config(folder: Place, spec: RunSpec) -> None:
    config = spec.resolved()
    if spec.members:
        varied = [
            {key: member.resolved()[key] for key in ("label", "model", "method", "train")}
            for member in spec.members
        ]
        config["sweep"] = {"runs": [*varied, {key: config.pop(key) for key in ("label", "method")}]}
    files.write(folder / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def _predictions(spec: RunSpec, parts: Sequence[Predicted]) -> pa.Table:
    dataset, sizes = spec.federated.dataset, [len(part.rows) for part in parts]
    index, predictions, labels = map(
        np.concatenate, zip(*((x.rows, x.predictions, x.labels) for x in parts))
    )
    rows, names = spec.federated.origins[index], spec.setup.population.names
    owners = np.repeat(np.arange(len(parts)), sizes)
    columns = {
        "row": rows if dataset.origins is None else dataset.origins[rows],
        "client": pa.array(
            [None if x.client == EVERYONE else names[x.client] for x in parts], pa.string()
        ).take(owners),
        "part": pa.array([part.part for part in parts]).take(owners),
    }
    if dataset.groups is not None:  # the source's own test set may have none
        groups = np.append(
            dataset.groups,
            dataset.groups.max() + 1 + np.arange(len(dataset.labels) - len(dataset.groups)),
        )
        columns["group"] = groups[rows]
    return pa.table(columns | spec.setup.task.columns(predictions, labels))


def write_run(folder: Place, spec: RunSpec, outcome: RunOutcome) -> Summary:
    stages = getattr(spec.setup.method, "stages", None)
    rounds = [
        row | ({"stage": stages[row["round"] > 0]} if stages else {}) for row in outcome.rounds
    ]
    clients = [
        {name: value for name, value in row.items() if name != "id"} for row in outcome.clients
    ]
    tables = {
        "rounds": table_of(rounds, ROUND_COLUMNS),
        "clients": table_of(clients, CLIENT_COLUMNS),
    }
    if "sites" not in outcome.figures:  # real ones keep their predictions
        tables["predictions"] = _predictions(spec, outcome.predicted)
    if outcome.layers:
        tables["layers"] = table_of(outcome.layers)
    for name, table in tables.items():
        write_table(folder / f"{name}.parquet", table)
    figures = outcome.figures | {"notices": [*spec.notices, *outcome.notices]}
    if spec.opened_files:
        figures["opened_files"] = dict(spec.opened_files)
    # Last: it marks the run as finished.
    files.write_versioned(folder / RESULT, formats.RESULTS, figures | {"tables": list(tables)})
    return describe(spec) | figures | {"status": "finished"}


def retire_outdated(folder: Place) -> None:
    """Take a stored result out of use if a file that its run read has changed. The run's next result replaces it."""
    try:
        figures = files.read_versioned(folder / RESULT, formats.RESULTS)
    except files.Unreadable:
        return
    if first_changed(figures.get("opened_files", {})):
        files.write(folder / REVISION, uuid.uuid4().hex)
        for path in (folder / "importance.parquet", folder / RESULT):
            if path.exists():
                path.unlink()


def revision(folder: Place) -> str | None:
    """Return what tells this result from the outdated ones that had its id before."""
    path = folder / REVISION
    return path.read_bytes().hex() if path.exists() else None


def cached_run(folder: Place, spec: RunSpec) -> Summary | None:
    """The run, if all of its files are whole. Else they are made again, from the newest checkpoint that is."""
    try:
        figures = files.read_versioned(
            folder / RESULT, formats.RESULTS, "rounds", "digest", "notices"
        )
        for name in figures.pop("tables", ("rounds", "clients")):
            read_table(folder / f"{name}.parquet")
        if spec.config.train.keep_predictors or spec.members:
            predictors.Predictors(folder).check()
    except files.Unreadable:
        return None
    if figures.get("unscored_sites") or Checkpoints(folder / "checkpoint").is_damaged(
        spec.config.train.rounds
    ):
        return None
    if first_changed(figures.get("opened_files", {})):
        return None
    del figures["format"]
    return describe(spec) | figures | {"status": "finished", "cached": True}
