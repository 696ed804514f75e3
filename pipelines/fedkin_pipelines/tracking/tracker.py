"""What goes to MLflow: one parent run for a command, and a child for each of its runs."""

import shlex
import uuid
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedkin.storage import files, formats
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.sections import Tracking, without_password
from fedkin_pipelines.planning import fingerprint
from fedkin_pipelines.results.folder import Summary
from fedkin_pipelines.results.ownership import TRACKING
from fedkin_pipelines.results.tables import read_table
from fedkin_pipelines.tracking.mlflow_sync import Entry, MlflowSync, tracking_uri

TOTALS = ("bytes_up", "bytes_down", "seconds", "client_steps")


class Tracker:
    """Runs are found again by a key made of the results folder's own token and their id."""

    def __init__(self, settings: Tracking, name: str, out: Path, ids: list[str], say: Callable[[str], None]) -> None:
        self.out, self.uri = out, tracking_uri(settings.uri)
        self._sync = MlflowSync(self.uri, name, say) if settings.enabled else None
        try:
            self._token = files.read_versioned(out / TRACKING, formats.TRACKING, "token")["token"]
        except files.Unreadable:
            self._token = uuid.uuid4().hex
            files.write_versioned(out / TRACKING, formats.TRACKING, {"token": self._token})
        self._parent = Entry(self._key(ids), name, tags={"fedkin.results": out.absolute()})
        self._children: dict[str, Entry] = {}
        self._update(self._parent)

    def _key(self, what: object) -> str:
        return fingerprint.hash_of(self._token, what)[:32]

    def _update(self, entry: Entry, **changes: Any) -> None:
        if self._sync:
            self._sync.update(entry, **changes)

    def _child(self, run: Summary) -> Entry:
        if run["id"] not in self._children:
            tags = {f"fedkin.{name}": run[name] for name in ("id", "method", "data_digest", "code_version")}
            tags["fedkin.version"] = version("fedkin")
            params = schema.flatten(run["config"]) | {"method": run["method"]}
            self._children[run["id"]] = Entry(self._key(run["id"]), run["id"], self._parent, params, tags)
        return self._children[run["id"]]

    def rounds(self, run: Summary, rows: list[dict[str, Any]]) -> None:
        entry = self._child(run)
        self._update(entry, rows=entry.rows | {row["round"]: row for row in rows})

    def ended(self, run: Summary) -> None:
        folder = self.out / "runs" / run["id"]
        if run["status"] != "finished":
            self._update(self._child(run), status="FAILED", artifacts=[folder / "config.yaml"])
            return
        rows = read_table(folder / "rounds.parquet").to_pylist()
        final = {f"total_{name}" if name in TOTALS else name: value for name, value in run.items()}
        for row in rows:
            for name in TOTALS if "stage" in row else ():
                final[f"{row['stage']}.{name}"] = final.get(f"{row['stage']}.{name}", 0) + (row.get(name) or 0)
        del final["seed"], final["cached"]
        artifacts = [folder / "config.yaml", *(folder / f"{name}.parquet" for name in ("clients", "layers", "rounds"))]
        by_round = {row["round"]: row for row in rows}
        self._update(self._child(run), rows=by_round, final=final, artifacts=artifacts, status="FINISHED")

    def run_ids(self) -> dict[str, str | None]:
        """Wait for MLflow within reason. A run that it does not hold whole has None."""
        if self._sync and not self._sync.down:
            self._sync.flush()
        return {name: None if entry.behind else entry.run_id for name, entry in self._children.items()}

    def close(self, status: str) -> None:
        for entry in self._children.values():
            if entry.status == "RUNNING":
                self._update(entry, status=status)
        self._update(
            self._parent,
            status=status,
            artifacts=[self.out / name for name in ("summary.json", "verdict.json", "report.html")],
        )
        if self._sync:
            if not self._sync.down:
                self._sync.flush()
            self._sync.close()


def how_to_open(settings: Tracking) -> str:
    uri = without_password(tracking_uri(settings.uri))
    return uri if uri.startswith("http") else f"mlflow ui --backend-store-uri {shlex.quote(uri)}"
