"""The firings in a schedule's folder, and the small records that each of them keeps for good."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedkin.storage import files, formats
from fedkin.storage.stores import Place
from fedkin.tasks import scores
from fedkin_pipelines.results.folder import ResultsFolder
from fedkin_pipelines.results.ownership import SUMMARY
from fedkin_pipelines.verdict.comparison import Comparison, federations
from fedkin_pipelines.verdict.contenders import Contender
from fedkin_pipelines.verdict.intervals import estimate

FOLDER_NAME = re.compile(r"\d{4}-\d\d-\d\dT\d{6}Z")
RECORD = "firing.json"
SCORES = "scores.json"
PROFILE = "data.json"
REGISTRATION = "registration.json"
MOST_CLIENTS = 1000
"""The number of clients that are followed over the firings."""

Record = dict[str, Any]


@dataclass(frozen=True)
class StoredFiring:
    """One firing's folder. A record that it lacks, or that is damaged, is None."""

    folder: Place

    @property
    def label(self) -> str:
        """When it started, in UTC, such as `2027-01-31 02:00:00`."""
        name = self.folder.name
        return f"{name[:10]} {name[11:13]}:{name[13:15]}:{name[15:17]}"

    @cached_property
    def record(self) -> Record | None:
        """When it `started`, and its `status`."""
        return self._read(RECORD, "started", "status")

    @cached_property
    def scores(self) -> Record | None:
        """What `scores_of` gives. Firings of earlier releases have only their results to tell."""
        stored = self._read(SCORES, "clients")
        if stored or not (self.folder / SUMMARY).exists():
            return stored
        try:
            return scores_of(ResultsFolder(self.folder))
        except files.Unreadable:
            return None

    @cached_property
    def profile(self) -> Record | None:
        """The means and shares of each client's data."""
        return self._read(PROFILE, "clients")

    @cached_property
    def registration(self) -> Record | None:
        """The `version` that it put into MLflow's registry, and whether that `is_champion`."""
        return self._read(REGISTRATION, "version", "is_champion")

    def _read(self, name: str, *keys: str) -> Record | None:
        try:
            return files.read_versioned(self.folder / name, formats.SCHEDULE, *keys)
        except files.Unreadable:
            return None


def firings_in(folder: Place) -> list[StoredFiring]:
    """Return the firings in a schedule's folder, with the oldest first."""
    named = (path for path in folder.glob("*") if FOLDER_NAME.fullmatch(path.name))
    return [StoredFiring(path) for path in sorted(named, key=str) if (path / RECORD).exists()]


def followed(comparison: Comparison) -> Contender:
    """Return the method that stands for a firing. Test rows never choose it.

    It is the best on validation rows. Without such rows it is the first federated method.
    """
    if comparison.chosen_on_validation:
        return comparison.leader
    listed = comparison.eligible or comparison.listed
    return next((each for each in listed if each.role == "federated"), listed[0])


def scores_of(results: ResultsFolder) -> Record | None:
    """Return the test scores of a firing's first federation, or None if no run has finished.

    Each client has its score, that score's standard error and degrees of freedom, and its rows.
    """
    comparisons = federations(results)
    if not comparisons:
        return None
    comparison = comparisons[0]
    contender = followed(comparison)
    splits = list(contender.splits.values()) if comparison.has_client_scores else []
    if not comparison.has_natural_clients:  # Each seed generates other clients.
        splits = [split for split in splits if split.run["seed"] == splits[0].run["seed"]]
    names = dict.fromkeys(name for split in splits for name in split.each)
    clients = {}
    for name in list(names)[:MOST_CLIENTS]:
        having = [split for split in splits if name in split.each]
        score = estimate([split.each[name] for split in having])
        clients[name] = {
            "score": score.mean,
            "standard_error": scores.defined(score.standard_error),
            "degrees_of_freedom": float(score.degrees_of_freedom),
            "test_rows": having[0].clients[name]["n_test"],
        }
    return {
        "name": results.summary["name"],
        "method": contender.label,
        "metric": comparison.metric,
        "metric_words": comparison.measure.words,
        "is_share": comparison.sign > 0 and comparison.task.scores_are_shares,
        "score": contender.score,
        "natural_clients": comparison.has_natural_clients,
        "federations": len(comparisons),
        "clients": clients,
    }
