"""The results folder, which is the truth that MLflow and the report mirror."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from fedkin.core.errors import InputError, unknown
from fedkin.storage import formats
from fedkin_pipelines.results.ownership import SUMMARY
from fedkin_pipelines.results.tables import read_result, read_table, table_of

Summary = dict[str, Any]
IMPORTANCE = "importance"


class ResultsFolder:
    """A results folder. Tables are pyarrow's; `.to_pandas()` makes DataFrames of them."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        if not (self.folder / SUMMARY).is_file():
            raise InputError(f"{self.folder} is not a results folder: it has no {SUMMARY}.")
        self.summary = read_result(self.folder / SUMMARY, formats.RESULTS, "runs")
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

    def path(self, run: str | None, table: str) -> Path:
        return self.folder / "runs" / self.find(run)["id"] / f"{table}.parquet"

    def _read(self, run: str | None, name: str) -> pa.Table:
        path = self.path(run, name)
        if path not in self._tables:
            self._tables[path] = read_table(path)
        return self._tables[path]

    def rounds(self, run: str | None = None) -> pa.Table:
        return self._read(run, "rounds")

    def clients(self, run: str | None = None) -> pa.Table:
        return self._read(run, "clients")

    def predictions(self, run: str | None = None) -> pa.Table:
        """A row for each held-out row."""
        return read_table(self.path(run, "predictions"))

    def layers(self, run: str | None = None) -> pa.Table:
        """The layer study, if `train.layer_study` asked for it."""
        return self._read(run, "layers")
