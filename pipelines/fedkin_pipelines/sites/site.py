"""A site's answer to an order. Every byte that leaves a site is returned by `Site.answer`."""

import functools
import hmac
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedkin.channel.messages import Answer
from fedkin.conditions import accounting
from fedkin.core.errors import InputError
from fedkin.data import pool as pools
from fedkin.data.settings import ENOUGH, Split
from fedkin.data.tabular import containers
from fedkin.sites import marks, own_table, wire
from fedkin.sites.agreement import Agreement, Sums
from fedkin.sites.budget import Budget
from fedkin.sites.hosts import Brief, Done, Turn
from fedkin.sites.marks import Told
from fedkin.sites.masks import Masks
from fedkin.sites.own_table import OwnTable
from fedkin.sites.stand_in import OwnRows
from fedkin.sites.wire import Message, Refused
from fedkin.storage import packs
from fedkin.tasks.scores import defined
from fedkin_pipelines.network.kits import Kit
from fedkin_pipelines.planning import on_sites, site_limits
from fedkin_pipelines.sites import own_evidence, own_results, policy
from fedkin_pipelines.sites.journal import Journal
from fedkin_pipelines.sites.own_run import OwnRun
from fedkin_pipelines.verdict.merged import Inquiry

BUDGET, KEPT = "budget.json", 6


