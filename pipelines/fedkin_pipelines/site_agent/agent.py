"""A site's reply to an order. Every byte that leaves a site is returned by `SiteAgent.answer`."""

import functools
import hmac
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from fedkin.core.errors import InputError
from fedkin.data.federating import pool as pools
from fedkin.data.settings import Split
from fedkin.data.tabular import containers
from fedkin.privacy import accounting
from fedkin.rounds.messages import HostReply
from fedkin.sites.local import site_metrics
from fedkin.sites.local.budget import Budget
from fedkin.sites.local.local_dataset import LocalDataset
from fedkin.sites.protocol import wire
from fedkin.sites.protocol.agreement import Agreement, LocalRows, Outline, Survey
from fedkin.sites.protocol.masked_sums import MaskedSum, Masks
from fedkin.sites.protocol.messages import (
    CallReply,
    CallRequest,
    MaskedSumsReply,
    RunManifest,
    ScoreReply,
)
from fedkin.sites.protocol.refusal import SiteRefusal
from fedkin.sites.protocol.wire import Message
from fedkin.sites.site_data import SiteData
from fedkin.sites.tables.table_data import TableSiteData
from fedkin.storage import packs
from fedkin.tasks.scores import ClientMetrics, defined
from fedkin_pipelines.backends.sites import limits, manifests
from fedkin_pipelines.network.kits import Kit
from fedkin_pipelines.site_agent import evidence, policy, site_results
from fedkin_pipelines.site_agent.journal import Journal
from fedkin_pipelines.site_agent.runtime import SiteRuntime
from fedkin_pipelines.verdict.merged import Inquiry

BUDGET_FILE = "budget.json"
CACHE_ENTRIES = 6
"""The number of tables and runs that a site keeps in memory between orders."""
LOGGED_LENGTH = 200
"""The most characters of a name from an order that go into the audit log."""

Value = TypeVar("Value")


