"""Carries out a command's runs on real sites."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from fedkin.core.threads import threads
from fedkin.sites.coordinator.hosts import SiteHosts, SitesSetup
from fedkin.sites.coordinator.server import SitesServer
from fedkin.sites.coordinator.site_pool import SitePool
from fedkin.storage import files, formats
from fedkin.storage.stores import Place
from fedkin_pipelines.backends.sites import inquiry
from fedkin_pipelines.planning.backend import Lease
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.results.folder import Summary

TOKEN_FILE = "sites.json"


class SitesSession:
    """The `BackendSession` of a study on real sites, whose results go to the folder `out`."""

    def __init__(self, sites: SitePool, out: Place) -> None:
        self._sites = sites
        self._out = out
        self._token = _folder_token(out)

    def side_by_side(self, spec: RunSpec) -> int:
        """Return 1, since the sites serve one run at a time."""
        return 1

    @contextmanager
    def lease(self, spec: RunSpec, hosts_before: int | None) -> Iterator[Lease]:
        """Have the sites set a run up, and give the server that plays its rounds with them."""
        setup = spec.setup
        assert isinstance(setup, SitesSetup)
        self._sites.ping_absent(setup.population.names)
        hosts = SiteHosts(setup, self._sites, self._token)
        hosts.prepare()
        with threads(1):
            yield Lease(SitesServer(hosts), len(hosts))

    def write_evidence(
        self,
        specs: Sequence[RunSpec],
        summaries: Mapping[str, Summary],
        note: Callable[[str], None],
    ) -> None:
        """Ask the sites for the sums from which the verdict's intervals come, and store those."""
        finished = [spec for spec in specs if summaries[spec.id]["status"] == "finished"]
        inquiry.write_evidence(self._sites, self._out, self._token, finished, summaries, note)


def _folder_token(out: Place) -> str:
    """Return the random name by which the sites know a results folder. It is made on first use."""
    path = out / TOKEN_FILE
    files.require_regular(path)
    if not path.exists():
        files.write_versioned(path, formats.EVIDENCE, {"token": secrets.token_hex(16)})
    return files.read_versioned(path, formats.EVIDENCE, "token")["token"]
