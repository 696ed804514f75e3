"""A site's answer to an order. Every byte that leaves a site is returned by `SiteAgent.answer`."""

import functools
import hmac
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedkin.core.errors import InputError
from fedkin.data.federating import pool as pools
from fedkin.data.settings import ENOUGH, Split
from fedkin.data.tabular import containers
from fedkin.privacy import accounting
from fedkin.rounds.messages import HostReply
from fedkin.sites.coordinator.hosts import CallReply, CallRequest, RunManifest
from fedkin.sites.local import local_dataset, site_metrics
from fedkin.sites.local.budget import Budget
from fedkin.sites.local.local_dataset import LocalDataset
from fedkin.sites.local.site_metrics import ScoreReply
from fedkin.sites.protocol import wire
from fedkin.sites.protocol.agreement import Agreement, MaskedSumsReply
from fedkin.sites.protocol.masked_sums import Masks
from fedkin.sites.protocol.placeholder_data import LocalRows
from fedkin.sites.protocol.wire import Message, SiteRefusal
from fedkin.storage import packs
from fedkin.tasks.scores import defined
from fedkin_pipelines.network.kits import Kit
from fedkin_pipelines.planning import on_sites, site_limits
from fedkin_pipelines.site_agent import evidence, policy, site_results
from fedkin_pipelines.site_agent.journal import Journal
from fedkin_pipelines.site_agent.runtime import SiteRuntime
from fedkin_pipelines.verdict.merged import Inquiry

BUDGET, KEPT = "budget.json", 6