class Site:
    def __init__(self, kit: Kit, data: Path, pool: Path | None = None, say: Callable[[str], None] = print) -> None:
        for file in filter(None, (data, pool)):
            if not file.is_file() or not file.name.lower().endswith(containers.SUFFIXES):
                raise InputError(f"{file} is no table. A site takes one file: {', '.join(containers.SUFFIXES)}.")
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
                raise Refused("it knows no such order")
            entry["kind"] = kind
            try:
                self._policy = policy.read(self.folder)
            except InputError as error:
                self._say(str(error))
                raise Refused(f"its {policy.FILE} is not valid") from error
            found = self._serving[kind](order)
            answer = found if isinstance(found, bytes) else Message({"order": name, "answer": found}).encode()
        except Refused as refusal:
            entry |= {"outcome": "refused", "reason": str(refusal)}
            answer = Message({"order": name, "refusal": str(refusal)}).encode()
            self._say(f"Refused: {refusal}.")
        except Exception as error:
            entry["outcome"], answer = "failed", Message({"order": name}).encode()
            self._journal.error(name, str(error) if isinstance(error, InputError) else traceback.format_exc())
            self._say(f"Order {name} failed: {error}")
        self._journal.audit(entry, data, answer)
        return answer

    def _once(self, make: Callable[[], Any], *key: Any) -> Any:
        """While the site's files stay as they are."""
        stamps = [(found := file.stat()).st_size + found.st_ctime_ns for file in (self._data, self._pool) if file]
        found = self._made.pop(name := wire.name_of(stamps, key), None) or make()
        self._made = dict([*self._made.items(), (name, found)][-KEPT:])
        return found

    def _masks(self, order: Message) -> Masks:
        return Masks(self._secret, self.name, wire.name_of(order.head["kind"], order.head["common"]))

    def _table(self, agreed: Agreement) -> OwnTable:
        def read() -> OwnTable:
            digest = hmac.digest(self._secret, self._data.read_bytes(), "sha256").hex()[:32]
            table = OwnTable(self._data, self.name, digest, agreed.data, agreed.split)
            for notice in table.notices:
                self._say(f"Note: {notice}")
            return table

        for objection in site_limits.against_data(agreed.data):
            raise Refused(objection)
        table: OwnTable = self._once(read, agreed.data, Split(by=agreed.split.by, column=agreed.split.column))
        self._require_people(table.member.people[0])
        if agreed.members and len(set(agreed.names)) < max(2, len(agreed.members)):
            raise Refused("a study needs two different sites or more")
        return table

    def _require_people(self, count: int) -> None:
        if count < self._policy.min_rows:
            raise Refused(f"it has fewer than the {self._policy.min_rows:,} training rows that its policy asks for")

    def _rows(self, agreed: Agreement) -> OwnRows:
        rows = self._table(agreed).rows(agreed)
        self._require_people(own_table.training_people(rows))
        return rows

    def _survey(self, order: Message) -> Any:
        self._journal.forget(self._policy.keep_days)
        return self._table(_agreed(order)).survey(pools.digest(self._pool) if self._pool else None)

    def _outline(self, order: Message) -> Any:
        return own_table.outline(self._rows(agreed := _agreed(order)), agreed)

    def _sums(self, order: Message) -> Sums:
        agreed, kind, asked = _agreed(order), order.head["kind"], order.head["common"]
        values: list[Any]
        rows = self._rows(agreed)
        train, counts = rows.parts["train"], {i: own_table.with_values(rows, i) for i in asked.get("places", ())}
        if kind == "balance":
            values = own_table.label_counts(rows.labels[train], agreed)
        elif kind == "few":
            values = [count * (count < ENOUGH) for count in counts.values()]
        else:
            taken = {
                i: train if count >= ENOUGH or i in asked["everyone"] else train[:0] for i, count in counts.items()
            }
            columns = [(column := rows.columns[i][own]).values[column.known] for i, own in taken.items()]
            columns += [rows.labels[train]] * (agreed.task == "regression")
            values = [moment for column in columns for moment in own_table.moments(column)]
        return Sums(self._masks(order).hide(kind, agreed.names, values))

    def _run(self, brief: Brief) -> OwnRun:
        method, allowed = on_sites.method_of(brief), self._policy.methods
        self._entry |= {"study": str(brief.config.get("name"))[:200], "method": method[:200]}
        if not self._policy.allows(method):
            raise Refused(
                f"its policy does not allow the method {method:.80}. It allows {', '.join(allowed) or 'none'}"
            )
        if self._policy.epsilon is not None and not brief.config.get("privacy"):
            raise Refused(f"it has a budget of ε = {self._policy.epsilon:g}, so every run must have privacy.unit=row")

        def make() -> OwnRun:
            if brief.agreement.pool and brief.agreement.pool != (self._pool and pools.digest(self._pool)):
                raise Refused("it does not hold the study's pool")
            return OwnRun(brief, self._rows(brief.agreement), self._pool)

        run: OwnRun = self._once(make, brief)
        self._require_people(own_table.training_people(run.rows))
        return run

    def _require_budget(self, run: OwnRun, steps: int) -> None:
        if run.private:
            self._budget.require(run.noise, run.chance, steps, self._policy.epsilon, self._policy.delta)

    def _prepare(self, order: Message) -> None:
        run = self._run(wire.typed(Brief, order.head["common"]["brief"]))
        self._require_budget(run, wire.typed(int, order.head["own"]) - self._budget.steps(run.account))

    def _opened(self, order: Message) -> tuple[Turn, OwnRun]:
        turn = wire.typed(Turn, order.head["common"])
        self._entry |= {"function": turn.function[:200], "round": turn.round}
        return turn, self._run(turn.brief)

    def _state(self, run: OwnRun, digest: str | None) -> dict[str, Any]:
        if digest is None:
            return {}
        if (pack := self._journal.get("state", run.scope + digest)) is None:
            raise Refused("it no longer holds the state that this run goes on from. Start anew, with another --out")
        return run.setup.unpacker()(pack)["state"]

    def _tell(self, answer: Answer, run: OwnRun) -> dict[str, float]:
        for notice in answer.notices:
            self._say(f"Note: {notice}")
        return {name: x for name, own in answer.notes.items() if (x := defined(own[run.client])) is not None}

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
        uploads = [(to, weights, share, answer.starts.get((i, to))) for i, to, weights, share in answer.uploads]
        wire.unpack(pack := wire.pack([answer.values.get(run.client), uploads]), run.setup)
        facts = self._tell(answer, run), "stacked" in answer.engines, bool(answer.dropped)
        done = Done(digest, work and work._replace(loss=0.0), answer.bytes_up, *facts, self._budget.steps(run.account))
        self._journal.put("answer", name, found := Message({"order": name, "answer": done}, pack).encode())
        return found

    def _score(self, order: Message) -> Told:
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
                more |= {"epsilon": defined(accounting.epsilon(run.noise, (run.chance, steps), privacy.delta))}
            own_evidence.keep(self._journal, turn.brief.token, turn.run, run, own)
            own_results.write(self.folder, run, turn.run, turn.round, own, run.predictor(), more)
            self._say(f"{turn.run} is in {own_results.folder_of(self.folder, run.spec.config.name)}.")
        present, predictions = sorted(set(turn.present)), run.predictions(turn.round, shared)
        values, hidden = marks.told(
            setup.task, setup.population, present, run.client, own, predictions, self._masks(order)
        )
        return Told(values, hidden, own.cluster, self._tell(answer, run) if "test" in values else {}, steps)

    def _evidence(self, order: Message) -> dict[str, Any]:
        inquiry = wire.typed(Inquiry, order.head["common"])
        self._entry["study"] = inquiry.study[:200]
        found = own_evidence.OwnEvidence(self._journal, inquiry, self._masks(order))
        if order.head["kind"] == "spreads":
            return found.spreads()
        own_results.report(self.folder, inquiry.study, inquiry.reported)
        return found.totals()


def _agreed(order: Message) -> Agreement:
    agreed = wire.typed(Agreement, order.head["common"]["agreement"])
    return replace(agreed, data=replace(agreed.data, source=on_sites.SOURCE, pool=None))
