"""The interface behind which a simulation and a study on real sites differ.

A command chooses its `Backend` once and hands it to the planner. The implementations are in
`fedkin_pipelines.backends`.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from fedkin.core.devices import DeviceMap
from fedkin.data.dataset import Dataset
from fedkin.data.federating.federate import FederatedData
from fedkin.runtime.run_handle import RunHandle
from fedkin.storage.stores import Place
from fedkin_pipelines.config.loading import Raw
from fedkin_pipelines.config.sections import Config
from fedkin_pipelines.planning.model_inputs import ModelInputs
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.planning.unused_settings import UnusedSetting


class DataNeeds(NamedTuple):
    """What a run's models, and the command's other runs, need of the data."""

    model_inputs: ModelInputs
    pool: bool
    """Whether any method of the command needs a public pool."""
    layer_study: bool
    """Whether any run of the command has `train.layer_study`, which needs a small pool."""


@dataclass(frozen=True, eq=False)
class PlannedData:
    """A run's data, divided among its clients."""

    config: Config
    """The run's config, with the values that the data decides filled in."""
    dataset: Dataset
    federated: FederatedData
    partition_key: str
    """A hash of the data, and of every setting that decides which client gets which row."""
    unused: dict[str, UnusedSetting]
    """The config's keys that have no effect on this data."""
    is_simulated: bool = True
    """Whether all rows are here. Otherwise placeholders stand in for those at other sites."""
    training_labels: np.ndarray | None = None
    """Labels with the true counts of each class, where those of placeholders would mislead."""


@dataclass(frozen=True)
class CommandContext:
    """What a backend is told of the command whose runs it carries out."""

    out: Place
    """The results folder."""
    trains_on_server: bool
    """Whether any of the command's methods trains a model on the server."""
    stop: threading.Event
    """It is set when the command is interrupted."""
    say: Callable[[str], None]
    """Shows a line to the user."""


class Lease(NamedTuple):
    """A run's server, for as long as the driver holds it."""

    server: RunHandle
    hosts: int
    """The number of hosts among which the clients are divided."""
    actors: int = 0
    """The number of Ray actors that those hosts are, as the results report it."""
    should_move: Callable[[], bool] = lambda: False
    """Says whether a new lease would now have a better number of hosts."""


class BackendSession(Protocol):
    """A backend while it carries out the runs of one command."""

    def side_by_side(self, spec: RunSpec) -> int:
        """Return how many runs like this one can train at once. It is asked before any lease."""

    def lease(self, spec: RunSpec, hosts_before: int | None) -> AbstractContextManager[Lease]:
        """Set up a run's server and its hosts.

        Args:
            spec: The run.
            hosts_before: The number of hosts that the run had, if it is being resumed.
        """

    def write_evidence(
        self,
        specs: Sequence[RunSpec],
        summaries: Mapping[str, dict[str, Any]],
        note: Callable[[str], None],
    ) -> None:
        """Store whatever the verdict needs beyond the files that the runs have written.

        Args:
            specs: The runs that the command reports, with their baselines.
            summaries: Each run's summary, by its id.
            note: Shows a notice to the user.
        """


@runtime_checkable
class LendsDevices(Protocol):
    """A `BackendSession` whose clients' devices can also work for the driver."""

    def devices(self, spec: RunSpec) -> AbstractContextManager[DeviceMap | None]:
        """Lend the devices on which a run's clients will train, or give None if those are CPUs."""


class Backend(Protocol):
    """Where a command's rows are, and where its clients train."""

    is_simulation: bool
    """Whether the driver holds all rows, so that the command depends on nobody else."""

    def objections(self, raw: Raw) -> Iterable[str]:
        """Yield each reason why a run's config cannot run here, without its full stop."""

    def planning(self) -> AbstractContextManager[None]:
        """Surround the planning of one run, to clean up if it fails."""

    def federation(self, config: Config, needs: DataNeeds) -> PlannedData:
        """Return a run's data, divided among its clients. Runs that can share it do."""

    def prepare(self, spec: RunSpec) -> RunSpec:
        """Return a planned run with whatever this backend needs in order to carry it out."""

    def session(self, context: CommandContext) -> AbstractContextManager[BackendSession]:
        """Open the backend for a command's runs. All that it starts ends with the session."""
