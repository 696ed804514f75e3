"""The files that decide a command's runs, by which a repeated command can be recognised."""

from pathlib import Path

from fedkin import methods, models
from fedkin.data import sources
from fedkin.data.loading import source_names
from fedkin_pipelines.config import loading
from fedkin_pipelines.config.loading import Raw
from fedkin_pipelines.planning.components import PICK
from fedkin_pipelines.planning.experiment import Experiment
from fedkin_pipelines.planning.run_spec import RunSpec


def paths_in(raw: Raw) -> list[Path]:
    """Return the paths that a config names, and those where its built-in sources are looked for."""
    paths: list[Path] = []
    loading.map_paths("", raw, lambda path: paths.append(path))
    for name in sources.SOURCES:
        if repr(name) in repr(raw):
            paths += sources.places(name)
    return paths


def are_all_known(experiment: Experiment) -> bool:
    """Return whether the runs depend on nothing but the files that `paths_in` gives.

    A user's code may read anything, and an object store, a site or the hub may change.
    """
    return experiment.backend.is_simulation and all(
        _has_only_built_in_code(spec) and _has_only_local_data(spec) for spec in experiment.specs
    )


def _has_only_built_in_code(spec: RunSpec) -> bool:
    built_in = {*methods.built_in(), PICK, *models.BUILT_IN}
    return all(part.source in built_in for part in (spec.method, *spec.models.values()))


def _has_only_local_data(spec: RunSpec) -> bool:
    source = spec.config.data.source
    time = spec.config.time
    if not isinstance(source, str) or (time and "://" in str(time.devices)):
        return False
    if source in sources.SOURCES:
        return True
    return source not in source_names() and Path(source).exists()
