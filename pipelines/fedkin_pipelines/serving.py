"""An export as an MLflow model. MLflow imports this module to load one, so nothing is pickled."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from fedkin import Export, load_export
from fedkin.core.errors import InputError
from fedkin_pipelines.tracking.mlflow_sync import import_mlflow, tracking_uri


class Served:
    def __init__(self, export: Export) -> None:
        self.export = export

    def predict(self, model_input: Any, params: Any = None) -> Any:
        import pandas

        preprocessing = self.export.about["preprocessing"]
        if preprocessing["columns"]:
            model_input = pandas.DataFrame(list(model_input) if isinstance(model_input, np.ndarray) else model_input)
        else:  # JSON has no types
            dtype = (
                np.uint8 if preprocessing["pixels"] else np.int64 if preprocessing["kind"] == "tokens" else np.float32
            )
            model_input = np.asarray(model_input).astype(dtype).reshape(-1, *preprocessing["shape"])
        probabilities = self.export.probabilities(model_input)
        if probabilities.ndim > 2:
            return probabilities.argmax(1)
        columns = {f"probability_{label}": probabilities[:, k] for k, label in enumerate(self.export.labels)}
        return pandas.DataFrame({"prediction": np.array(self.export.labels)[probabilities.argmax(1)], **columns})


def _load_pyfunc(path: str) -> Served:
    return Served(load_export(path))


def log_model(folder: Path, uri: str | None) -> str:
    """Log an export in the experiment `fedkin-exports`, and return the URI that `mlflow models serve -m` takes."""
    about, mlflow = load_export(folder).about, import_mlflow()
    try:
        mlflow.set_tracking_uri(tracking_uri(uri))
        mlflow.set_experiment("fedkin-exports")
        with mlflow.start_run(run_name=about["run"], tags={"fedkin.client": about["client"]}):
            requirements = [f"fedkin=={version('fedkin')}"]
            logged = mlflow.pyfunc.log_model(
                name="model", loader_module=__name__, data_path=str(folder), pip_requirements=requirements
            )
    except mlflow.MlflowException as error:
        raise InputError(f"The export is in {folder}, but MLflow did not take it: {error}") from error
    return logged.model_uri
