"""The server's loop over real sites. It holds no row, and a round that a site misses is played without that site."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fedkin.api.federation import Federation
from fedkin.api.method import Method, traits_of
from fedkin.core.errors import RunError
from fedkin.core.weights import Weights
from fedkin.runtime.history import History
from fedkin.runtime.outcome import RunOutcome
from fedkin.runtime.server import Progress, Server
from fedkin.sites.coordinator.hosts import SiteHosts, SiteMissedCall
from fedkin.sites.quoting import listed
from fedkin.tasks.scores import Scores

OF_LABELS = (
    "label_counts",
    "trivial",
    "events_train",
    "events_validation",
    "events_test",
    "threshold",
)
"""A client's figures that come from its labels, which the server does not have."""


class SitesFederation(Federation):
    hosts: SiteHosts
    absent: frozenset[int] = frozenset()

    def drawn(self) -> list[int]:
        return super().sample()

    def sample(self) -> list[int]:
        return [client for client in self.drawn() if client not in self.absent]

    def score(
        self, function: Callable[..., Any], *args: Any, shared_model: Weights | None = None
    ) -> Scores:
        self.hosts.shared_model = shared_model
        try:
            return replace(
                super().score(function, *args),
                shared=self.hosts.shared_metrics,
                shared_model=shared_model,
            )
        finally:
            self.hosts.shared_model = None


class SitesServer(Server):
    fed: SitesFederation
    hosts: SiteHosts

    def __init__(self, hosts: SiteHosts) -> None:
        super().__init__(setup := hosts.setup, hosts)
        rounds = setup.train.rounds if traits_of(setup.method).reads_rounds else None
        self.fed = SitesFederation(
            setup, self.dispatch, rounds=rounds, coordinator=self.coordinator
        )
        self.fed.hosts = hosts

    def advance(self, last: int, seconds: float) -> Progress:
        """One round. Those who have answered give their stored answers when it is played again."""
        fed, hosts, link, round = self.fed, self.hosts, self.hosts.sites, self.fed.round
        self._evaluate_if_due()
        if round >= last:
            return super().advance(last, seconds)
        link.ping(link.away.intersection(hosts.names))
        self._catch_up()
        kept = (
            hosts.states,
            self.dispatch.placement.homes,
            self.coordinator and self.coordinator.accounts,
        )
        for _ in range(100 * len(hosts)):
            link.await_quorum(hosts.names)
            hosts.states, self.dispatch.placement.homes, accounts = copy.deepcopy(kept)
            if self.coordinator and accounts:
                self.coordinator.accounts, self.coordinator.work = accounts, {}
            fed.round, fed.absent = (
                round,
                frozenset(i for i, name in enumerate(hosts.names) if name in link.away),
            )
            hosts.dispensable = set(fed.clients) - fed.absent
            try:
                progress = super().advance(round + 1, 0)
                break
            except SiteMissedCall:
                pass
            finally:
                hosts.dispensable = set()
        else:
            raise RunError(
                f"In round {round + 1}, the sites keep missing cluster.deadline. Raise it."
            )
        missed = [hosts.names[client] for client in fed.drawn() if client in fed.absent]
        for record in self.records:
            record.rows[-1] |= {
                "replies": len(fed.sample()),
                "missed": len(missed),
                "absent": missed,
            }
        fed.absent = frozenset()
        return progress

    def _catch_up(self) -> None:
        """Under a method that works alone, each site that is back trains the rounds that it missed, in their order."""
        if not self.works_alone:
            return
        fed, hosts, present_round = self.fed, self.hosts, self.fed.round
        for place, row in enumerate(self.record.rows):
            for name in row.get("absent", ()):
                if name not in hosts.sites.away and self._train_alone(
                    hosts.names.index(name), row["round"]
                ):
                    self._count_as_present(place, name)
        fed.round = present_round

    def _train_alone(self, client: int, round: int) -> bool:
        """Play an earlier round with one site, and return whether it answered."""
        fed = self.fed
        fed.round = round
        fed.absent = frozenset(fed.clients) - {client}
        self.hosts.dispensable = {client}
        self.ledger.row = {"bytes_up": 0, "bytes_down": 0}
        try:
            with self._training():
                self.setup.method.round(fed, self.state)
        except SiteMissedCall:
            return False
        finally:
            fed.absent = frozenset()
            self.hosts.dispensable = set()
        return True

    def _count_as_present(self, place: int, name: str) -> None:
        for record in self.records:
            row = record.rows[place]
            row["absent"] = [other for other in row["absent"] if other != name]
            row["replies"] += 1
            row["missed"] -= 1
            row["client_steps"] = row.get("client_steps", 0) + self.ledger.row.get(
                "client_steps", 0
            )

    def _evaluate(self, method: Method, record: History) -> Scores:
        scores = super()._evaluate(method, record)
        record.rows[-1]["unscored"] = len(self.hosts.unscored)
        if (
            self.coordinator and self.ledger.phase.final
        ):  # an answer that came too late was a release all the same
            steps = self.coordinator.accounts.steps
            steps |= {
                i: count for i, count in self.hosts.private_steps.items() if count > steps.get(i, 0)
            }
        return scores

    def conclude(self) -> RunOutcome:
        if self.works_alone:
            self.hosts.sites.await_all(self.hosts.names)
            self._catch_up()
        outcome, names = super().conclude(), self.hosts.names
        unscored, notices = [names[client] for client in self.hosts.unscored], list(outcome.notices)
        missed = {
            name: sum(name in row.get("absent", ()) for row in outcome.rounds) for name in names
        }
        if told := ", ".join(
            f"{name!r} missed {count:,}" for name, count in missed.items() if count
        ):
            notices.append(
                f"Of the rounds of {self.hosts.setup.run}, {told}. Its figures are not the simulation's."
            )
        if partial := sum(bool(row.get("unscored")) for row in outcome.rounds[:-1]):
            notices.append(
                f"In {partial:,} round(s) of {self.hosts.setup.run}, scores are of only some of the sites."
            )
        if unscored:
            notices.append(
                f"{listed(unscored)} missed the last scoring of {self.hosts.setup.run}, and may lack its"
                " predictor. The figures are of the other sites alone. The same command completes it."
            )
        clients = [
            {name: value for name, value in row.items() if name not in OF_LABELS}
            | {"missed_rounds": missed[row["client"]]}
            | (
                {"events": self.hosts.manifest.agreement.events[row["id"]]}
                if "events_train" in row
                else {}
            )
            for row in outcome.clients
        ]
        figures = {name: value for name, value in outcome.figures.items() if name != "trivial"}
        figures |= {"sites": names, "unscored_sites": unscored}
        return replace(outcome, figures=figures, clients=clients, notices=notices)
