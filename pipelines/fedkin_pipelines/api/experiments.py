"""`run`, and the `Results` that it gives."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import pyarrow as pa

from fedkin.storage.stores import Given, Place, place
from fedkin_pipelines import backends
from fedkin_pipelines.config import loading
from fedkin_pipelines.report.tables import summary_tables
from fedkin_pipelines.results import exporting
from fedkin_pipelines.results.folder import ResultsFolder
from fedkin_pipelines.results.tables import table_of
from fedkin_pipelines.running import command
from fedkin_pipelines.verdict import incentives, variants


class Results(ResultsFolder):
    """A results folder, or several joined. Tables are pyarrow's; `.to_pandas()` makes DataFrames of them."""

    def __init__(self, folder: Given, *more: Given) -> None:
        super().__init__(folder, *more)
        if more:
            incentives.add_incentives(self)

    @cached_property
    def _keys(self) -> dict[str, dict[str, Any]]:
        return variants.columns(self.runs)

    @property
    def table(self) -> pa.Table:
        """A row for each run: its figures, its variant and federation, and each key that is swept or tuned."""
        plain = [
            {k: v for k, v in run.items() if not isinstance(v, dict | list)} for run in self.runs
        ]
        return table_of([own | self._keys[own["id"]] for own in plain])

    def _long(self, read: Callable[[str], pa.Table]) -> pa.Table:
        rows = []
        for run in (run for run in self.runs if run["status"] == "finished"):
            own = {key: run[key] for key in ("id", "method", "seed")} | self._keys[run["id"]]
            rows += [own | row | own for row in read(run["id"]).to_pylist()]
        return table_of(rows)

    def all_rounds(self) -> pa.Table:
        """A row for each round of each run, with the columns that tell the runs apart."""
        return self._long(self.rounds)

    def all_clients(self) -> pa.Table:
        """A row for each client of each run, likewise."""
        return self._long(self.clients)

    def export(
        self,
        to: Given,
        run: str | None = None,
        client: str | None = None,
        *,
        onnx: bool = False,
        model: Any = None,
    ) -> dict[str, Place]:
        """Write one client's predictor, or all of them, as `fedkin export` does. Returns each client's folder.

        `onnx` also writes model.onnx. For that, `model` is the run's factory if it was a live object.
        """
        return exporting.export(
            self.folder, run, None if client is None else str(client), place(to), onnx, model
        )

    def __repr__(self) -> str:
        return summary_tables.render(self, "text")


def run(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    out: Given | None = None,
    *,
    data: Any = None,
    model: Any = None,
    method: Any = None,
    quiet: bool = False,
) -> Results:
    """Run an experiment, or finish what is missing of it, as `fedkin run` does.

    `config` is a path or a dict, whose keys may be dotted. `data`, `model` and `method` may be live objects, here or
    in the dict; a list of methods is a sweep. Bad input raises `InputError`; a failed run shows in `Results.ok`.
    """
    given = {
        "data.source": data,
        "model": model,
        "sweep.method" if isinstance(method, list) else "method": method,
    }
    raw = loading.read(config, [(key, value) for key, value in given.items() if value is not None])
    return Results(command.execute(backends.plan(raw), out, quiet).folder)
