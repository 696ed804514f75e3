"""What a run was made from: the user's code, its git commit, and the data set."""

import inspect
import json
import os
import subprocess
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedkin.core.names import slug
from fedkin.storage.stores import is_uri
from fedkin.user_code import user_files
from fedkin_pipelines.planning.components import Component
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.results.folder import Summary
from fedkin_pipelines.tracking.mlflow_sync import Origin, safe_text
from fedkin_pipelines.verdict.naming import value_text


class RunOrigins:
    """The origins of an experiment's runs.

    The code is read before anything is trained, since files may be edited meanwhile.
    """

    def __init__(self, specs: Iterable[RunSpec]) -> None:
        self._by_code: dict[str | None, Origin] = {}
        for spec in specs:
            if spec.code not in self._by_code:
                self._by_code[spec.code] = _origin_of_code(spec)

    def of(self, run: Summary) -> Origin:
        """Return the origin of one run, with its data set."""
        return replace(self._by_code.get(run["code"], Origin()), dataset=_dataset_of(run))


def _origin_of_code(spec: RunSpec) -> Origin:
    """Return the user's code in a run, and the commit of the first repository that is near it."""
    components = [("method", spec.method)]
    components += [("model", model) for model in spec.models.values()]
    code: dict[str, str] = {}
    folders = []
    for kind, component in components:
        if not component.code:  # It is built in.
            continue
        code |= _source_texts(kind, component)
        file = _file_of(component)
        if file:
            folders.append(file.parent)
    for folder in (*folders, Path.cwd()):
        tags = _commit_tags(folder)
        if tags:
            return Origin(tags, code)
    return Origin({}, code)


def _without_partial(target: Any) -> Any:
    return getattr(target, "func", target)


def _file_of(component: Component) -> Path | None:
    """Return the file that defines a method or a model, if there is one."""
    if isinstance(component.source, str):
        reference = user_files.split_reference(component.source)
        if reference:
            return reference[0]
    module = inspect.getmodule(_without_partial(component.target))
    name = getattr(module, "__file__", None)
    return Path(name) if name and os.path.isfile(name) else None


def _source_texts(kind: str, component: Component) -> dict[str, str]:
    """Return the source of a method or a model, by the paths that it gets in MLflow.

    A file comes with what it imports of the user's. A live object has only its own lines, where
    Python knows them.
    """
    try:
        file = _file_of(component) if isinstance(component.source, str) else None
        if file:
            return {
                f"{kind}/{relative.as_posix()}": path.read_text("utf-8", "replace")
                for relative, path in user_files.code_of(file).items()
            }
        lines = inspect.getsource(_without_partial(component.source))
        return {f"{kind}/{slug(component.name)}.py": lines}
    except (OSError, TypeError):
        return {}


def _commit_tags(folder: Path) -> dict[str, str]:
    """Return MLflow's tags for the git commit of a folder, or none if it is in no repository."""

    def git(*arguments: str) -> str:
        command = ["git", *arguments]
        ended = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=10)
        return ended.stdout.decode()

    try:
        commit = git("rev-parse", "HEAD")
        changes = git("--no-optional-locks", "status", "--porcelain", "-uno")
    except (OSError, subprocess.SubprocessError):
        return {}
    return {
        "mlflow.source.git.commit": commit.strip(),
        "mlflow.source.git.dirty": "true" if changes else "false",
    }


def _dataset_of(run: Summary) -> dict[str, str]:
    """Return the arguments of MLflow's `Dataset` for a run's data."""
    source = run["config"]["data"]["source"]
    location: dict[str, Any] = {"uri": source}
    if os.path.isabs(source):
        source_type = "local"
    elif is_uri(source):
        source_type = source.partition(":")[0]
    else:
        source_type = "code"
        location = {"tags": {"source": source}}
    return {
        "name": safe_text(value_text(source), 500),
        "digest": run["data_digest"][:32],
        "source_type": source_type,
        "source": json.dumps(location),
    }