class SiteAgent:
    def __init__(
        self, kit: Kit, data: Path, pool: Path | None = None, say: Callable[[str], None] = print
    ) -> None:
        for file in filter(None, (data, pool)):
            if not file.is_file() or not file.name.lower().endswith(containers.SUFFIXES):
                raise InputError(
                    f"{file} is no table. A site takes one file: {', '.join(containers.SUFFIXES)}."
                )
        self.name, self.folder, self._secret = kit.name, kit.folder, bytes.fromhex(kit.secret)
        self._data, self._pool, self._say = data, pool, functools.lru_cache(1024)(say)
        self._policy, self._journal, self._budget = (
            policy.read(kit.folder),
            Journal(kit.folder),
            Budget(kit.folder / BUDGET),
        )
        self._made: dict[str, Any] = {}
        self._entry: dict[str, Any] = {}
        """What the audit log says of the order in hand."""
        self._serving: dict[str, Callable[[Message], Any]] = {
            "ping": lambda _: None,
            "survey": self._survey,
            "outline": self._outline,
            **dict.fromkeys(("few", "moments", "balance"), self._sums),
            "prepare": self._prepare,
            "call": self._call,
            "score": self._score,
            **dict.fromkeys(("totals", "spreads"), self._evidence),
        }

    def answer(self, data: bytes) -> bytes:
        name = wire.id_of(data)
        self._entry = entry = {"order": name, "kind": None, "outcome": "answered"}
        try:
            order = wire.decode(data)
            if not isinstance(kind := order.head.get("kind"), str) or kind not in self._serving:
                raise SiteRefusal("it knows no such order")
            entry["kind"] = kind
            try:
                self._policy = policy.read(self.folder)
            except InputError as error:
                self._say(str(error))
                raise SiteRefusal(f"its {policy.FILE} is not valid") from error
            found = self._serving[kind](order)
            answer = (
                found
                if isinstance(found, bytes)
                else Message({"order": name, "answer": found}).encode()
            )
        except SiteRefusal as refusal:
            entry |= {"outcome": "refused", "reason": str(refusal)}
            answer = Message({"order": name, "refusal": str(refusal)}).encode()
            self._say(f"Refused: {refusal}.")
        except Exception as error:
            entry["outcome"], answer = "failed", Message({"order": name}).encode()
            self._journal.error(
                name, str(error) if isinstance(error, InputError) else traceback.format_exc()
            )
            self._say(f"Order {name} failed: {error}")
        self._journal.audit(entry, data, answer)
        return answer

    def _once(self, make: Callable[[], Any], *key: Any) -> Any:
        """While the site's files stay as they are."""
        stamps = [
            (found := file.stat()).st_size + found.st_ctime_ns
            for file in (self._data, self._pool)
            if file
        ]
        found = self._made.pop(name := wire.name_of(stamps, key), None) or make()
        self._made = dict([*self._made.items(), (name, found)][-KEPT:])
        return found

    def _masks(self, order: Message) -> Masks:
        return Masks(
            self._secret, self.name, wire.name_of(order.head["kind"], order.head["common"])
        )

    def _table(self, agreed: Agreement) -> LocalDataset:
        def read() -> LocalDataset:
            digest = hmac.digest(self._secret, self._data.read_bytes(), "sha256").hex()[:32]
            table = LocalDataset(self._data, self.name, digest, agreed.data, agreed.split)
            for notice in table.notices:
                self._say(f"Note: {notice}")
            return table

        for objection in site_limits.against_data(agreed.data):
            raise SiteRefusal(objection)
        table: LocalDataset = self._once(
            read, agreed.data, Split(by=agreed.split.by, column=agreed.split.column)
        )
        self._require_people(table.member.people[0])
        if agreed.members and len(set(agreed.names)) < max(2, len(agreed.members)):
            raise SiteRefusal("a study needs two different sites or more")
        return table

    def _require_people(self, count: int) -> None:
        if count < self._policy.min_rows:
            raise SiteRefusal(
                f"it has fewer than the {self._policy.min_rows:,} training rows that its policy asks for"
            )

    def _rows(self, agreed: Agreement) -> LocalRows:
        rows = self._table(agreed).rows(agreed)
        self._require_people(local_dataset.training_people(rows))
        return rows

    def _survey(self, order: Message) -> Any:
        self._journal.forget(self._policy.keep_days)
        return self._table(_agreed(order)).survey(pools.digest(self._pool) if self._pool else None)

    def _outline(self, order: Message) -> Any:
        return local_dataset.outline(self._rows(agreed := _agreed(order)), agreed)

    def _sums(self, order: Message) -> MaskedSumsReply:
        agreed, kind, asked = _agreed(order), order.head["kind"], order.head["common"]
        values: list[Any]
        rows = self._rows(agreed)
        train, counts = (
            rows.parts["train"],
            {i: local_dataset.with_values(rows, i) for i in asked.get("places", ())},
        )
        if kind == "balance":
            values = local_dataset.label_counts(rows.labels[train], agreed)
        elif kind == "few":
            values = [count * (count < ENOUGH) for count in counts.values()]
        else:
            taken = {
                i: train if count >= ENOUGH or i in asked["everyone"] else train[:0]
                for i, count in counts.items()
            }
            columns = [
                (column := rows.columns[i][own]).values[column.known] for i, own in taken.items()
            ]
            columns += [rows.labels[train]] * agreed.task.has_measurement
            values = [moment for column in columns for moment in local_dataset.moments(column)]
        return MaskedSumsReply(self._masks(order).hide(kind, agreed.names, values))

    def _run(self, brief: RunManifest) -> SiteRuntime:
        method, allowed = on_sites.method_of(brief), self._policy.methods
        self._entry |= {"study": str(brief.config.get("name"))[:200], "method": method[:200]}
        if not self._policy.allows(method):
            raise SiteRefusal(
                f"its policy does not allow the method {method:.80}. It allows {', '.join(allowed) or 'none'}"
            )
        if self._policy.epsilon is not None and not brief.config.get("privacy"):
            raise SiteRefusal(
                f"it has a budget of ε = {self._policy.epsilon:g}, so every run must have privacy.unit=row"
            )

        def make() -> SiteRuntime:
            if brief.agreement.pool and brief.agreement.pool != (
                self._pool and pools.digest(self._pool)
            ):
                raise SiteRefusal("it does not hold the study's pool")
            return SiteRuntime(brief, self._rows(brief.agreement), self._pool)

        run: SiteRuntime = self._once(make, brief)
        self._require_people(local_dataset.training_people(run.rows))
        return run

    def _require_budget(self, run: SiteRuntime, steps: int) -> None:
        if run.private:
            self._budget.require(
                run.noise, run.chance, steps, self._policy.epsilon, self._policy.delta
            )

    def _prepare(self, order: Message) -> None:
        run = self._run(wire.typed(RunManifest, order.head["common"]["brief"]))
        self._require_budget(
            run, wire.typed(int, order.head["own"]) - self._budget.steps(run.account)
        )

    def _opened(self, order: Message) -> tuple[CallRequest, SiteRuntime]:
        turn = wire.typed(CallRequest, order.head["common"])
        self._entry |= {"function": turn.function[:200], "round": turn.round}
        return turn, self._run(turn.brief)

    def _state(self, run: SiteRuntime, digest: str | None) -> dict[str, Any]:
        if digest is None:
            return {}
        if (pack := self._journal.get("state", run.scope + digest)) is None:
            raise SiteRefusal(
                "it no longer holds the state that this run goes on from. Start anew, with another --out"
            )
        return run.setup.unpacker()(pack)["state"]

    def _tell(self, answer: HostReply, run: SiteRuntime) -> dict[str, float]:
        for notice in answer.notices:
            self._say(f"Note: {notice}")
        return {
            name: x
            for name, own in answer.notes.items()
            if (x := defined(own[run.client])) is not None
        }

    def _call(self, order: Message) -> bytes:
        """The state, the account and the answer are all on disk before anything leaves."""
        (turn, run), name = self._opened(order), self._entry["order"]
        if stored := self._journal.get("answer", name):
            self._entry["outcome"] = "repeated"
            return stored
        (args,) = wire.unpack(order.pack, run.setup)
        answer, state = run.call(turn, self._state(run, order.head["own"]), args)
        work, digest = answer.work.get(run.client), packs.digest(state) if answer.stateful else None
        if work and work.private_steps:
            self._require_budget(run, work.private_steps)
            self._budget.charge(run.account, run.noise, run.chance, work.private_steps)
        if digest:
            self._journal.put("state", run.scope + digest, packs.pack(state=state))
        uploads = [
            (update.to, update.values, update.weight, update.start)
            for update in answer.aggregator.updates_of(run.client)
        ]
        wire.unpack(pack := wire.pack([answer.values.get(run.client), uploads]), run.setup)
        facts = self._tell(answer, run), "stacked" in answer.engines, bool(answer.dropped)
        done = CallReply(
            digest,
            work and work._replace(loss=0.0),
            answer.bytes_up,
            *facts,
            self._budget.steps(run.account),
        )
        self._journal.put(
            "answer", name, found := Message({"order": name, "answer": done}, pack).encode()
        )
        return found

    def _score(self, order: Message) -> ScoreReply:
        (turn, run), digest = self._opened(order), order.head["own"]
        args, shared = wire.unpack(order.pack, run.setup)
        own, answer = run.score(turn, self._state(run, digest), args)
        setup, steps = run.setup, self._budget.steps(run.account)
        if turn.run is not None:
            more = {
                "engine": min(answer.engines, default="eager"),
                "actors": 0,
                "digest": digest,
            }
            if privacy := setup.conditions.privacy:
                more |= {
                    "epsilon": defined(
                        accounting.epsilon(run.noise, (run.chance, steps), privacy.delta)
                    )
                }
            evidence.keep(self._journal, turn.brief.token, turn.run, run, own)
            site_results.write(self.folder, run, turn.run, turn.round, own, run.predictor(), more)
            self._say(
                f"{turn.run} is in {site_results.folder_of(self.folder, run.spec.config.name)}."
            )
        present, predictions = sorted(set(turn.present)), run.predictions(turn.round, shared)
        values, hidden = site_metrics.told(
            setup.task, setup.population, present, run.client, own, predictions, self._masks(order)
        )
        return ScoreReply(
            values, hidden, own.cluster, self._tell(answer, run) if "test" in values else {}, steps
        )

    def _evidence(self, order: Message) -> dict[str, Any]:
        inquiry = wire.typed(Inquiry, order.head["common"])
        self._entry["study"] = inquiry.study[:200]
        found = evidence.SiteEvidence(self._journal, inquiry, self._masks(order))
        if order.head["kind"] == "spreads":
            return found.spreads()
        site_results.report(self.folder, inquiry.study, inquiry.reported)
        return found.totals()


def _agreed(order: Message) -> Agreement:
    agreed = wire.typed(Agreement, order.head["common"]["agreement"])
    return replace(agreed, data=replace(agreed.data, source=on_sites.SOURCE, pool=None))
