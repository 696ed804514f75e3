"""What a run was made from: the user's code, its git commit, and the data set."""

import inspect
import json
import os
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedkin.core.names import slug
from fedkin.storage.stores import is_uri
from fedkin.user_code import user_files
from fedkin_pipelines.planning.components import Component
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.results.folder import Summary
from fedkin_pipelines.tracking.mlflow_sync import Origin, safe_text
from fedkin_pipelines.verdict.variants import text


def _file(part: Component) -> Path | None:
    if isinstance(part.source, str) and (reference := user_files.split_reference(part.source)):
        return reference[0]
    name = getattr(inspect.getmodule(getattr(part.target, "func", part.target)), "__file__", None)
    return Path(name) if name and os.path.isfile(name) else None


def _code(kind: str, part: Component) -> dict[str, str]:
    """A file with what it imports of the user's; of a live object, its own lines, where Python has them."""
    with suppress(OSError, TypeError):
        if isinstance(part.source, str) and (path := _file(part)):
            files = user_files.code_of(path).items()
            return {
                f"{kind}/{place.as_posix()}": file.read_text("utf-8", "replace")
                for place, file in files
            }
        return {
            f"{kind}/{slug(part.name)}.py": inspect.getsource(
                getattr(part.source, "func", part.source)
            )
        }
    return {}


def _commit(folder: Path) -> dict[str, str]:
    def git(*words: str) -> str:
        return subprocess.run(
            ["git", *words], cwd=folder, capture_output=True, check=True, timeout=10
        ).stdout.decode()

    with suppress(OSError, subprocess.SubprocessError):
        commit, changed = (
            git("rev-parse", "HEAD"),
            git("--no-optional-locks", "status", "--porcelain", "-uno"),
        )
        return {
            "mlflow.source.git.commit": commit.strip(),
            "mlflow.source.git.dirty": str(bool(changed)).lower(),
        }
    return {}


class RunOrigins:
    """Read before anything is trained, since files may be edited meanwhile."""

    def __init__(self, specs: Iterable[RunSpec]) -> None:
        self._known: dict[str | None, Origin] = {}
        for spec in specs:
            if spec.code not in self._known:
                parts = [
                    ("method", spec.method),
                    *(("model", model) for model in spec.models.values()),
                ]
                own = [(kind, part) for kind, part in parts if part.code]
                folders = [*(path.parent for _, part in own if (path := _file(part))), Path.cwd()]
                code = {
                    name: lines for kind, part in own for name, lines in _code(kind, part).items()
                }
                self._known[spec.code] = Origin(next(filter(None, map(_commit, folders)), {}), code)

    def of(self, run: Summary) -> Origin:
        known, source = self._known.get(run["code"], Origin()), run["config"]["data"]["source"]
        kind = (
            "local"
            if os.path.isabs(source)
            else source.partition(":")[0]
            if is_uri(source)
            else "code"
        )
        where = {"tags": {"source": source}} if kind == "code" else {"uri": source}
        name, digest = safe_text(text(source), 500), run["data_digest"][:32]
        return Origin(
            known.tags,
            known.code,
            {"name": name, "digest": digest, "source_type": kind, "source": json.dumps(where)},
        )
