"""Logs an export as an MLflow model, and serves it.

MLflow imports this module by its path to load such a model, so nothing is pickled.
"""

import functools
import importlib
import inspect
import shutil
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from fedkin import Export, load_export
from fedkin.core.errors import InputError
from fedkin.exports.manifest import MANIFEST, WEIGHTS, has_pretrained_model, input_type, task_of
from fedkin_pipelines.results.prediction_files import PROBABILITY_PREFIX
from fedkin_pipelines.tracking.mlflow_sync import tracking_uri
from fedkin_pipelines.tracking.store import experiment_name_at, import_mlflow

MLFLOW_TYPES = {"float32": "float", "float64": "double", "bool": "boolean"}


class ServedExport:
    """An export behind the interface of MLflow's Python models."""

    def __init__(self, export: Export) -> None:
        self.export = export

    def predict(self, model_input: Any, params: Any = None) -> Any:
        """Return a DataFrame with a row for each input row, or masks [rows, height, width]."""
        import pandas

        preprocessing = self.export.about["preprocessing"]
        if preprocessing["columns"]:
            records = list(model_input) if isinstance(model_input, np.ndarray) else model_input
            inputs = pandas.DataFrame(records)
        else:
            array = np.asarray(model_input).astype(input_type(preprocessing))  # JSON has no types
            inputs = array.reshape(-1, *preprocessing["shape"])
        values, _ = self.export.apply(inputs)
        task = self.export.task
        if task.has_masks:
            return task.decided(values)
        return pandas.DataFrame(task.outputs(values, PROBABILITY_PREFIX))


def _load_pyfunc(path: str) -> ServedExport:
    """Open a logged model. MLflow calls this function by its name."""
    export = load_export(path)
    if export.about["preprocessing"]["columns"]:
        _serve_csv_as_text()
    return ServedExport(export)


def _serve_csv_as_text() -> None:
    """Have MLflow's server pass on CSV cells as they are spelled, if all columns take any type.

    MLflow refuses CSV for such a signature, and without a signature it turns the code `042` into
    42. It has no hook for this, so its parser is wrapped.
    """
    import pandas

    any_type = import_mlflow().types.schema.AnyType
    server: Any = importlib.import_module("mlflow.pyfunc.scoring_server")
    parse_by_schema = inspect.unwrap(server.parse_csv_input)

    @functools.wraps(parse_by_schema)
    def parse(csv_input: Any, schema: Any = None) -> Any:
        if schema is None or not all(isinstance(kind, any_type) for kind in schema.input_types()):
            return parse_by_schema(csv_input, schema)
        try:
            return pandas.read_csv(csv_input, dtype=str, keep_default_na=False, index_col=False)
        except ValueError as error:
            raise import_mlflow().MlflowException.invalid_parameter_value(
                f"Cannot read the CSV: {error}"
            ) from error

    server.parse_csv_input = parse


def signature(about: dict[str, Any]) -> Any:
    """Return the MLflow signature of an export, given the content of its `export.json`."""
    return import_mlflow().models.ModelSignature(_input_schema(about), _output_schema(about))


def _input_schema(about: dict[str, Any]) -> Any:
    """Return the schema of the inputs, or None for arrays that may come in several types.

    MLflow refuses whatever is not of the very type declared, such as integers for a double. So
    columns take any type, and fedkin reads them as it reads a file's. Among arrays, only images of
    bytes have a single type.
    """
    types = import_mlflow().types.schema
    preprocessing = about["preprocessing"]
    if preprocessing["columns"]:
        # A renamed column may come under either name, so neither is required.
        renamed = about.get("reading", {}).get("rename") or {}
        is_required = dict.fromkeys(renamed, False)
        for column in preprocessing["columns"]:
            name = column["name"]
            is_required[name] = not column.get("unused") and name not in renamed.values()
        return types.Schema(
            [types.ColSpec(types.AnyType(), name, needed) for name, needed in is_required.items()]
        )
    if preprocessing["pixels"]:
        return types.Schema([types.TensorSpec(np.dtype(np.uint8), (-1, *preprocessing["shape"]))])
    return None


def _output_schema(about: dict[str, Any]) -> Any:
    types = import_mlflow().types.schema
    task = task_of(about)
    if task.has_masks:
        image_size = about["preprocessing"]["shape"][1:]
        return types.Schema([types.TensorSpec(np.dtype(np.int64), (-1, *image_size))])
    one_row = task.in_units(np.zeros((1, task.classes), np.float32))
    columns = [
        types.ColSpec(MLFLOW_TYPES.get(column.dtype.name, "string"), name)
        for name, column in task.outputs(one_row, PROBABILITY_PREFIX).items()
    ]
    return types.Schema(columns)


def log_model(folder: Path, uri: str | None) -> str:
    """Log an export in MLflow's experiment `fedkin-exports`.

    Args:
        folder: The export.
        uri: MLflow's tracking URI, or None for the default one.

    Returns:
        The model's URI, which `mlflow models serve -m` takes.

    Raises:
        InputError: MLflow did not take it.
    """
    about = load_export(folder).about
    mlflow = import_mlflow()
    package = "fedkin[pretrained]" if has_pretrained_model(about) else "fedkin"
    try:
        mlflow.set_tracking_uri(tracking_uri(uri))
        mlflow.set_experiment(experiment_name_at(tracking_uri(uri), "fedkin-exports"))
        with (
            tempfile.TemporaryDirectory() as scratch,
            warnings.catch_warnings(),
            mlflow.start_run(run_name=about["run"], tags={"fedkin.client": about["client"]}),
        ):
            warnings.filterwarnings("ignore", ".*input example")  # one would be somebody's row
            copy = Path(scratch, "model")
            _copy_export(folder, about, copy)
            logged = mlflow.pyfunc.log_model(
                name="model",
                loader_module=__name__,
                data_path=str(copy),
                pip_requirements=[f"{package}=={version('fedkin')}"],
                signature=signature(about),
            )
    except mlflow.MlflowException as error:
        raise InputError(
            f"The export is in {folder}, but MLflow did not take it: {error}"
        ) from error
    return logged.model_uri


def _copy_export(folder: Path, about: dict[str, Any], target: Path) -> None:
    """Copy the files that fedkin wrote, and nothing else that the user keeps in the folder."""
    for name in (MANIFEST, WEIGHTS, *about["files"]):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, target / name)
