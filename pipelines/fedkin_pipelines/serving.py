"""An export as an MLflow model. MLflow imports this module to load one, so nothing is pickled."""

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
from fedkin.exports.export import MANIFEST, WEIGHTS, task_of
from fedkin.exports.onnx_file import input_type
from fedkin.hub.base import is_named
from fedkin_pipelines.tracking.mlflow_sync import tracking_uri
from fedkin_pipelines.tracking.store import import_mlflow

TYPES = {"float32": "float", "float64": "double", "bool": "boolean"}


class Served:
    def __init__(self, export: Export) -> None:
        self.export = export

    def predict(self, model_input: Any, params: Any = None) -> Any:
        import pandas

        preprocessing = self.export.about["preprocessing"]
        if preprocessing["columns"]:
            model_input = pandas.DataFrame(
                list(model_input) if isinstance(model_input, np.ndarray) else model_input
            )
        else:  # JSON has no types
            model_input = (
                np.asarray(model_input)
                .astype(input_type(preprocessing))
                .reshape(-1, *preprocessing["shape"])
            )
        values, task = self.export.apply(model_input)[0], self.export.task
        return (
            task.decided(values)
            if values.ndim > 2
            else pandas.DataFrame(task.outputs(values, "probability_"))
        )


def _serve_csv_as_text() -> None:
    """Has MLflow's server hand over the cells of CSV as they are spelled, if every column may be of any type.

    MLflow refuses CSV for such a signature, and without one it turns the code `042` into 42. It has no hook for this.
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


def _load_pyfunc(path: str) -> Served:
    export = load_export(path)
    if export.about["preprocessing"]["columns"]:
        _serve_csv_as_text()
    return Served(export)


def signature(about: dict[str, Any]) -> Any:
    """MLflow refuses whatever is not of the very type declared: integers for a double, float64 for float32.

    So columns take any type, and fedkin reads them as it reads a file's. Of arrays, only bytes have a single type.
    """
    mlflow, preprocessing = import_mlflow(), about["preprocessing"]
    types, shape, inputs = mlflow.types.schema, preprocessing["shape"], None
    if preprocessing["columns"]:
        renamed = about.get("reading", {}).get("rename") or {}
        required = dict.fromkeys(renamed, False)
        required |= {
            c["name"]: not c.get("unused") and c["name"] not in renamed.values()
            for c in preprocessing["columns"]
        }
        inputs = types.Schema(
            [types.ColSpec(types.AnyType(), name, needed) for name, needed in required.items()]
        )
    elif preprocessing["pixels"]:
        inputs = types.Schema([types.TensorSpec(np.dtype(np.uint8), (-1, *shape))])
    if (task := task_of(about)).has_masks:
        outputs = [types.TensorSpec(np.dtype(np.int64), (-1, *shape[1:]))]
    else:
        example = task.outputs(
            task.in_units(np.zeros((1, task.classes), np.float32)), "probability_"
        )
        outputs = [
            types.ColSpec(TYPES.get(column.dtype.name, "string"), name)
            for name, column in example.items()
        ]
    return mlflow.models.ModelSignature(inputs, types.Schema(outputs))


def log_model(folder: Path, uri: str | None) -> str:
    """Log an export in the experiment `fedkin-exports`, and return the URI that `mlflow models serve -m` takes."""
    about, mlflow = load_export(folder).about, import_mlflow()
    try:
        mlflow.set_tracking_uri(tracking_uri(uri))
        mlflow.set_experiment("fedkin-exports")
        with (
            tempfile.TemporaryDirectory() as scratch,
            warnings.catch_warnings(),
            mlflow.start_run(run_name=about["run"], tags={"fedkin.client": about["client"]}),
        ):
            warnings.filterwarnings("ignore", ".*input example")  # one would be somebody's row
            copy = Path(scratch, "model")
            for name in (
                MANIFEST,
                WEIGHTS,
                *about["files"],
            ):  # not what else the user keeps in the folder
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / name, copy / name)
            extra = "[pretrained]" * any(
                is_named(recipe["name"]) for recipe in about["models"].values()
            )
            requirements = [f"fedkin{extra}=={version('fedkin')}"]
            logged = mlflow.pyfunc.log_model(
                name="model",
                loader_module=__name__,
                data_path=str(copy),
                pip_requirements=requirements,
                signature=signature(about),
            )
    except mlflow.MlflowException as error:
        raise InputError(
            f"The export is in {folder}, but MLflow did not take it: {error}"
        ) from error
    return logged.model_uri
