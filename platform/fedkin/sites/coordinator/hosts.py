"""The hosts of a run as real sites, one client at each.

A site keeps every state that its client has had, under that state's hash, and each order names the one to start from.
So the server holds only hashes: they are its checkpoints of the clients, a late answer changes nothing, and an order
that is repeated is the very same order.
"""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedkin.aggregation.aggregators import Gathered
from fedkin.aggregation.update import Update
from fedkin.api.method import traits_of
from fedkin.core.errors import RunError, WorkerLost
from fedkin.core.weights import Weights
from fedkin.rounds.messages import (
    CallOrder,
    ClientWork,
    DigestOrder,
    FunctionOrder,
    HostReply,
    LoadStateOrder,
    Order,
    Payload,
    PredictorsOrder,
    SaveStateOrder,
    ScoreOrder,
)
from fedkin.runtime.setup import RunSetup
from fedkin.sites.coordinator.site_pool import SETUP_SECONDS, SitePool, order
from fedkin.sites.local import site_metrics
from fedkin.sites.local.site_metrics import ScoreReply
from fedkin.sites.protocol import functions, wire
from fedkin.sites.protocol.agreement import Agreement
from fedkin.sites.protocol.wire import Message, SiteRefusal
from fedkin.storage import packs
from fedkin.tasks.task import MetricTotals


@dataclass(frozen=True)
class RunManifest:
    """All that a site needs to set a run up for itself."""

    config: dict[str, Any]
    """Resolved, and without what the agreement says."""
    agreement: Agreement
    token: str = ""
    """Of the analyst's results folder. In another, the same order is new work, with new noise."""


@dataclass(frozen=True, eq=False, kw_only=True)
class SitesSetup(RunSetup):
    brief: RunManifest
    run: str


@dataclass(frozen=True)
class CallRequest:
    """What all sites of a call or a scoring are told."""

    brief: RunManifest
    function: str
    round: int
    evaluating: bool = False
    gather: bool = False
    present: tuple[int, ...] = ()
    """Who is scored together."""
    salt: str = ""
    run: str | None = None
    """At the last scoring, the run whose results the site is to keep."""
    occasion: str = ""


@dataclass(frozen=True)
class CallReply:
    """The answer to a call. What the function returned and sent is in the pack."""

    state: str | None
    work: tuple[int, int, int, int, int, int, float] | None
    bytes_up: int
    notes: dict[str, float]
    stacked: bool
    dropped: bool
    private_steps: int
    """In this run so far, also for answers that came too late."""


class SiteMissedCall(WorkerLost):
    """A site has missed a call of the round in hand."""


