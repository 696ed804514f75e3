"""One run's folder: writing it, and finding it again as a cached run."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import yaml

from fedkin.core.numerics import NUMERICS
from fedkin.runtime.outcome import Outcome
from fedkin.storage import files, formats
from fedkin_pipelines.config import schema
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.results import predictors
from fedkin_pipelines.results.folder import Summary
from fedkin_pipelines.results.tables import table_of, write_table

RESULT = "result.json"
ROUND_COLUMNS = ("round", "accuracy", "loss", "bytes_up", "bytes_down", "seconds")
CLIENT_COLUMNS = ("client", "n_train", "n_test", "accuracy", "macro_f1")
FIGURES = (
    *("rounds", "clients", "rows", "classes", "accuracy", "mean_accuracy", "worst_accuracy", "macro_f1"),
    *("global_accuracy", "bytes_up", "bytes_down", "seconds", "seconds_per_round", "engine", "actors", "digest"),
)


def describe(spec: RunSpec) -> Summary:
    """What is known of a run before it has run."""
    return {
        "id": spec.id,
        "method": spec.method.name,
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
        "labels": spec.federated.label_names,
        "tuned": schema.plain(spec.tuned),
        "config": spec.resolved(),
    }


def write_config(folder: Path, spec: RunSpec) -> None:
    config = spec.resolved()
    if spec.members:
        varied = [{key: member.resolved()[key] for key in ("model", "method", "train")} for member in spec.members]
        config["sweep"] = {"runs": [*varied, {"method": config.pop("method")}]}
    files.write(folder / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def write_run(folder: Path, spec: RunSpec, outcome: Outcome) -> Summary:
    population, stages = spec.setup.population, getattr(spec.setup.method, "stages", None)
    rounds = [row | ({"stage": stages[row["round"] > 0]} if stages else {}) for row in outcome.rounds]
    labels, clients = population.labels.numpy(), [dict(row) for row in outcome.clients]
    for row in clients:
        own = labels[population.index(row.pop("id"), "train")].ravel()
        row["label_counts"] = np.bincount(own, minlength=population.classes).tolist()
    write_table(folder / "rounds.parquet", table_of(rounds, ROUND_COLUMNS))
    write_table(folder / "clients.parquet", table_of(clients, CLIENT_COLUMNS))
    if outcome.layers:
        write_table(folder / "layers.parquet", table_of(outcome.layers))
    figures = outcome.figures | {"notices": [*spec.notices, *outcome.notices]}
    files.write_versioned(folder / RESULT, formats.RESULTS, figures)  # last: it marks the run as finished
    return describe(spec) | figures | {"status": "finished"}


def cached_run(folder: Path, spec: RunSpec) -> Summary | None:
    """The run, if all of its files are there. Whatever was removed is made again from the checkpoint."""
    needed = [RESULT, "rounds.parquet", "clients.parquet"]
    needed += [f"{predictors.FOLDER}/{predictors.INDEX}"] * spec.config.train.keep_predictors
    if not all((folder / name).is_file() for name in needed):
        return None
    try:
        json.loads((folder / RESULT).read_bytes())
        for name in needed[1:3]:
            pyarrow.parquet.read_metadata(folder / name)
    except (ValueError, OSError):
        return None
    figures = {
        key: value for key, value in files.read_versioned(folder / RESULT, formats.RESULTS).items() if key != "format"
    }
    return describe(spec) | figures | {"status": "finished", "cached": True}
