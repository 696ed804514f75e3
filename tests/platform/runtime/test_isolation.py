"""A method's code cannot touch what is not its own, and the seed fixes what it draws."""

import argparse
import random
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch

from fedkin import InputError, RunError, Weights
from fedkin.methods.fedavg import FedAvg
from helpers import NARROW, TINY, plan, run, served, vector
from unruly import WRITES, Tidy, Unruly, draw

BASE = TINY | NARROW | {"data.limit": 120, "train.rounds": 2}
EAGER = {"train.engine": "eager"}


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_writes_in_place_reach_no_other_client_round_or_run(engine):
    methods = [*(Unruly(write) for write in WRITES), Tidy()]
    *unruly, tidy = run(BASE, {"sweep.method": methods, "train.engine": engine}).runs
    alone = run(BASE, {"method": Tidy, "train.engine": engine}, out="alone").runs[0]
    assert {(result["digest"], result["loss"]) for result in (*unruly, tidy)} == {(alone["digest"], alone["loss"])}


def test_draws_depend_on_neither_engine_actors_evaluations_nor_a_resume():
    settings = BASE | {"method": Unruly}
    straight = run(settings, EAGER)
    torch.manual_seed(5)
    np.random.seed(5)
    random.seed(5)
    run(settings, EAGER, {"train.rounds": 1, "train.eval_every": 0, "cluster.actors": 3}, out="resumed")
    resumed = run(settings, EAGER, {"train.eval_every": 0, "cluster.actors": 2}, out="resumed")
    assert vector(resumed).equal(vector(straight))
    assert torch.allclose(vector(run(settings, out="stacked")), vector(straight), atol=1e-5)


def test_each_seed_round_call_and_client_draws_anew_and_the_callers_generators_stay():
    draws = []

    @dataclass(frozen=True)
    class Drawing(FedAvg):
        def round(self, fed, shared):
            for _ in range(2):
                draws.append(draw())
                draws.extend(fed.call(self.update, fed.clients, shared).values())
                draws.extend(fed.run(self.update(fed.trainer(0), None) for _ in range(2)))
            return shared

        async def update(self, client, shared):
            draws.append(draw())
            if shared:
                await client.predict(shared)
            return draw()

    experiments = [BASE | {"method": Drawing, "seed": seed} for seed in (0, 1)]
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    for settings in experiments:
        served(settings)
    assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == before
    assert len(set(draws)) == len(draws) == 2 * 2 * 2 * (1 + 2 * 4 + 2 * 2)


def test_a_seed_that_clients_set_themselves_holds_across_an_await():
    async def common_mask(client, shared):
        for set_seed in (torch.manual_seed, np.random.seed, random.seed):
            set_seed(7)
        await client.predict(shared)
        return draw()

    fed = served(BASE, {"method": Tidy, "train.rounds": 0}).fed
    assert len(set(fed.call(common_mask, fed.clients, fed.initial_weights()).values())) == 1


def test_a_source_that_draws_gives_the_same_rows_each_time():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 80

        def __getitem__(self, place):
            return [draw()], place % 2

    keys = {plan({"data.source": Noisy, "partition.kind": "iid", "seed": seed}).specs[0].data_key for seed in (0, 0, 1)}
    assert len(keys) == 1


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_a_step_may_work_in_place_and_a_context_may_not(engine):
    @dataclass(frozen=True)
    class Stepping(FedAvg):
        way: str = "new"

        async def update(self, client, shared):
            client.send((await client.train(shared, step=self.step, context=shared)).weights)

        def step(self, weights, batch, ops):
            change = ops.grad(weights, batch) * ops.lr
            if self.way == "context":
                for tensor in ops.context.values():
                    tensor.data += 1
            if self.way == "in place":
                return weights.map(torch.Tensor.sub_, change)
            return weights - change

    settings = BASE | {"train.engine": engine}
    states = [dict(served(settings, {"method": Stepping(way)}).state) for way in ("new", "in place")]
    torch.testing.assert_close(*states)
    with pytest.raises(RunError, match="context is constant"):
        served(settings, {"method": Stepping("context")})


def test_the_server_cannot_change_what_a_client_keeps():
    def keep(client, weights):
        client.state["kept"] = weights, torch.zeros(1)
        return client.state["kept"]

    server = served(BASE, {"train.rounds": 0})
    sent = Weights({"value": torch.zeros(1)})
    weights, tensor = server.fed.call(keep, [0], sent)[0]
    for value in (sent["value"], weights["value"], tensor):
        value += 1
    weights, tensor = server.hosts.hosts[0].states.get(0)["kept"]
    assert (weights["value"].item(), tensor.item()) == (0, 0)


VELOCITY = torch.zeros(1)
RESIDUALS = {}
GENERATOR = np.random.default_rng(0)
ARGS = argparse.Namespace(lr=0.1)
SEEN = {}
CALLS = Counter()
TABLES = {}


@dataclass(frozen=True)
class InGlobal(FedAvg):
    def round(self, fed, shared):
        VELOCITY.add_(1)
        return shared