class SiteHosts:
    def __init__(self, setup: SitesSetup, link: SitePool, token: str) -> None:
        self.setup, self.link, self.names = setup, link, setup.population.names
        self.brief = replace(setup.brief, token=token)
        self.states: dict[int, str] = {}
        self.spare: set[int] = set()
        """The clients without whom the round in hand could be played again."""
        self.private_steps: dict[int, int] = {}
        self.shared_model: Weights | None = None
        """To be scored along with the next predictors."""
        self.shared, self.unscored = MetricTotals(), list[int]()
        """Of the latest scoring."""

    def __len__(self) -> int:
        return len(self.names)

    def prepare(self) -> None:
        """Every site sets the run up and holds it against its policy, before any has spent anything on it."""
        train, most = self.setup.train, self.setup.conditions.most_steps
        usual = [
            train.rounds * train.epochs * train.steps(rows)
            for rows, *_ in self.brief.agreement.sizes
        ]
        steps = zip(self.names, usual if most is None else most.tolist())
        orders = {
            x: order("prepare", {"brief": self.brief}, n)
            for x, n in steps
            if x not in self.link.away
        }
        self.link.ask(orders, max(self.link.deadline, SETUP_SECONDS))

    def ask(self, order: Order[Payload], own: Mapping[int, Payload]) -> HostReply:
        hands: dict[int, Any] = dict(own)
        match order:
            case CallOrder():
                return self._call(order, {client: hand[client] for client, hand in hands.items()})
            case ScoreOrder():
                return self._score(order, {client: hand[client] for client, hand in hands.items()})
            case DigestOrder():
                return HostReply(values={client: self.states[client] for client in hands})
            case SaveStateOrder():
                return HostReply(
                    values={0: (packs.pack(**{str(i): self.states[i] for i in hands}), list(hands))}
                )
            case LoadStateOrder():
                found = self.setup.unpacker()(order.pack)
                self.states |= {client: found[str(client)] for client in hands}
            case PredictorsOrder():
                pass  # predictors stay at their sites
            case _:
                raise RunError(f"Real sites take no order of the kind {type(order).__name__}.")
        return HostReply()

    def _turn(self, run: FunctionOrder) -> CallRequest:
        method, brief = self.setup.method, self.brief
        if run.phase.variant is not None:
            method = self.setup.variants[run.phase.variant]
            later = {name: getattr(method, name) for name in traits_of(method).after_training}
            brief = replace(brief, config=brief.config | {"method": brief.config["method"] | later})
        function = functions.name_of(run.function, method)
        return CallRequest(
            brief, function, run.round, run.evaluating, run.options.gather, occasion=run.occasion
        )

    def _orders(
        self, run: FunctionOrder, turn: CallRequest, clients: Mapping[int, Any], *more: Any
    ) -> dict[str, bytes]:
        kind = functions.KINDS[type(run)]
        return {
            self.names[i]: order(
                kind, turn, self.states.get(i), wire.pack([functions.arguments(run, own), *more])
            )
            for i, own in clients.items()
        }

    def _call(self, run: CallOrder, clients: Mapping[int, Any]) -> HostReply:
        orders, answer = self._orders(run, self._turn(run), clients), HostReply(Gathered())
        if self.spare.issuperset(clients):
            if len(found := self.link.ask(orders)) < len(orders):
                raise SiteMissedCall
        else:
            found = self.link.insist(orders, "this step of the method needs every site")
        for client in clients:
            try:
                self._take(answer, client, found[self.names[client]])
            except (SiteRefusal, ValueError, TypeError) as error:
                why = error if isinstance(error, SiteRefusal) else "it has not the form of one"
                raise RunError(
                    f"The answer of the site {self.names[client]!r} is not taken: {why}."
                ) from error
        return answer

    def _take(self, answer: HostReply, client: int, message: Message) -> None:
        done, (value, uploads) = (
            wire.typed(CallReply, message.head["answer"]),
            wire.unpack(message.pack, self.setup),
        )
        for to, weights, share, start in uploads:
            if not isinstance(weights, Weights) or not share >= 0:
                raise TypeError
            answer.aggregator.add(Update(client, to, weights, share, start))
        if done.state is not None:
            self.states[client] = done.state
            answer.stateful.append(client)
        answer.values |= {} if done.dropped else {client: value}
        answer.work |= {client: ClientWork(*done.work)} if done.work else {}
        answer.engines.add("stacked" if done.stacked else "eager")
        answer.merge(HostReply(bytes_up=done.bytes_up, dropped=done.dropped))
        self._note(answer, client, done)

    def _note(self, answer: HostReply, client: int, said: CallReply | ScoreReply) -> None:
        self.private_steps[client] = said.private_steps
        for name, value in said.notes.items():
            answer.notes.setdefault(name, {})[client] = value

    def _score(self, run: ScoreOrder, clients: Mapping[int, Any]) -> HostReply:
        """Masks cancel only among all who were asked. So if one is missing, the others are asked again."""
        link, turn = (
            self.link,
            replace(self._turn(run), run=self.setup.run if run.phase.final else None),
        )
        if run.phase.final:
            link.await_all(self.names)
        for _ in range(3 * len(self.names)):
            link.await_quorum(self.names)
            present = {i: own for i, own in clients.items() if self.names[i] not in link.away}
            turn = replace(turn, present=tuple(sorted(present)), salt=secrets.token_hex(16))
            if len(found := link.ask(self._orders(run, turn, present, self.shared_model))) == len(
                present
            ):
                break
        else:
            raise RunError(
                "The sites keep missing cluster.deadline when they are scored. Raise it."
            )
        told, answer = (
            {i: wire.typed(ScoreReply, found[self.names[i]].head["answer"]) for i in turn.present},
            HostReply(),
        )
        answer.values, self.shared = site_metrics.merged(
            self.setup.task, self.setup.population, list(clients), told
        )
        self.unscored = [client for client in clients if client not in present]
        for client, own in told.items():
            self._note(answer, client, own)
        return answer
