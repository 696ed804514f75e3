"""The results folder, which is the truth that MLflow and the report mirror."""

from __future__ import annotations

import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from fedkin.core import roles
from fedkin.core.errors import InputError, unknown
from fedkin.storage import formats
from fedkin.storage.stores import Given, Place, place
from fedkin_pipelines.results.ownership import SUMMARY
from fedkin_pipelines.results.tables import read_result, read_table

Summary = dict[str, Any]
IMPORTANCE = "importance"
ROLES_BY_NAME = {"local": "alone", "central": "pooled"}


def _variant(run: Summary) -> tuple[Any, ...]:
    return run["config"].get("label"), run.get("grid") or {}, run.get("baseline")


def _add_roles(runs: list[Summary]) -> None:
    """Give each run its role, if the release that wrote the summary did not."""
    by_id = {run["id"]: run for run in runs}
    for run in sorted(runs, key=lambda run: "blends" in run):
        if "role" in run:
            continue
        members = [by_id[name]["role"] for name in run.get("blends", ()) if name in by_id]
        run["role"] = (
            roles.of_blend(members) if members else ROLES_BY_NAME.get(run["method"], "federated")
        )


class ResultsFolder:
    """A results folder. Tables are pyarrow's; `.to_pandas()` makes DataFrames of them."""

    def __init__(self, folder: Given, *more: Given) -> None:
        """With `more` folders, it holds the runs of them all, each once."""
        self.folder = place(folder)
        self.runs: list[Summary] = []
        """As in summary.json."""
        self.baselines: list[Summary] = []
        """The runs that were added for the verdict, as further ways for a client to work alone."""
        self._places: dict[str, tuple[Summary, Place]] = {}
        self._tables: dict[Place, pa.Table] = {}
        first, *others = (self._take(place(path)) for path in (folder, *more))
        self.summary: Summary = first | {"runs": self.runs, "baselines": self.baselines}
        for other in others:
            self.summary["name"] += f" + {other['name']}" * (other["name"] != first["name"])
            for key in ("tuning", "notices"):
                both = (*self.summary.get(key, ()), *other.get(key, ()))
                self.summary[key] = list({json.dumps(item): item for item in both}.values())

    def _take(self, folder: Place) -> Summary:
        if not (folder / SUMMARY).is_file():
            raise InputError(f"{folder} is not a results folder: it has no {SUMMARY}.")
        summary, names = read_result(folder / SUMMARY, formats.RESULTS, "runs"), {}
        _add_roles(summary["runs"])
        for run in (*summary["runs"], *summary.get("baselines", ())):
            stored, twin = run["id"], 1
            while (other := self._places.get(run["id"])) and _variant(other[0]) != _variant(run):
                run["id"] = names[stored] = f"{stored}v{(twin := twin + 1)}"
            if not other:
                (self.baselines if run.get("baseline") else self.runs).append(run)
                self._places[run["id"]] = run, folder / "runs" / stored
            elif other[0]["status"] != "finished":
                other[0].update(run)
                self._places[run["id"]] = other[0], folder / "runs" / stored
        for trial in summary.get("tuning", ()) if names else ():
            trial["run"] = names.get(trial.get("run"), trial.get("run"))
        return summary

    @property
    def failed(self) -> list[Summary]:
        return [run for run in (*self.runs, *self.baselines) if run["status"] != "finished"]

    @property
    def ok(self) -> bool:
        return not self.failed

    def find(self, run: str | None = None) -> Summary:
        """A run by its id, the start of its id, or its method's or baseline's name. With one run, None will do."""
        if run in self._places:
            return self._places[run][0]
        found = [other for other in self.runs if run in (other["id"], other["method"], None)]
        found = found or [other for other in self.runs if other["id"].startswith(str(run))]
        found = found or [other for other in self.baselines if other["baseline"] == run]
        if not found:
            raise unknown("run", run, (other["id"] for other in self.runs))
        if len(found) > 1:
            raise InputError(f"Name one run of these: {', '.join(other['id'] for other in found)}.")
        return found[0]

    def path(self, run: str | None, table: str) -> Place:
        return self._places[self.find(run)["id"]][1] / f"{table}.parquet"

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
        if "sites" in self.find(run):
            raise InputError(
                "This run was on real sites. Each has its predictions in its own results folder."
            )
        return read_table(self.path(run, "predictions"))

    def layers(self, run: str | None = None) -> pa.Table:
        """The layer study, if `train.layer_study` asked for it."""
        return self._read(run, "layers")
