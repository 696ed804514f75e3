"""Asks the sites for the sums that the verdict needs, since their predictions stay with them.

It takes two exchanges. The first gives each run's score over all sites. With that, each site can
work out its rows' influence on the score, whose sums the second exchange brings.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fedkin.core.errors import RunError
from fedkin.sites.coordinator.hosts import SitesSetup
from fedkin.sites.coordinator.site_pool import SitePool
from fedkin.sites.protocol import wire
from fedkin.sites.protocol.messages import SiteReply
from fedkin.sites.protocol.sums import FEWEST_SITES
from fedkin.sites.quoting import listed
from fedkin.storage import files, formats
from fedkin.storage.stores import Place
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.results.folder import Summary
from fedkin_pipelines.results.runs import variant
from fedkin_pipelines.verdict import merged, sums
from fedkin_pipelines.verdict.merged import WIDEST_STEP, Inquiry, ReportedRun, Subject
from fedkin_pipelines.verdict.sums import EvidenceReply, Powers

WIDENED = (
    "At {}, fewer than five test rows have one of the outcomes. So as not to tell how few, its"
    " interval is the widest possible, and that widens the overall one. A larger split.test helps."
)
INCOMPLETE = (
    "Not every site gave its sums, so some intervals are missing. The same command asks again."
)


def write_evidence(
    sites: SitePool,
    out: Place,
    token: str,
    specs: Sequence[RunSpec],
    summaries: Mapping[str, Summary],
    note: Callable[[str], None],
) -> None:
    """Write each run's evidence, unless it is already complete and is of these very runs.

    Args:
        sites: The way to the sites.
        out: The results folder.
        token: The name by which the sites know that folder.
        specs: The finished runs that the command reports.
        summaries: Each run's summary, by its id.
        note: Shows a notice to the user.
    """
    subjects_of = {spec.id: _subjects(spec, summaries[spec.id]) for spec in specs}
    by_name = {subject.name: subject for pair in subjects_of.values() for subject in pair}
    subjects = list(by_name.values())
    reported = {subjects_of[spec.id][0].run: _reported(spec, summaries[spec.id]) for spec in specs}
    inquiry_id = wire.name_of(subjects, reported)
    paths = {spec.id: out / "runs" / spec.id / merged.FILE for spec in specs}
    if all(_stored_inquiry_id(path) == inquiry_id for path in paths.values()):
        return

    inquiry = Inquiry(sites.members, token, subjects, reported)
    replies: dict[str, EvidenceReply] = {}
    powers: Powers = {}
    has_all_sites = False
    try:
        _, totals = _ask(sites, "totals", inquiry)
        inquiry = replace(inquiry, totals={name: list(map(float, totals[name])) for name in totals})
        answers, powers = _ask(sites, "spreads", inquiry)
        replies = {site: answer.typed(EvidenceReply) for site, answer in answers.items()}
        has_all_sites = len(replies) == len(sites.members)
    except RunError as error:
        note(str(error))

    for spec in specs:
        subject, trivial = subjects_of[spec.id]
        task = spec.setup.task
        measure = task.measures[task.metric]
        evidence = sums.evidence_of(inquiry, subject, trivial, measure, replies, powers)
        is_too_few_for_a_sum = has_all_sites and len(subject.roster) < FEWEST_SITES
        is_complete = evidence["overall"] or is_too_few_for_a_sum
        if not is_complete:
            note(INCOMPLETE)
        widened = [site for site, part in evidence["sites"].items() if part["step"] == WIDEST_STEP]
        if widened:
            note(WIDENED.format(listed(widened)))
        evidence["inquiry"] = inquiry_id if is_complete else None
        files.write_versioned(paths[spec.id], formats.EVIDENCE, evidence)


def _subjects(spec: RunSpec, summary: Summary) -> tuple[Subject, Subject]:
    """Return the subject for a run, and the one for the trivial predictor on that run's rows."""
    setup = spec.setup
    assert isinstance(setup, SitesSetup)
    agreement = setup.manifest.agreement
    roster = [
        site
        for site, scored in zip(agreement.names, agreement.scored)
        if "test" in scored and site not in summary["unscored_sites"]
    ]
    subject = Subject(
        name=merged.name_of(summary),
        run=setup.run,
        guessed=False,
        split=spec.partition_key[:16],
        metric=setup.task.metric,
        family=wire.name_of(spec.data_key, replace(agreement.split, fold=None)),
        roster=roster,
    )
    trivial_name = wire.name_of(subject.split, subject.metric, roster)[:16]
    return subject, replace(subject, name=trivial_name, guessed=True)


def _reported(spec: RunSpec, summary: Summary) -> ReportedRun:
    extras = {
        "label": spec.config.label,
        "unserved": summary["bytes_down"] == 0,
        "own_passes": summary["own_passes"],
    }
    return wire.typed(ReportedRun, variant(spec) | extras)


def _stored_inquiry_id(path: Place) -> str | None:
    try:
        return files.read_versioned(path, formats.EVIDENCE, "inquiry")["inquiry"]
    except files.Unreadable:
        return None


def _ask(sites: SitePool, kind: str, inquiry: Inquiry) -> tuple[dict[str, SiteReply], Powers]:
    """Return the replies of the sites that are there, and their secure sum if all are."""
    sites.await_all(inquiry.members)
    replies = sites.ask(dict.fromkeys(sites.present(inquiry.members), sites.order(kind, inquiry)))
    if len(replies) < len(inquiry.members):
        return replies, {}
    return replies, sites.sum(replies).statistics
