"""The results folder, which is the truth that MLflow and the report mirror."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import yaml

from fedkin import files
from fedkin.errors import InputError, unknown
from fedkin.numerics import NUMERICS
from fedkin.packs import FORMAT
from fedkin_pipelines import predictors, schema

if TYPE_CHECKING:
    from fedkin.outcome import Outcome
    from fedkin_pipelines.jobs import Job

Summary = dict[str, Any]
SUMMARY, RESULT = "summary.json", "result.json"
ROUND_COLUMNS = ("round", "accuracy", "loss", "bytes_up", "bytes_down", "seconds")
CLIENT_COLUMNS = ("client", "n_train", "n_test", "accuracy", "macro_f1")
FIGURES = (
    *("rounds", "clients", "rows", "classes", "accuracy", "mean_accuracy", "worst_accuracy", "macro_f1"),
    *("global_accuracy", "bytes_up", "bytes_down", "seconds", "seconds_per_round", "engine", "actors", "digest"),
)


def _column(values: list[Any]) -> pa.Array:
    values = [None if isinstance(value, float) and not math.isfinite(value) else value for value in values]
    try:
        array = pa.array(values)
    except (pa.ArrowException, OverflowError, TypeError):  # a method may log anything
        array = None
    if array is None or "struct" in str(array.type):
        return pa.array([None if value is None else json.dumps(schema.plain(value)) for value in values])
    return array.cast(pa.float64()) if pa.types.is_null(array.type) else array


def table_of(rows: Sequence[dict[str, Any]], first: Sequence[str] = ()) -> pa.Table:
    names = dict.fromkeys([*first, *(name for row in rows for name in row)])
    return pa.table({str(name): _column([row.get(name) for row in rows]) for name in names})


def _write_table(path: Path, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(table.replace_schema_metadata({"fedkin.format": str(FORMAT)}), sink)
    files.write(path, sink.getvalue().to_pybytes())


def read_table(path: Path) -> pa.Table:
    try:
        with path.open("rb") as file:
            return pyarrow.parquet.ParquetFile(file).read(use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}. Run the command again to make it anew.") from error


def describe(job: Job) -> Summary:
    """What is known of a run before it has run."""
    return {
        "id": job.id,
        "method": job.method.name,
        "seed": job.config.seed,
        "status": "failed",
        "error": None,
        "cached": False,
        "metric": job.setup.task.metric,
        **dict.fromkeys(FIGURES),
        "mlflow_run_id": None,
        "data_digest": job.data_key,
        "partition_digest": job.partition_key,
        "code_version": f"numerics-{NUMERICS}",
        "code": job.code,
        "labels": job.federated.label_names,
        "tuned": schema.plain(job.tuned),
        "config": job.resolved(),
    }


def write_config(folder: Path, job: Job) -> None:
    config = job.resolved()
    if job.members:
        varied = [{key: member.resolved()[key] for key in ("model", "method", "train")} for member in job.members]
        config["sweep"] = {"runs": [*varied, {"method": config.pop("method")}]}
    files.write(folder / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def write_run(folder: Path, job: Job, outcome: Outcome) -> Summary:
    population, stages = job.setup.population, getattr(job.setup.method, "stages", None)
    rounds = [row | ({"stage": stages[row["round"] > 0]} if stages else {}) for row in outcome.rounds]
    labels, clients = population.labels.numpy(), [dict(row) for row in outcome.clients]
    for row in clients:
        own = labels[population.index(row.pop("id"), "train")].ravel()
        row["label_counts"] = np.bincount(own, minlength=population.classes).tolist()
    _write_table(folder / "rounds.parquet", table_of(rounds, ROUND_COLUMNS))
    _write_table(folder / "clients.parquet", table_of(clients, CLIENT_COLUMNS))
    if outcome.layers:
        _write_table(folder / "layers.parquet", table_of(outcome.layers))
    figures = outcome.figures | {"notices": [*job.notices, *outcome.notices]}
    files.write_json(folder / RESULT, {"format": FORMAT, **figures})  # last: it marks the run as finished
    return describe(job) | figures | {"status": "finished"}


def cached_run(folder: Path, job: Job) -> Summary | None:
    """The run, if all of its files are there. Whatever was removed is made again from the checkpoint."""
    needed = [RESULT, "rounds.parquet", "clients.parquet"]
    needed += [f"{predictors.FOLDER}/{predictors.INDEX}"] * job.config.train.keep_predictors
    if not all((folder / name).is_file() for name in needed):
        return None
    try:
        json.loads((folder / RESULT).read_bytes())
        for name in needed[1:3]:
            pyarrow.parquet.read_metadata(folder / name)
    except (ValueError, OSError):
        return None
    figures = {key: value for key, value in files.read_versioned(folder / RESULT).items() if key != "format"}
    return describe(job) | figures | {"status": "finished", "cached": True}


class Results:
    """A results folder. Tables are pyarrow's; `.to_pandas()` makes DataFrames of them."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        if not (self.folder / SUMMARY).is_file():
            raise InputError(f"{self.folder} is not a results folder: it has no {SUMMARY}.")
        self.summary = files.read_versioned(self.folder / SUMMARY)
        self.runs: list[Summary] = self.summary["runs"]
        """As in summary.json."""
        self._tables: dict[Path, pa.Table] = {}

    @property
    def ok(self) -> bool:
        return all(run["status"] == "finished" for run in self.runs)

    @property
    def table(self) -> pa.Table:
        """A row for each run."""
        return table_of([{k: v for k, v in run.items() if not isinstance(v, dict | list)} for run in self.runs])

    def find(self, run: str | None = None) -> Summary:
        """A run by its id, by the start of its id, or by its method's name. With one run, None will do."""
        found = [other for other in self.runs if run in (other["id"], other["method"], None)]
        found = found or [other for other in self.runs if other["id"].startswith(str(run))]
        if not found:
            raise unknown("run", run, (other["id"] for other in self.runs))
        if len(found) > 1:
            raise InputError(f"Name one run of these: {', '.join(other['id'] for other in found)}.")
        return found[0]

    def _read(self, run: str | None, name: str) -> pa.Table:
        path = self.folder / "runs" / self.find(run)["id"] / f"{name}.parquet"
        if path not in self._tables:
            self._tables[path] = read_table(path)
        return self._tables[path]

    def rounds(self, run: str | None = None) -> pa.Table:
        return self._read(run, "rounds")

    def clients(self, run: str | None = None) -> pa.Table:
        return self._read(run, "clients")

    def layers(self, run: str | None = None) -> pa.Table:
        """The layer study, if `train.layer_study` asked for it."""
        return self._read(run, "layers")

    def export(self, to: str | os.PathLike[str], run: str | None = None, client: str | None = None) -> dict[str, Path]:
        """Write one client's predictor, or all of them, as `fedkin export` does. Returns each client's folder."""
        from fedkin_pipelines import exporting

        return exporting.export(self.folder, run, None if client is None else str(client), Path(to))

    def __repr__(self) -> str:
        from fedkin_pipelines.report import tables

        return tables.render(self, "text")
