"""Real sites as a command's backend, and the sums that it gathers from them for the verdict."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from fedkin.core.errors import RunError
from fedkin.core.threads import threads
from fedkin.runtime.server import Server
from fedkin.runtime.setup import RunSetup
from fedkin.sites.coordinator.hosts import SiteHosts, SitesSetup
from fedkin.sites.coordinator.server import SitesServer
from fedkin.sites.coordinator.site_pool import SitePool, order
from fedkin.sites.protocol import wire
from fedkin.storage import files, formats
from fedkin.storage.stores import Place
from fedkin_actors.settings import Cluster
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.results.folder import Summary
from fedkin_pipelines.results.runs import variant
from fedkin_pipelines.verdict import merged
from fedkin_pipelines.verdict.merged import Inquiry, Subject
from fedkin_pipelines.verdict.sums import EvidenceReply, evidence_of, total_of

TOKEN = "sites.json"


class OnSites:
    def __init__(self, link: SitePool, out: Place) -> None:
        self.link, self.out = link, out
        files.require_regular(out / TOKEN)
        if not (out / TOKEN).exists():
            files.write_versioned(out / TOKEN, formats.EVIDENCE, {"token": secrets.token_hex(16)})
        self.token: str = files.read_versioned(out / TOKEN, formats.EVIDENCE, "token")["token"]

    def side_by_side(self, settings: Cluster, setup: RunSetup) -> int:
        return 1

    @contextmanager
    def lease(
        self, settings: Cluster, setup: RunSetup, before: int | None
    ) -> Iterator[tuple[Server, int]]:
        assert isinstance(setup, SitesSetup)
        self.link.ping(self.link.away.intersection(setup.population.names))
        (hosts := SiteHosts(setup, self.link, self.token)).prepare()
        with threads(1):
            yield SitesServer(hosts), len(hosts)

    def gather(
        self, specs: Sequence[RunSpec], done: Mapping[str, Summary], note: Callable[[str], None]
    ) -> None:
        """Write each run's evidence, unless it is whole and of these very runs."""
        specs = [spec for spec in specs if done[spec.id]["status"] == "finished"]
        subjects = {spec.id: _subjects(spec, done[spec.id]) for spec in specs}
        every = list(
            {subject.name: subject for own in subjects.values() for subject in own}.values()
        )
        variants = {
            subjects[x.id][0].run: variant(x)
            | {"label": x.config.label, "config": None, "unserved": done[x.id]["bytes_down"] == 0}
            | {"own_passes": done[x.id]["own_passes"]}
            for x in specs
        }
        paths, asked = (
            {x.id: self.out / "runs" / x.id / merged.FILE for x in specs},
            wire.name_of(every, variants),
        )
        if all(_inquiry_of(path) == asked for path in paths.values()):
            return
        inquiry, said = (
            Inquiry(specs[0].config.name, self.token, every, variants),
            dict[str, EvidenceReply](),
        )
        try:
            first = self._ask("totals", inquiry)
            totals = {
                x.name: list(map(float, sums))
                for x in every
                if (sums := total_of(x.name, x.roster, first))
            }
            said = self._ask("spreads", inquiry := replace(inquiry, totals=totals))
        except RunError as error:
            note(str(error))
        for spec in specs:
            found = evidence_of(
                inquiry, *subjects[spec.id], spec.setup.task.measures[spec.setup.task.metric], said
            )
            if not (whole := found["overall"] or not subjects[spec.id][0].roster):
                note(
                    "Not every site gave its sums, so some intervals are missing. The same command asks again."
                )
            files.write_versioned(
                paths[spec.id], formats.EVIDENCE, found | {"inquiry": asked if whole else None}
            )

    def _ask(self, kind: str, inquiry: Inquiry) -> dict[str, EvidenceReply]:
        sites = sorted({site for subject in inquiry.subjects for site in subject.roster})
        self.link.await_all(sites)
        answers = self.link.ask(
            {site: order(kind, inquiry) for site in sites if site not in self.link.away}
        )
        return {
            site: wire.typed(EvidenceReply, answer.head["answer"])
            for site, answer in answers.items()
        }


def _inquiry_of(path: Place) -> str | None:
    try:
        return files.read_versioned(path, formats.EVIDENCE, "inquiry")["inquiry"]
    except files.Unreadable:
        return None


def _subjects(spec: RunSpec, run: Summary) -> tuple[Subject, Subject]:
    """The run, and the trivial predictor."""
    setup = spec.setup
    assert isinstance(setup, SitesSetup)
    agreed, metric = setup.brief.agreement, setup.task.metric
    tested = zip(agreed.names, agreed.sizes)
    roster = [
        name
        for name, sizes in tested
        if sizes[2] >= merged.FEWEST and name not in run["unscored_sites"]
    ]
    family = wire.name_of(spec.data_key, replace(agreed.split, fold=None))
    own = Subject(
        merged.name_of(run), setup.run, False, spec.partition_key[:16], metric, family, roster
    )
    return own, replace(own, name=wire.name_of(own.split, metric, roster)[:16], guessed=True)
