"""What goes to MLflow: one parent run for a results folder, and a child for each of its runs."""

import functools
import os
import shlex
import uuid
from collections.abc import Callable
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote

from fedkin.storage import files, formats
from fedkin.storage.stores import Place
from fedkin_pipelines.config.sections import Tracking, without_password
from fedkin_pipelines.planning import fingerprint
from fedkin_pipelines.planning.experiment import Experiment
from fedkin_pipelines.results.folder import Summary
from fedkin_pipelines.results.ownership import TRACKING
from fedkin_pipelines.results.runs import revision
from fedkin_pipelines.results.tables import read_table
from fedkin_pipelines.tracking.mlflow_sync import REPORTED, MlflowEntry, MlflowSync, tracking_uri
from fedkin_pipelines.tracking.origins import RunOrigins
from fedkin_pipelines.verdict import variants

TOTALS = ("bytes_up", "bytes_down", "seconds", "client_steps")
TRIAL = "fedkin.trial"
_version = functools.cache(lambda: version("fedkin"))


def _name(run: Summary) -> str:
    """Such as `ditto alpha=0.1 lr=0.05, seed 2`."""
    own = {
        k: v
        for k, v in (run["swept"] | run["tuned"]).items()
        if k not in ("method", "method.name", "seed")
    }
    words = [run["config"]["label"] or run["method"], *variants.in_words(own, own)]
    return f"{' '.join(words)}, seed {run['seed']}"


def _parameters(run: Summary) -> dict[str, Any]:
    """The same keys however the config gave a model or a drift. Only the options of methods and models differ."""
    flat = variants.keys_of(run) | {
        "method": run["method"],
        "partition.drift": run["config"]["partition"]["drift"],
    }
    return {k: v for k, v in flat.items() if not k.startswith("partition.drift.")} | {
        "model": variants.text(run["config"]["model"])
    }


class Tracker:
    """Runs are found again by a key made of the results folder's own token and their id.

    The verdict's baselines get no run of their own: their figures are in the parent's summary.json.
    """

    def __init__(self, experiment: Experiment, out: Place, say: Callable[[str], None]) -> None:
        settings, name = experiment.config.tracking, experiment.config.name
        self.out, self.uri = out, tracking_uri(settings.uri)
        self._sync = MlflowSync(self.uri, name, say) if settings.enabled else None
        self._origins = RunOrigins(experiment.specs if settings.enabled else [])
        try:
            self._token = files.read_versioned(out / TRACKING, formats.TRACKING, "token")["token"]
        except files.Unreadable:
            self._token = uuid.uuid4().hex
            files.write_versioned(out / TRACKING, formats.TRACKING, {"token": self._token})
        self._parent = MlflowEntry(self._key(None), name, tags={"fedkin.results": out.absolute()})
        self._children: dict[str, MlflowEntry] = {}
        self._update(self._parent)

    def _key(self, what: object) -> str:
        return fingerprint.hash_of(self._token, what)[:32]

    def _update(self, entry: MlflowEntry, **changes: Any) -> None:
        if self._sync:
            self._sync.update(entry, **changes)

    def _child(self, run: Summary) -> MlflowEntry:
        if run["id"] not in self._children:
            tags = {
                f"fedkin.{name}": run[name]
                for name in ("id", "method", "data_digest", "code_version")
            }
            tags |= {"fedkin.version": _version(), "fedkin.metric": run["metric"]}
            key = self._key(run["id"] + (revision(self.out / "runs" / run["id"]) or ""))
            self._children[run["id"]] = MlflowEntry(
                key, _name(run), self._parent, _parameters(run), tags, self._origins.of(run)
            )
        return self._children[run["id"]]

    def rounds(self, run: Summary, rows: list[dict[str, Any]]) -> None:
        if run["baseline"]:
            return
        entry = self._child(run)
        self._update(entry, rows=entry.rows | {row["round"]: row for row in rows})

    def ended(self, run: Summary) -> None:
        if run.get("baseline"):
            return
        folder = self.out / "runs" / run["id"]
        if run["status"] != "finished":
            self._update(self._child(run), status="FAILED", artifacts=[folder / "config.yaml"])
            return
        rows = read_table(folder / "rounds.parquet").to_pylist()
        final = {f"total_{name}" if name in TOTALS else name: value for name, value in run.items()}
        for row in rows:
            for name in TOTALS if "stage" in row else ():
                final[f"{row['stage']}.{name}"] = final.get(f"{row['stage']}.{name}", 0) + (
                    row.get(name) or 0
                )
        del final["seed"], final["cached"]
        own, shared = (run.get(prefix + run["metric"]) for prefix in ("", "global_"))
        final |= {
            "score": shared if own is None else own,
            "validation_score": run.get(f"validation_{run['metric']}"),
        }
        if run["config"]["train"]["select"] != "last":  # MLflow shows a metric's last value
            final |= {
                f"selected.{name}": value for name, value in final.items() if name in rows[-1]
            }
        artifacts = [
            folder / "config.yaml",
            *(folder / f"{name}.parquet" for name in ("clients", "layers", "rounds")),
        ]
        by_round = {row["round"]: row for row in rows}
        self._update(
            self._child(run), rows=by_round, final=final, artifacts=artifacts, status="FINISHED"
        )

    def conclude(self, summary: Summary) -> None:
        """Tag each run with its place in the table, wait for MLflow within reason, and add its ids to the summary.

        A run that MLflow does not hold whole has None.
        """
        for run in summary["runs"]:
            run["mlflow_run_id"] = None
        if not self._sync:
            return
        places: dict[str, dict[str, str]] = {}
        for setting in variants.grouped(summary["runs"]):
            for variant in setting.variants:
                place = {"fedkin.variant": variant.name, "fedkin.federation": setting.title}
                places |= {run["id"]: place for run in variant.runs}
        tags = {name: {REPORTED: "false", TRIAL: "continued"} for name in self._children}
        for name, place in places.items():
            tags[name] = {REPORTED: "true", TRIAL: "none", **place}
        for trial in sorted(summary["tuning"], key=lambda trial: trial["chosen"]):
            fate = "chosen" if trial["chosen"] else "stopped" if trial.get("stopped") else "lost"
            if fate != "chosen" and trial["id"] in places:  # it is another variant's run
                continue
            tags[trial["id"]] = (
                places.get(trial.get("run"), {}) | tags.get(trial["id"], {}) | {TRIAL: fate}
            )
        for name, entry in self._children.items():
            self._update(entry, tags=entry.tags | tags[name])
        for run in summary["runs"]:
            self._update(self._child(run), name=_name(run))
        self._update(self._parent, reports={self._children[name].key for name in places})
        if not self._sync.down:
            self._sync.flush()
        for run in summary["runs"]:
            run["mlflow_run_id"] = None if (entry := self._child(run)).behind else entry.run_id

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


def files_of(settings: Tracking, summary: Summary) -> list[str] | None:
    """Those that hold all that was tracked; None if some is missing, or is on a server."""
    if not settings.enabled:
        return []
    kind, _, path = tracking_uri(settings.uri).partition(":///")
    whole = kind == "sqlite" and all(run["mlflow_run_id"] for run in summary["runs"])
    return [path, f"{path}-wal"] if whole and os.path.isfile(path := unquote(path)) else None


def how_to_open(settings: Tracking) -> str:
    uri = without_password(tracking_uri(settings.uri))
    return uri if uri.startswith("http") else f"mlflow ui --backend-store-uri {shlex.quote(uri)}"
