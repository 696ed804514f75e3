"""The home of some clients: their rows, their private state and the engine that runs them."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from fedkin.aggregation.changes import UploadOrigins
from fedkin.aggregation.uplink import UNSENT, Uplink
from fedkin.api.client import Client, Trainer
from fedkin.api.method import is_built_in
from fedkin.api.predictor import Blend, Predictor, scored
from fedkin.core import lending, trees
from fedkin.core.errors import RunError
from fedkin.core.rows import Rows
from fedkin.core.seeding import rng, seeded
from fedkin.data.population import EVERYONE, Part
from fedkin.engine.kernels import native
from fedkin.engine.runner import JobFailure
from fedkin.rounds.client_call import ClientCall, Diverged
from fedkin.rounds.messages import (
    Arguments,
    CallOrder,
    DigestOrder,
    FunctionOrder,
    HostReply,
    LayerStudyOrder,
    LoadStateOrder,
    Order,
    Own,
    PredictorsOrder,
    SaveStateOrder,
    ScoreOrder,
    SharedModelOrder,
)
from fedkin.runtime.client_store import ClientStore, ReadOnlyState, Scratch
from fedkin.runtime.layer_study import study
from fedkin.runtime.predicting import in_pieces, logits_of
from fedkin.runtime.setup import RunSetup
from fedkin.storage import packs
from fedkin.tasks.scores import BatchScorer, ClientPredictions
from fedkin.user_code.interleaving import Job, as_if_alone, usual_torch_modes
from fedkin.user_code.opened_files import Recorder
from fedkin.user_code.outside_state import no_outside_state


class Host:
    def __init__(self, setup: RunSetup, device: str = "cpu") -> None:
        self.setup = setup
        self._inputs = setup.population.inputs
        self.engine = setup.engine(self._inputs, device)
        self.states = ClientStore(setup.state_bytes, setup.unpacker())
        self._recorder = Recorder(setup.users_packages)
        self._kept = Scratch()
        self._kept_ids: list[list[int]] = []

    def serve(self, order: Order[Own], own: Own) -> HostReply:
        serving: dict[type, Callable[[Any, Any], HostReply]] = {
            CallOrder: self._call,
            ScoreOrder: self._score,
            LayerStudyOrder: self._study,
            SharedModelOrder: self._mark,
            SaveStateOrder: self._dump,
            LoadStateOrder: self._load,
            DigestOrder: self._digest,
            PredictorsOrder: self._hand_over,
        }
        with (
            usual_torch_modes(),
            self._recorder.listening() if self.setup.users_packages else nullcontext(),
        ):
            answer = serving[type(order)](order, own)
        if isinstance(order, FunctionOrder):
            answer.opened_files = self._recorder.take()
        return answer

    def _call(self, order: CallOrder, clients: Arguments) -> HostReply:
        async def act(client: Client, turn: ClientCall, result: Any) -> Any:
            result = turn.close(result, with_drift=order.evaluating)
            kept = lending.take_back(dict(client.state)) | (
                {UNSENT: own} if (own := unsent.pop(client.id)) else {}
            )
            if (kept or had_state[client.id]) and not order.terms.void:
                self.states.put(client.id, kept)
                turn.answer.stateful.append(client.id)
            return trees.owned(result)

        def begin(client: int, answer: HostReply, args: list[Any]) -> tuple[Any, ClientCall]:
            found, compress = dict(self.states.get(client)), conditions.compress
            had_state[client], unsent[client], uplink = (
                bool(found),
                dict(found.pop(UNSENT, ())),
                None,
            )
            origins = (
                UploadOrigins(args, self.setup.model_of(client).initial)
                if compress or order.terms.gather
                else None
            )
            if compress and origins and client != EVERYONE:
                feedback = (
                    unsent[client]
                    if compress.kind == "topk" and conditions.unit != "client"
                    else None
                )
                random = rng(self.setup.seed, order.terms.serial, client, "compress")
                uplink = Uplink(compress, origins, random, feedback)
            return lending.lend(found), ClientCall(
                client, answer, order.terms.serial if conditions else None, origins, uplink
            )

        had_state, unsent, conditions = (
            dict[int, bool](),
            dict[int, dict[str, Any]](),
            self.setup.conditions,
        )
        return self._run(order, clients, act, begin)

    def _score(self, order: ScoreOrder, clients: Arguments) -> HostReply:
        async def act(client: Client, _: ClientCall, predictor: Predictor | Blend) -> None:
            if not isinstance(predictor, Predictor | Blend):
                raise TypeError(
                    f"A scored function must return a Predictor, not {type(predictor).__name__}."
                )
            if order.final and self.setup.train.keep_predictors:
                shelf.add(client.id, predictor)
            marker.add(client.id, await self._predictions(client, predictor, order))

        shelf, marker = packs.Shelf(self._keep), BatchScorer(self.setup.task, order.final)
        answer = self._run(order, clients, act, self._read_only)
        shelf.flush()
        answer.values = marker.marks()
        return answer

    def _study(self, order: LayerStudyOrder, clients: Arguments) -> HostReply:
        return self._run(
            order,
            clients,
            lambda client, _, found: study(self.setup.task, client, found.members[0]),
            self._read_only,
        )

    def _mark(self, order: SharedModelOrder, rows: np.ndarray) -> HostReply:
        task, truth, trainer = (
            self.setup.task,
            self._enter(order.round).truth(rows),
            Trainer(self.setup, order.round, "shared"),
        )

        async def work() -> np.ndarray:
            found = []
            for piece in trainer.pieces(len(rows)):
                logits = await trainer.predict(order.weights, Rows(rows[piece]))
                found.append(
                    task.predictions(scored(Predictor(order.weights), [logits], task), truth[piece])
                )
            return np.concatenate(found)

        return HostReply(values=dict(self.engine.run([(int(rows[0]), work())])))

    def _dump(self, _: SaveStateOrder, clients: list[int]) -> HostReply:
        packer = packs.Packer()
        for client in clients:
            packer.add(client, self.states.get(client))
            if packer.nbytes > packs.PACK_BYTES:
                break
        return HostReply(values={0: (packer.pack(), clients[: len(packer.entries)])})

    def _load(self, order: LoadStateOrder, clients: list[int]) -> HostReply:
        states = self.states.unpack(order.pack)
        for client in clients:
            self.states.put(client, states[str(client)])
        return HostReply()

    def _digest(self, _: DigestOrder, clients: list[int]) -> HostReply:
        return HostReply(
            values={client: packs.digest(self.states.get(client)) for client in clients}
        )

    def _hand_over(self, _: PredictorsOrder, __: None) -> HostReply:
        if not self._kept_ids:
            return HostReply()
        ids = self._kept_ids.pop()
        return HostReply(values={0: (self._kept.get(len(self._kept_ids)), ids)})

    def _keep(self, pack: bytes, clients: list[int]) -> None:
        self._kept.put(len(self._kept_ids), pack)
        self._kept_ids.append(clients)

    def _read_only(self, client: int, answer: HostReply, _: list[Any]) -> tuple[Any, ClientCall]:
        state = {key: value for key, value in self.states.get(client).items() if key != UNSENT}
        return ReadOnlyState(lending.lend(state)), ClientCall(client, answer)

    def _enter(self, round: int) -> Any:
        population = self.setup.population.at(round)
        if population.inputs is not self._inputs:
            self._inputs = population.inputs
            self.engine.space.inputs = self._inputs.to(self.engine.space.device)
        return population

    def _run(
        self,
        order: FunctionOrder,
        clients: Arguments,
        then: Callable[[Client, ClientCall, Any], Awaitable[Any]],
        begin: Callable[[int, HostReply, list[Any]], tuple[Any, ClientCall]],
    ) -> HostReply:
        answer = HostReply(exact=self.setup.train.engine == "eager" or order.terms.gather)
        tolerant, dropped = (
            order.terms.gather
            and (self.setup.conditions.robust or self.setup.conditions.unit == "client"),
            set(),
        )
        sizes = self._enter(order.round).shares["train"].sizes

        async def work(id: int) -> Any:
            args = list(order.args)
            for position, value in zip(order.each, clients[id]):
                args[position] = value
            state, turn = begin(id, answer, args)
            try:
                client = Client(self.setup, order.round, id, state, turn)
                result = order.function(client, *lending.lend(args))
                if isinstance(result, Awaitable):
                    result = await result
                return await then(client, turn, lending.take_back(result))
            except Diverged:
                if not tolerant:
                    raise
                dropped.add(id)
            finally:
                if turn.serial is not None:
                    answer.work[id] = turn.work

        answer.values = self._results(order, sorted(clients, key=lambda id: -sizes[id]), work)
        if dropped:
            answer.values = {id: value for id, value in answer.values.items() if id not in dropped}
            answer.uploads, answer.dropped = (
                [own for own in answer.uploads if own[0] not in dropped],
                len(dropped),
            )
        for total in answer.sums.values():
            total.settle()
        if (
            "stacked" in self.engine.used
            and self.engine.space.device.type == "cpu"
            and (reason := native.why_off())
        ):
            self.engine.say(f"The C kernels are off, so training is slower: {reason}.")
        answer.engines, answer.notices, self.engine.notices = (
            set(self.engine.used),
            self.engine.notices,
            [],
        )
        return answer

    def _results(
        self, order: FunctionOrder, clients: list[int], work: Callable[[int], Job]
    ) -> dict[int, Any]:
        """Run each client's work, apart from the others'.

        Built-in methods draw only from `client.rng` and keep nothing outside their state, so they skip those guards.
        """
        key = (self.setup.seed, order.round, order.occasion)
        device = self.engine.space.device
        if is_built_in(self.setup.method):
            jobs = ((client, work(client)) for client in clients)
            guard: AbstractContextManager[None] = nullcontext()
        else:
            jobs = (
                (client, as_if_alone(work(client), (*key, client), device)) for client in clients
            )
            guard = no_outside_state(
                self.setup.method, order.function, clients, f"In round {order.round}, a client"
            )
        try:
            with seeded(*key, clients[:1], device=device), guard:
                return dict(self.engine.run(jobs))
        except JobFailure as failure:
            raise RunError(
                f"In round {order.round}, {self.setup.name_of(failure.owner)}: {failure}"
            ) from failure

    async def _predictions(
        self, client: Client, predictor: Predictor | Blend, order: ScoreOrder
    ) -> ClientPredictions:
        population, task = self.setup.population.at(order.round), self.setup.task
        parts: tuple[Part, ...] = ("test", "validation")
        sets: dict[str, np.ndarray] = {part: population.index(client.id, part) for part in parts}
        if order.terms.on_training:
            sets = {
                "test": population.index(client.id, "train"),
                "validation": sets["validation"][:0],
            }
        if order.final and self.setup.train.transfer:
            sets["transfer"] = population.common()
        joined, lengths = Rows(np.concatenate(list(sets.values()))), list(map(len, sets.values()))
        method = self.setup.method if order.variant is None else self.setup.variants[order.variant]
        places = {
            part: slice(end - size, end)
            for part, size, end in zip(sets, lengths, accumulate(lengths))
        }
        truth = population.truth(joined.index)
        labels = {part: truth[place] for part, place in places.items()}
        if client.pieces(len(joined))[1:]:
            held = {
                x: await in_pieces(method, client, predictor, Rows(sets[x]), labels[x])
                for x in sets
            }
            return ClientPredictions(held, labels, predictor.cluster)
        logits = await logits_of(method, client, predictor, joined)
        linked = scored(predictor, logits, task)
        held = {
            part: task.predictions(linked[place], labels[part]) for part, place in places.items()
        }
        if isinstance(predictor, Predictor) and predictor.expert is not None and lengths[0]:
            tested, truth = [x[: lengths[0]] for x in logits], labels["test"]
            for name, x in zip(("backbone_score", "expert_score"), tested):
                alone = scored(Predictor(predictor.weights), [x], task)
                score = task.measures[task.metric].value(task.predictions(alone, truth), truth)
                client.log(**({} if np.isnan(score) else {name: score}))
            client.log(expert_confidence=float(predictor.confidence(tested[1], task).mean()))
        return ClientPredictions(held, labels, predictor.cluster)


class LocalHosts:
    """Hosts in this process, for debuggers and quick tests."""

    def __init__(self, setup: RunSetup, count: int = 1, device: str = "cpu") -> None:
        self.hosts = [Host(setup, device) for _ in range(count)]

    def __len__(self) -> int:
        return len(self.hosts)

    def ask(self, order: Order[Own], own: Mapping[int, Own]) -> HostReply:
        answers = [self.hosts[host].serve(order, mine) for host, mine in own.items()]
        return reduce(HostReply.merge, answers) if answers else HostReply()
