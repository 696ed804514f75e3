"""The one loop that runs every method: its rounds, its evaluations and the record of both."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fedkin.api.federation import Federation
from fedkin.api.method import Method, is_built_in, traits_of
from fedkin.core import lending, trees
from fedkin.core.errors import RunError, WorkerLost
from fedkin.core.seeding import seeded
from fedkin.core.weights import Weights
from fedkin.engine.runner import JobFailure
from fedkin.rounds.coordinator import RoundCoordinator
from fedkin.rounds.dispatch import Dispatch
from fedkin.rounds.ledger import Ledger, Phase
from fedkin.rounds.messages import (
    OWN_PASSES,
    DigestOrder,
    Hosts,
    LayerStudyOrder,
    LoadStateOrder,
    PredictorsOrder,
    SaveStateOrder,
)
from fedkin.runtime import accounts, layer_study
from fedkin.runtime.outcome import FinalScores, RunOutcome, best_round
from fedkin.runtime.setup import RunSetup
from fedkin.storage import packs
from fedkin.tasks.scores import Scores, real_forgetting
from fedkin.user_code import opened_files
from fedkin.user_code.interleaving import usual_torch_modes
from fedkin.user_code.outside_state import no_outside_state

Row = dict[str, Any]


@dataclass
class History:
    """What has been measured so far. It is checkpointed beside the method's state, but is no part of the digest."""

    rows: list[Row] = field(default_factory=list)
    layers: list[Row] = field(default_factory=list)
    evaluated: int = -1
    shared_model: Weights | None = None
    best_clients: np.ndarray | None = None
    best_recalls: np.ndarray | None = None
    clusters: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Progress:
    round: int
    rows: list[Row]
    """The finished rows that the driver has not seen yet."""
    notices: list[str]
    best: list[int]
    """Under `train.select`, each variant's best round so far."""


def _variant(method: Method) -> str:
    return repr([getattr(method, name) for name in traits_of(method).after_training])