@dataclass(frozen=True)
class ByClient(FedAvg):
    async def update(self, client, shared):
        RESIDUALS[client.id] = RESIDUALS.get(client.id, 0) + shared.vector()
        client.send(shared)


@dataclass(frozen=True)
class OwnGenerator(FedAvg):
    async def update(self, client, shared):
        client.send(shared * GENERATOR.random())


@dataclass(frozen=True)
class History(FedAvg):
    models: list = field(default_factory=list)

    def round(self, fed, shared):
        self.models.append(shared)
        return self.models[0]


@dataclass(frozen=True)
class Decaying(FedAvg):
    def round(self, fed, shared):
        ARGS.lr *= 0.9
        return shared


@dataclass(frozen=True)
class Scheduled(FedAvg):
    rates: list = field(default_factory=lambda: [0.1, 0.01])

    def round(self, fed, shared):
        return shared * self.rates.pop(0)


@dataclass
class Counting:
    steps: int = 0
    start = FedAvg.start
    evaluate = FedAvg.evaluate
    personal = FedAvg.personal

    def round(self, fed, shared):
        self.steps += 1
        return shared


NORMS = []


@dataclass(frozen=True)
class ReadBack(FedAvg):
    def round(self, fed, shared):
        NORMS.append(shared.norm())
        return shared / len(NORMS)


@dataclass(frozen=True)
class InClosure(FedAvg):
    def round(self, fed, shared):
        def update(client):
            shared["1.bias"].data += 1

        fed.call(update, fed.sample())
        return shared


@pytest.mark.parametrize(
    ("method", "name"),
    [
        (InGlobal, "VELOCITY"),
        (ByClient, "RESIDUALS"),
        (OwnGenerator, "GENERATOR"),
        (History, "models"),
        (Decaying, "lr"),
        (Scheduled, "rates"),
        (Counting, "steps"),
        (ReadBack, "NORMS"),
        (InClosure, "shared"),
    ],
)
def test_state_on_self_in_a_global_or_in_a_closure_is_refused_and_undone(method, name):
    with pytest.raises(RunError, match=f"changed `{name}`"):
        served(BASE, {"method": method})
    assert (VELOCITY.item(), RESIDUALS) == (0, {})


@pytest.mark.filterwarnings("error")
def test_state_is_read_only_while_a_client_is_scored():
    @dataclass(frozen=True)
    class Marking(FedAvg):
        async def personal(self, client, shared):
            client.state["scored"] = True

    assert "client.state cannot change while a client is scored" in run(BASE, {"method": Marking}).runs[0]["error"]


def test_a_record_that_is_only_written_and_a_table_that_is_made_once_are_no_state():
    total = 0

    @dataclass(frozen=True)
    class Watched(FedAvg):
        async def update(self, client, shared):
            nonlocal total
            total += 1
            CALLS[client.id] += 1
            SEEN[client.id] = shared
            if "ones" not in TABLES:
                TABLES["ones"] = torch.ones(1)
            client.send(shared * TABLES["ones"])

    served(BASE, {"method": Watched})
    assert (sorted(SEEN), CALLS[0], total) == ([0, 1, 2, 3], 2, 8)


@pytest.mark.parametrize(
    "conditions", [{}, EAGER, {"cluster.actors": 3}, {"aggregate.rule": "mean", "compress": "float16"}]
)
def test_whole_numbers_have_a_true_mean(conditions):
    def count(client):
        values = {"count": torch.tensor([client.id, 8]), "flag": torch.tensor(client.id == 0)}
        client.send(Weights(values | {"byte": torch.tensor(200, dtype=torch.uint8)}), weight=1)

    fed = served(BASE, conditions, {"method": "fedavg", "train.rounds": 0}).fed
    means = {key: value.tolist() for key, value in fed.call(count, fed.clients).mean().items()}
    assert means == {"count": [1.5, 8], "flag": 0.25, "byte": 200}


HELPER = "def rate(options):\n    return options['rate']\n"
FAILING = """
from dataclasses import dataclass
from fedkin.methods.fedavg import FedAvg
from schedules import rate

@dataclass(frozen=True)
class OnServer(FedAvg):
    def round(self, fed, shared):
        return shared * rate({})

@dataclass(frozen=True)
class InLoss(FedAvg):
    async def update(self, client, shared):
        await client.train(shared, loss=lambda batch, ops: rate({}))

def model(shape, classes):
    rate({})

def rows():
    rate({})
"""


@pytest.mark.parametrize("setting", ["method=OnServer", "method=InLoss", "model=model", "data.source=rows"])
def test_an_error_shows_its_file_line_and_traceback(setting):
    Path("schedules.py").write_text(HELPER)
    Path("mine.py").write_text(FAILING)
    key, name = setting.split("=")
    try:
        error = run(TINY, {"method": "fedavg"}, {key: f"mine.py:{name}"}).runs[0]["error"]
    except InputError as refusal:
        error = str(refusal)
    headline, *traceback = error.splitlines()
    assert headline.endswith("KeyError: 'rate' (schedules.py, line 2, in rate)")
    assert "mine.py" in traceback[1]
    assert "    return options['rate']" in traceback
