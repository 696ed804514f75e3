"""One name in MLflow's model registry, with its versions and its alias `champion`."""

from pathlib import Path
from typing import NamedTuple

from fedkin_pipelines.tracking.store import import_mlflow

CHAMPION = "champion"


class ModelVersion(NamedTuple):
    """A version of a registered model."""

    number: str
    source: str
    """The URI of its files."""
    tags: dict[str, str]


class Registry:
    """The registered model `name` at a tracking URI. Its calls raise MLflow's own errors."""

    def __init__(self, uri: str, name: str) -> None:
        self._mlflow = import_mlflow()
        self._mlflow.set_tracking_uri(uri)
        self._client = self._mlflow.MlflowClient()
        self._name = name

    def add(self, model_uri: str, tags: dict[str, str]) -> str:
        """Register a logged model as the next version, and return that version's number."""
        try:
            self._client.create_registered_model(self._name)
        except self._mlflow.MlflowException as error:
            if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
                raise
        return str(self._client.create_model_version(self._name, model_uri, tags=tags).version)

    def champion(self) -> ModelVersion | None:
        """Return the version that has the alias, or None if none has."""
        number = self._client.get_registered_model(self._name).aliases.get(CHAMPION)
        if number is None:
            return None
        version = self._client.get_model_version(self._name, number)
        return ModelVersion(str(number), f"models:/{self._name}/{number}", version.tags)

    def download(self, version: ModelVersion, folder: Path) -> Path:
        """Copy a version's files into a folder, and return where they are."""
        return Path(self._mlflow.artifacts.download_artifacts(version.source, dst_path=str(folder)))

    def describe(self, number: str, text: str) -> None:
        """Set the description that MLflow shows for a version."""
        self._client.update_model_version(self._name, number, text)

    def promote(self, number: str) -> None:
        """Move the alias to a version."""
        self._client.set_registered_model_alias(self._name, CHAMPION, number)