class Server:
    """The driver calls `begin` or `restore`, then `advance` until the last round, then `conclude`.

    The last round is evaluated by `conclude`, so the checkpoint before it serves a longer run just as well.
    """

    def __init__(
        self, setup: RunSetup, hosts: Hosts, device: str = "cpu", threads: int = 1
    ) -> None:
        self.setup, self.hosts = setup, hosts
        self._device = torch.device(device)
        self._recorder = opened_files.Recorder(setup.users_packages)
        self.ledger = Ledger()
        self.dispatch = Dispatch(hosts, setup.population, self.ledger)
        traits = traits_of(setup.method)
        own, rounds = setup.conditions, setup.train.rounds if traits.reads_rounds else None
        self.course = (
            RoundCoordinator(own, setup.train, setup.seed, self.dispatch, setup.model_of)
            if own
            else None
        )
        self.fed = Federation(setup, self.dispatch, device, threads, rounds, self.course)
        self.works_alone = traits.role == "alone"
        if traits.trains_on_server:
            self.fed.run([])  # starts its engine outside the timed rounds
        if self.works_alone:  # a client that is not scored would train for nobody
            self.fed.clients = setup.population.scored
        self.state: Any = None
        self._methods = setup.variants or (setup.method,)
        self.records = [History() for _ in self._methods]
        self._told = 0

    @property
    def record(self) -> History:
        return self.records[0]

    def begin(self) -> None:
        self.fed.evaluating = True
        with self._round():
            self.state = self._play(self.setup.method, "start")
        if not self.record.rows[0].keys() - {
            "round",
            "seconds",
            "timestamp",
            "bytes_up",
            "bytes_down",
        }:
            self.records = [History() for _ in self.records]

    def advance(self, last: int, seconds: float) -> Progress:
        """Run rounds up to `last`, but return once `seconds` have passed."""
        fed, deadline = self.fed, time.perf_counter() + seconds
        self._evaluate_if_due()
        while fed.round < last:
            fed.round += 1
            fed.evaluating = self._due() or fed.round == self.setup.train.rounds
            with self._round():
                if self.course:
                    self.course.open(fed.round, fed.clients, self._losses)
                if fed.sample():
                    self.state = self._play(self.setup.method, "round", self.state)
            self._evaluate_if_due()
            if time.perf_counter() > deadline:
                break
        finished = [
            row for row in self.record.rows[self._told :] if row["round"] < self.setup.train.rounds
        ]
        self._told += len(finished)
        selecting = self.records if self.setup.train.select == "validation" else []
        best = [best_round(self.setup, record.rows) for record in selecting]
        return Progress(fed.round, finished, list(self.ledger.notices), best)

    def _losses(self, clients: list[int]) -> dict[int, float]:
        """Of the predictors that they would have now, on their training rows."""
        self.ledger.asking = clients
        marks = self._scores(self.setup.method, self.state).marks
        self.ledger.asking = None
        return {client: own.test.value("loss") for client, own in marks.items()}

    def wind_up(self) -> None:
        """What the method does after its last round."""
        if not self.record.rows:
            self.record.rows.append(
                {"round": 0, "bytes_up": 0, "bytes_down": 0, "timestamp": time.time()}
            )
        if hasattr(self.setup.method, "after_rounds"):
            self.ledger.row, began = self.record.rows[-1], time.perf_counter()
            with self._training():
                self.state = self._play(self.setup.method, "after_rounds", self.state)
            self.ledger.row["seconds"] = (
                self.ledger.row.get("seconds", 0.0) + time.perf_counter() - began
            )
        if self.course:
            self.course.close()

    def conclude(self) -> RunOutcome:
        fed = self.fed
        self.wind_up()
        self.ledger.final = fed.evaluating = True
        self.ledger.most_passes()  # the fine-tuning of earlier evaluations is thrown away
        scores = self._evaluate(self.setup.method, self.record)
        passes = sum(row.get(OWN_PASSES, 0) for row in self.record.rows) + self.ledger.most_passes()
        if scores.shared_model is not None:
            self._check_statistics(scores.shared_model)
        digests = self.hosts.ask(
            DigestOrder(), self.dispatch.deal(self.dispatch.placement.homes, fed.round)
        ).values
        digest = packs.digest([self.state, sorted(digests.items())])
        finals = [FinalScores(fed.round, scores)]
        figures: Row = {OWN_PASSES: passes}
        if self.setup.population.newcomers:
            finals.append(self._admit())
            figures |= {
                f"newcomer_{name}": self.ledger.row.get(name, 0)
                for name in ("bytes_down", "bytes_up")
            }
            figures[f"newcomer_{OWN_PASSES}"] = self.ledger.most_passes()
        engines = self.ledger.engines or {
            "eager" if self.setup.train.engine == "eager" else "stacked"
        }
        figures |= {"engine": "mixed" if len(engines) > 1 else min(engines), "digest": digest}
        spent, theirs = (
            accounts.of(self.setup, self.course, self.record.rows, scores)
            if self.course
            else ({}, {})
        )
        homes = self.dispatch.placement.homes
        if unused := [client for client in scores.marks if client not in homes] if homes else []:
            fed.note(
                f"{len(unused):,} of {len(scores.marks):,} scored clients never took part, so what this method keeps"
                " for each client is untrained there. More rounds, or a larger train.per_round, reach them."
            )
            theirs = {
                i: theirs.get(i, {}) | {"took_part": i in homes}
                for final in finals
                for i in final.scores.marks
            }
        notices = list(self.ledger.notices)
        outcome = RunOutcome.of(
            self.setup, self.record.rows, finals, self.record.layers, figures | spent, notices
        )
        for row in outcome.clients:
            row |= theirs.get(row["id"], {})
        return outcome

    def _check_statistics(self, shared: Weights) -> None:
        model = self.setup.models[shared.layout.model]
        kept = [
            key
            for key in sorted(model.written[True] & shared.layout.buffers)
            if shared[key].equal(model.initial[key])
        ]
        if kept and (shared - model.initial).norm():
            self.fed.note(
                f"The shared model has learned, but its buffer {kept[0]} is as it was at the start. Arithmetic on"
                " weights does not average buffers: take them from the mean, as in `mean | stepped.parameters()`."
            )

    def _admit(self) -> FinalScores:
        """Newcomers personalise by the method's own rule, and change nothing that the members share."""
        fed, method, state = self.fed, self.setup.method, self.state
        fed.clients, self.ledger.admitting, self.ledger.row = (
            self.setup.population.newcomers,
            True,
            {},
        )
        fed.evaluating = False
        with self._blame():
            for _ in range(self.setup.newcomer_rounds):
                fed.round += 1
                if hasattr(method, "admit"):
                    state = self._play(method, "admit", state)
                else:
                    self._play(method, "round", state)
            return FinalScores(fed.round, self._scores(method, state))

    @contextmanager
    def _phase(self, method: Method, name: str) -> Iterator[None]:
        """Surround one of the method's functions, with global generators that are seeded by the round."""
        with ExitStack() as stack:
            stack.callback(setattr, self.ledger, "phase", self.ledger.phase)
            self.ledger.phase = Phase(name)
            stack.enter_context(usual_torch_modes())
            stack.enter_context(
                seeded(self.setup.seed, self.fed.round, "server", name, device=self._device)
            )
            if self.setup.users_packages:
                stack.enter_context(self._recorder.listening())
            if not is_built_in(method):
                stack.enter_context(
                    no_outside_state(method, None, (), f"In round {self.fed.round}, `{name}`")
                )
            yield

    def _play(self, method: Method, name: str, *state: Any) -> Any:
        """Call one of the method's functions on a copy of the state, and return the state that it gives."""
        with self._phase(method, name):
            return lending.take_back(getattr(method, name)(self.fed, *lending.lend(state)))

    def _scores(self, method: Method, state: Any) -> Scores:
        with self._phase(method, "evaluate"):
            scores = method.evaluate(self.fed, lending.lend(state))
        if not isinstance(scores, Scores):
            raise TypeError("`evaluate` must return what `fed.score` gave.")
        return scores

    @contextmanager
    def _blame(self) -> Iterator[None]:
        try:
            yield
        except (RunError, WorkerLost):
            raise
        except Exception as error:
            raise RunError(
                f"In round {self.fed.round}, the server: {JobFailure(None, error)}"
            ) from error

    @contextmanager
    def _training(self) -> Iterator[None]:
        self.ledger.training = True
        self.ledger.most_passes()  # the fine-tuning of earlier evaluations is thrown away
        with self._blame():
            yield
        self.ledger.training = False
        row = self.ledger.row
        if passes := self.ledger.most_passes():
            row[OWN_PASSES] = row.get(OWN_PASSES, 0) + passes
        if self.works_alone and row["bytes_down"]:
            raise RunError(
                f"In round {self.fed.round}, a method whose role is `alone` sent its clients something."
            )

    @contextmanager
    def _round(self) -> Iterator[None]:
        fed = self.fed
        self.ledger.row, self.ledger.scoring_seconds = {"bytes_up": 0, "bytes_down": 0}, 0.0
        began = time.perf_counter()
        with self._training():
            yield
        if self.course:
            self.course.close()
        seconds = time.perf_counter() - began - self.ledger.scoring_seconds
        row = self.ledger.row | {"round": fed.round, "seconds": seconds, "timestamp": time.time()}
        for record in self.records:
            record.rows.append(dict(row))

    def _due(self) -> bool:
        train, round = self.setup.train, self.fed.round
        return round in train.layer_study or bool(
            round and train.eval_every and round % train.eval_every == 0
        )

    def _evaluate_if_due(self) -> None:
        if self._due() and self.record.evaluated < self.fed.round < self.setup.train.rounds:
            for place, method in enumerate(self._methods):
                self.ledger.variant = place if self.setup.variants else None
                self._evaluate(method, self.records[place])
            self.ledger.variant = None

    def _evaluate(self, method: Method, record: History) -> Scores:
        fed = self.fed
        self.ledger.row = row = record.rows[-1]
        with self._blame():
            scores = self._scores(method, self.state)
        row |= scores.figures() | self._cluster_figures(record, scores.clusters())
        if scores.shared_model is not None:
            before = record.shared_model if record.evaluated == fed.round - 1 else None
            before = fed.initial_weights() if fed.round == 1 else before
            if before is not None:
                row["server_drift"] = (scores.shared_model - before).norm()
        clients, recalls = scores.by_client(), scores.recalls()
        if record.best_clients is not None and record.best_recalls is not None:
            row["forgetting"] = real_forgetting(record.best_clients, clients)
            row["class_forgetting"] = real_forgetting(record.best_recalls, recalls)
            clients, recalls = (
                np.fmax(record.best_clients, clients),
                np.fmax(record.best_recalls, recalls),
            )
        record.best_clients, record.best_recalls = clients, recalls
        record.evaluated, record.shared_model = fed.round, scores.shared_model
        if fed.round in self.setup.train.layer_study and self.ledger.scored:
            function, args = self.ledger.scored
            studies = self.dispatch.ask(
                LayerStudyOrder, function, fed.scored, args, fed.round, fed.evaluating
            ).values
            layouts = {name: model.layout for name, model in self.setup.models.items()}
            record.layers += layer_study.summarise(
                fed.round, [studies[i] for i in fed.scored], layouts
            )
        return scores

    def _cluster_figures(self, record: History, clusters: dict[int, int]) -> Row:
        if not clusters:
            return {}
        from sklearn.metrics import adjusted_rand_score

        before, record.clusters = record.clusters, clusters
        groups, found = self.setup.population.at(self.fed.round).groups, list(clusters.values())
        return {
            "cluster_sizes": np.bincount(found).tolist(),
            "changed_cluster": sum(
                before.get(client, cluster) != cluster for client, cluster in clusters.items()
            ),
            "ari": None
            if groups is None
            else float(adjusted_rand_score(groups[list(clusters)], found)),
        }

    def files_read(self) -> opened_files.Digests:
        """Return the files that users' code has read since this server was made."""
        opened_files.merge(self.ledger.opened_files, self._recorder.take())
        return self.ledger.opened_files

    def snapshot(self) -> tuple[int, bytes, list[int]]:
        """The round, the server's pack, and the clients whose state changed since the last snapshot."""
        fed = self.fed
        changed, self.ledger.changed = sorted(self.ledger.changed), set()
        layout = {
            "hosts": len(self.hosts),
            "homes": np.array(list(self.dispatch.placement.homes.items()), np.int64),
        }
        record = trees.fields_of(self.record)
        variants = {
            _variant(method): trees.fields_of(own)
            for method, own in zip(self.setup.variants, self.records)
        }
        said: Row = {"engines": sorted(self.ledger.engines), "notices": list(self.ledger.notices)}
        said |= {"accounts": self.course.accounts} if self.course else {}
        return (
            fed.round,
            packs.pack(state=self.state, record=record, variants=variants, layout=layout, **said),
            changed,
        )

    def restore(self, round: int, pack: bytes) -> None:
        found, fed = self.setup.unpacker()(pack), self.fed
        fed.round = round
        self.ledger.note(set(found["engines"]), found.get("notices", ()))
        if self.course:
            self.course.accounts = found["accounts"]
        self.state, variants = found["state"], found.get("variants", {})
        records = (variants.get(_variant(method), found["record"]) for method in self._methods)
        self.records = [
            History(**x | {name: list(map(dict, x[name])) for name in ("rows", "layers")})
            for x in records
        ]
        homes = dict(found["layout"]["homes"].tolist())
        if found["layout"]["hosts"] == len(self.hosts):
            self.dispatch.placement.homes = homes
        else:
            self.dispatch.placement.settle(self.dispatch.deal(homes, round), homes)

    def dump_clients(self, clients: list[int]) -> tuple[bytes, list[int]]:
        """A pack with the state of some of `clients`, and their ids."""
        host, mine = next(iter(self.dispatch.deal(clients, self.fed.round).items()))
        return self.hosts.ask(SaveStateOrder(), {host: mine}).values[0]

    def load_clients(self, pack: bytes, clients: list[int]) -> None:
        self.hosts.ask(LoadStateOrder(pack), self.dispatch.deal(clients, self.fed.round))

    def predictors(self, host: int) -> tuple[bytes, list[int]] | None:
        """The next pack of one host's final predictors."""
        return self.hosts.ask(PredictorsOrder(), {host: None}).values.get(0)
