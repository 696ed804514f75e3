"""The files that decide a command's runs, where all of them are known."""

from pathlib import Path

from fedkin import methods, models
from fedkin.data import sources
from fedkin.data.loading import source_names
from fedkin_pipelines.config import loading
from fedkin_pipelines.config.loading import Raw
from fedkin_pipelines.planning.components import PICK
from fedkin_pipelines.planning.experiment import Experiment


def paths_in(raw: Raw) -> list[Path]:
    """Those that a config names, and those where built-in sources are looked for."""
    found: list[Path] = []
    loading.map_paths("", raw, lambda path: found.append(path))
    named = [name for name in sources.SOURCES if repr(name) in repr(raw)]
    return [*found, *(place for name in named for place in sources.places(name))]


def are_all(experiment: Experiment) -> bool:
    """Whether nothing else bears on it. A user's code may read anything, and a store, a site or the hub may change."""
    ours = {*methods.built_in(), PICK, *models.BUILT_IN}
    return all(
        spec.config.cluster.backend in ("ray", "inprocess")
        and all(part.source in ours for part in (spec.method, *spec.models.values()))
        and isinstance(source := spec.config.data.source, str)
        and (source in sources.SOURCES or (source not in source_names() and Path(source).exists()))
        and "://" not in str(spec.config.time and spec.config.time.devices)
        for spec in experiment.specs
    )
