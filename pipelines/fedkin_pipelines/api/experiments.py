"""`run`, and the `Results` that it gives."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedkin_pipelines.config import loading
from fedkin_pipelines.planning.experiment import Experiment
from fedkin_pipelines.report import tables
from fedkin_pipelines.results import exporting
from fedkin_pipelines.results.folder import ResultsFolder
from fedkin_pipelines.running import command


class Results(ResultsFolder):
    """A results folder. Tables are pyarrow's; `.to_pandas()` makes DataFrames of them."""

    def export(
        self,
        to: str | os.PathLike[str],
        run: str | None = None,
        client: str | None = None,
        *,
        onnx: bool = False,
        model: Any = None,
    ) -> dict[str, Path]:
        """Write one client's predictor, or all of them, as `fedkin export` does. Returns each client's folder.

        `onnx` also writes model.onnx. For that, `model` is the run's factory if it was a live object.
        """
        return exporting.export(self.folder, run, None if client is None else str(client), Path(to), onnx, model)

    def __repr__(self) -> str:
        return tables.render(self, "text")


def run(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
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
    given = {"data.source": data, "model": model, "sweep.method" if isinstance(method, list) else "method": method}
    raw = loading.read(config, [(key, value) for key, value in given.items() if value is not None])
    return Results(command.execute(Experiment(raw), out, quiet).folder)