class SiteAgent:
    """Serves the orders of any study at one site.

    Args:
        kit: The site's folder, name and secret.
        data: The site's table.
        pool: The site's copy of the public pool, if it has one.
        say: Shows a line on the site's own console.
    """

    def __init__(
        self, kit: Kit, data: Path, pool: Path | None = None, say: Callable[[str], None] = print
    ) -> None:
        self._files = [data, pool] if pool else [data]
        for file in self._files:
            if not file.is_file() or not file.name.lower().endswith(containers.SUFFIXES):
                raise InputError(
                    f"{file} is no table. A site takes one file: {', '.join(containers.SUFFIXES)}."
                )
        self.name = kit.name
        self.folder = kit.folder
        self._secret = bytes.fromhex(kit.secret)
        self._data = data
        self._pool = pool
        self._say = functools.lru_cache(1024)(say)  # a line is not repeated
        self._site_data: SiteData = TableSiteData()
        self._policy = policy.read(kit.folder)
        self._journal = Journal(kit.folder)
        self._budget = Budget(kit.folder / BUDGET_FILE)
        self._cache: dict[str, Any] = {}
        self._audit_entry: dict[str, Any] = {}
        """What the audit log will say of the current order."""
        self._handlers: dict[str, Callable[[Message], Any]] = {
            "ping": lambda _: None,
            "survey": self._survey,
            "outline": self._outline,
            **dict.fromkeys(self._site_data.statistics, self._masked_sum),
            "prepare": self._prepare,
            "call": self._call,
            "score": self._score,
            "totals": self._evidence_totals,
            "spreads": self._evidence_spreads,
        }

    def answer(self, data: bytes) -> bytes:
        """Return the reply to an order, once both are in the audit log.

        A refusal leaves with its reason. The text of any other error stays in the site's log.
        """
        order_id = wire.id_of(data)
        self._audit_entry = {"order": order_id, "kind": None, "outcome": "answered"}
        try:
            reply = self._serve(wire.decode(data), order_id)
        except SiteRefusal as refusal:
            self._audit_entry |= {"outcome": "refused", "reason": str(refusal)}
            reply = Message({"order": order_id, "refusal": str(refusal)}).encode()
            self._say(f"Refused: {refusal}.")
        except Exception as error:
            self._audit_entry["outcome"] = "failed"
            reply = Message({"order": order_id}).encode()
            text = str(error) if isinstance(error, InputError) else traceback.format_exc()
            self._journal.error(order_id, text)
            self._say(f"Order {order_id} failed: {error}")
        self._journal.audit(self._audit_entry, data, reply)
        return reply

    def _serve(self, order: Message, order_id: str) -> bytes:
        kind = order.head.get("kind")
        if not isinstance(kind, str) or kind not in self._handlers:
            raise SiteRefusal("it knows no such order")
        self._audit_entry["kind"] = kind
        try:
            self._policy = policy.read(self.folder)
        except InputError as error:
            self._say(str(error))
            raise SiteRefusal(f"its {policy.FILE} is not valid") from error
        result = self._handlers[kind](order)
        if isinstance(result, bytes):
            return result
        return Message({"order": order_id, "answer": result}).encode()

    def _cached(self, make: Callable[[], Value], *key: Any) -> Value:
        """Return what `make` gave lately for this key, if the site's files are unchanged since."""
        statuses = [file.stat() for file in self._files]
        stamps = [status.st_size + status.st_ctime_ns for status in statuses]
        name = wire.name_of(stamps, key)
        value = self._cache.pop(name) if name in self._cache else make()
        self._cache[name] = value
        if len(self._cache) > CACHE_ENTRIES:
            del self._cache[next(iter(self._cache))]
        return value

    def _masks(self, order: Message) -> Masks:
        occasion = wire.name_of(order.head["kind"], order.head["common"])
        return Masks(self._secret, self.name, occasion)

    def _pool_digest(self) -> str | None:
        return pools.digest(self._pool) if self._pool else None

    # The agreement on the data.

    def _survey(self, order: Message) -> Survey:
        self._journal.forget(self._policy.keep_days)
        return self._table(_agreement_in(order)).survey(self._pool_digest())

    def _outline(self, order: Message) -> Outline:
        agreement = _agreement_in(order)
        return self._site_data.summarise(self._rows(agreement), agreement)

    def _masked_sum(self, order: Message) -> MaskedSumsReply:
        agreement = _agreement_in(order)
        statistic = order.head["kind"]
        rows = self._rows(agreement)
        values = self._site_data.summands(rows, agreement, statistic, order.head["common"])
        request = MaskedSum(statistic, agreement.names)
        return MaskedSumsReply(request.mask(self._masks(order), values))

    def _table(self, agreement: Agreement) -> LocalDataset:
        for objection in limits.against_data(agreement.data):
            raise SiteRefusal(objection)
        split_columns = Split(by=agreement.split.by, column=agreement.split.column)
        read = functools.partial(self._read_table, agreement)
        table = self._cached(read, agreement.data, split_columns)
        self._require_people(table.member.people[0])
        if agreement.members and len(set(agreement.names)) < max(2, len(agreement.members)):
            raise SiteRefusal("a study needs two different sites or more")
        return table

    def _read_table(self, agreement: Agreement) -> LocalDataset:
        digest = hmac.digest(self._secret, self._data.read_bytes(), "sha256").hex()[:32]
        table = LocalDataset(self._data, self.name, digest, agreement.data, agreement.split)
        for notice in table.notices:
            self._say(f"Note: {notice}")
        return table

    def _rows(self, agreement: Agreement) -> LocalRows:
        rows = self._table(agreement).rows(agreement)
        self._require_people(rows.training_people)
        return rows

    def _require_people(self, count: int) -> None:
        if count < self._policy.min_rows:
            raise SiteRefusal(
                f"it has fewer than the {self._policy.min_rows:,} training rows that its policy"
                " asks for"
            )

    # Runs.

    def _prepare(self, order: Message) -> None:
        run = self._run(wire.typed(RunManifest, order.head["common"]["brief"]))
        expected_steps = wire.typed(int, order.head["own"])
        self._require_budget(run, expected_steps - self._budget.steps(run.account))

    def _call(self, order: Message) -> bytes:
        """Run one of the method's functions, unless the reply to this very order is stored.

        The state, the account and the reply are all on disk before anything leaves.
        """
        request, run = self._request_and_run(order)
        order_id = self._audit_entry["order"]
        stored = self._journal.get("answer", order_id)
        if stored:
            self._audit_entry["outcome"] = "repeated"
            return stored

        (args,) = wire.unpack(order.pack, run.setup)
        result, state = run.call(request, self._load_state(run, order.head["own"]), args)
        work = result.work.get(run.client)
        state_digest = packs.digest(state) if result.stateful else None
        if work and work.private_steps:
            self._require_budget(run, work.private_steps)
            self._budget.charge(run.account, run.noise, run.chance, work.private_steps)
        if state_digest:
            self._journal.put("state", run.scope + state_digest, packs.pack(state=state))

        pack = _outgoing_pack(run, result)
        self._show_notices(result)
        reply = CallReply(
            state=state_digest,
            work=work and work._replace(loss=0.0),
            bytes_up=result.bytes_up,
            notes=_notes(run, result),
            stacked="stacked" in result.engines,
            dropped=bool(result.dropped),
            private_steps=self._budget.steps(run.account),
        )
        encoded = Message({"order": order_id, "answer": reply}, pack).encode()
        self._journal.put("answer", order_id, encoded)
        return encoded

    def _score(self, order: Message) -> ScoreReply:
        request, run = self._request_and_run(order)
        state_digest = order.head["own"]
        args, shared_model = wire.unpack(order.pack, run.setup)
        metrics, result = run.score(request, self._load_state(run, state_digest), args)
        if request.run is not None:
            figures = self._final_figures(run, result, state_digest)
            self._keep_results(request, run, metrics, figures)

        values, masked = site_metrics.to_report(
            run.setup.task,
            run.setup.population,
            sorted(set(request.present)),
            run.client,
            metrics,
            run.predictions(request.round, shared_model),
            self._masks(order),
        )
        notes = {}
        if "test" in values:
            self._show_notices(result)
            notes = _notes(run, result)
        return ScoreReply(values, masked, metrics.cluster, notes, self._budget.steps(run.account))

    def _final_figures(
        self, run: SiteRuntime, result: HostReply, state_digest: str | None
    ) -> dict[str, Any]:
        figures: dict[str, Any] = {
            "engine": min(result.engines, default="eager"),
            "actors": 0,
            "digest": state_digest,
        }
        privacy = run.setup.conditions.privacy
        if privacy:
            steps = self._budget.steps(run.account)
            epsilon = accounting.epsilon(run.noise, (run.chance, steps), privacy.delta)
            figures["epsilon"] = defined(epsilon)
        return figures

    def _keep_results(
        self,
        request: CallRequest,
        run: SiteRuntime,
        metrics: ClientMetrics,
        figures: dict[str, Any],
    ) -> None:
        """Store a run's last scoring, for the verdict and in the site's own results folder."""
        assert request.run is not None
        evidence.keep_predictions(self._journal, request.brief.token, request.run, run, metrics)
        site_results.write(self.folder, run, request.run, request.round, metrics, figures)
        results = site_results.folder_of(self.folder, run.spec.config.name)
        self._say(f"{request.run} is in {results}.")

    def _request_and_run(self, order: Message) -> tuple[CallRequest, SiteRuntime]:
        request = wire.typed(CallRequest, order.head["common"])
        self._audit_entry |= {"function": request.function[:LOGGED_LENGTH], "round": request.round}
        return request, self._run(request.brief)

    def _run(self, manifest: RunManifest) -> SiteRuntime:
        """Return a manifest's run, if the site's policy allows it."""
        method = manifests.method_name(manifest)
        study = str(manifest.config.get("name"))
        self._audit_entry |= {"study": study[:LOGGED_LENGTH], "method": method[:LOGGED_LENGTH]}
        if not self._policy.allows(method):
            allowed = ", ".join(self._policy.methods) or "none"
            raise SiteRefusal(
                f"its policy does not allow the method {method:.80}. It allows {allowed}"
            )
        if self._policy.epsilon is not None and not manifest.config.get("privacy"):
            raise SiteRefusal(
                f"it has a budget of ε = {self._policy.epsilon:g}, so every run must have"
                " privacy.unit=row"
            )
        run = self._cached(functools.partial(self._build_run, manifest), manifest)
        self._require_people(run.rows.training_people)
        return run

    def _build_run(self, manifest: RunManifest) -> SiteRuntime:
        agreement = manifest.agreement
        if agreement.pool and agreement.pool != self._pool_digest():
            raise SiteRefusal("it does not hold the study's pool")
        return SiteRuntime(manifest, self._site_data, self._rows(agreement), self._pool)

    def _require_budget(self, run: SiteRuntime, steps: int) -> None:
        if run.is_private:
            limit = self._policy.epsilon
            self._budget.require(run.noise, run.chance, steps, limit, self._policy.delta)

    def _load_state(self, run: SiteRuntime, digest: str | None) -> dict[str, Any]:
        if digest is None:
            return {}
        pack = self._journal.get("state", run.scope + digest)
        if pack is None:
            raise SiteRefusal(
                "it no longer holds the state that this run goes on from. Start anew, with another"
                " --out"
            )
        return run.setup.unpacker()(pack)["state"]

    def _show_notices(self, result: HostReply) -> None:
        for notice in result.notices:
            self._say(f"Note: {notice}")

    # The verdict.

    def _evidence_totals(self, order: Message) -> dict[str, Any]:
        inquiry, site_evidence = self._evidence(order)
        site_results.list_reported(self.folder, inquiry.study, inquiry.reported)
        return site_evidence.totals()

    def _evidence_spreads(self, order: Message) -> dict[str, Any]:
        _, site_evidence = self._evidence(order)
        return site_evidence.spreads()

    def _evidence(self, order: Message) -> tuple[Inquiry, evidence.SiteEvidence]:
        inquiry = wire.typed(Inquiry, order.head["common"])
        self._audit_entry["study"] = inquiry.study[:LOGGED_LENGTH]
        return inquiry, evidence.SiteEvidence(self._journal, inquiry, self._masks(order))


def _agreement_in(order: Message) -> Agreement:
    """Return an order's agreement without its paths, so that an order can name no file here."""
    agreement = wire.typed(Agreement, order.head["common"]["agreement"])
    return replace(agreement, data=replace(agreement.data, source=manifests.SOURCE, pool=None))


def _outgoing_pack(run: SiteRuntime, result: HostReply) -> bytes:
    """Pack what a function returned and sent, and check it as the coordinator will."""
    uploads = [
        (update.to, update.values, update.weight, update.start)
        for update in result.aggregator.updates_of(run.client)
    ]
    pack = wire.pack([result.values.get(run.client), uploads])
    wire.unpack(pack, run.setup)
    return pack


def _notes(run: SiteRuntime, result: HostReply) -> dict[str, float]:
    """Return the finite figures that the method has recorded for this site."""
    figures = {name: defined(by_client[run.client]) for name, by_client in result.notes.items()}
    return {name: value for name, value in figures.items() if value is not None}
