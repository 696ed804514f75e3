"""Faults that simulators are prone to, most of them silent."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from fedkin import Predictor
from fedkin.core import trees
from fedkin.core.seeding import rng
from fedkin.engine.batch_order import BatchOrder
from fedkin.engine.requests import Train
from fedkin.methods.fedavg import FedAvg
from fedkin.methods.local import Local
from fedkin.storage import packs
from fedkin.tasks.classification import Classification
from fedkin.tasks.scores import ClientMetrics, Scores
from fedkin.tasks.task import MetricTotals
from helpers import HERE, NARROW, TINY, fedkin, keys, plan, run, served, state_of, vector

ENGINES = pytest.mark.parametrize("engine", ["eager", "stacked"])


def natural(sizes, x=None, y=None):
    owners, rng = np.repeat(np.arange(len(sizes)), sizes), np.random.default_rng(0)
    x = rng.normal(size=(len(owners), 4)) if x is None else x
    return {"data.source": (x, np.arange(len(owners)) % 2 if y is None else y, owners), "split.validation": 0}


def normed(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(np.prod(shape), momentum=1.0), nn.LazyLinear(classes))


@ENGINES
def test_buffers_are_averaged_by_size_and_counters_take_the_maximum(engine):
    data = natural([10, 30], np.repeat([0.0, 4.0], [10, 30])[:, None])
    shared = served(data, {"model": normed, "split.test": 0, "train": {"rounds": 2, "engine": engine}}).state
    assert shared["1.running_mean"].item() == pytest.approx(3)
    assert (shared["1.num_batches_tracked"].dtype, shared["1.num_batches_tracked"].tolist()) == (torch.int64, 6)


@pytest.mark.parametrize("method", [{"name": "fedopt", "server_lr": 1}, {"name": "pfedme", "beta": 2}, "fedref"])
def test_the_server_never_steps_buffers(method):
    data = natural([10, 30], np.repeat([0.0, 4.0], [10, 30])[:, None])
    server = served(data, {"model": normed, "method": method, "split.test": 0, "train.rounds": 5})
    shared = server.setup.method.evaluate(server.fed, server.state).shared_model
    assert [shared["1.running_mean"].item(), shared["1.running_var"].item()] == pytest.approx([3, 0], abs=1e-6)


@pytest.mark.parametrize(("name", "option"), [("fedprox", "mu"), ("ditto", "lam"), ("fedamp", "mu")])
def test_a_proximal_term_holds_a_model_near_its_anchor(name, option):
    def moved(strength):
        server = served(TINY, NARROW, {"method": {"name": name, option: strength}, "train.rounds": 1})
        return (state_of(server, 0).get("own", server.state) - server.fed.initial_weights()).norm()

    assert moved(10) < 0.7 * moved(0)


@ENGINES
def test_the_penalty_has_the_right_form(engine):
    @dataclass(frozen=True)
    class Pulled(FedAvg):
        async def update(self, client, shared):
            start = shared.map(lambda w: torch.tensor([[3.0], [4.0]]))
            client.send((await client.train(start, mu=2, anchor=shared * 0)).weights)

    settings = {"method": Pulled, "model": lambda shape, classes: nn.Linear(1, 2, bias=False), "train.engine": engine}
    end = served(natural([4], np.zeros((4, 1))), settings, {"train": {"rounds": 1, "lr": 0.1}}).state
    assert end.vector().tolist() == pytest.approx([3 - 0.6, 4 - 0.8])


@ENGINES
def test_tiny_clients_and_a_batch_of_one(engine):
    results = run(natural([1, 3, 44]), {"model": normed, "method": "local", "train": {"batch": 32, "engine": engine}})
    clients = results.clients().to_pydict()
    assert (clients["n_train"], clients["n_test"]) == ([1, 2, 33], [0, 1, 11])
    assert [score is None for score in clients["accuracy"]] == [True, False, False]
    assert results.runs[0]["client_steps"] == 20 * 4


@pytest.mark.parametrize(("model", "expected"), [(normed, [32, 17, 16]), ("mlp", [32, 32, 1])])
def test_batch_norm_never_steps_on_a_lone_last_row(model, expected):
    setup = plan(natural([65]), {"model": model, "split.test": 0, "train.batch": 32}).specs[0].setup
    request = Train(setup.model_of(0).initial, setup.population.rows(0, "train"), (0,), range(1))
    schedule = BatchOrder(request, setup.engine(setup.population.inputs, "cpu").space)
    assert schedule.lengths == expected
    assert sorted(row for rows, length in zip(schedule.order, expected) for row in rows[:length]) == list(range(65))


@ENGINES
@pytest.mark.parametrize(("rule", "share"), [("scaled", 0.1), ("full", 1.0)])
@pytest.mark.parametrize("momentum", [0, 0.5])
def test_a_short_last_batch_takes_its_share_of_a_step(engine, rule, share, momentum):
    train = {"rounds": 1, "engine": engine, "short_batch": rule, "momentum": momentum}
    server = served(natural([11, 11]), {"model": "linear", "method": "local", "split.test": 0, "train": train})
    setup = server.setup
    rows = setup.population.rows(0, "train")
    order = rng(0, 1, 0, "train", "order", 0).permutation(len(rows))
    module = setup.model_of(0).copy()
    optimiser = torch.optim.SGD(module.parameters(), 0.05, momentum)
    for batch, factor in ((rows[order[:10]], 1), (rows[order[10:]], share)):
        optimiser.zero_grad()
        logits = module(setup.population.inputs.take(batch.index))
        (factor * nn.functional.cross_entropy(logits, batch.labels)).backward()
        optimiser.step()
    torch.testing.assert_close(dict(state_of(server, 0)["own"]), dict(module.state_dict()))


def test_drop_last_leaves_out_other_rows_each_epoch_and_never_a_whole_client():
    settings = natural([3, 10, 27]), {"split.test": 0, "train": {"rounds": 1, "epochs": 2, "drop_last": True}}
    assert run(*settings).runs[0]["client_steps"] == 2 * (1 + 1 + 2)
    setup = plan(*settings).specs[0].setup
    space, initial = setup.engine(setup.population.inputs, "cpu").space, setup.model_of(0).initial
    found = [BatchOrder(Train(initial, setup.population.rows(i, "train"), (0,), range(2)), space) for i in range(3)]
    assert [schedule.lengths for schedule in found] == [[3] * 2, [10] * 2, [10] * 4]
    first, second = map(set, found[2].order.reshape(2, 20))
    assert (len(first), len(second), first == second) == (20, 20, False)


@pytest.mark.parametrize("method", ["fedavg", "local", "pfedme", "cosmos"])
def test_a_non_finite_update_names_round_and_client(method):
    ended = fedkin("run", *keys(HERE, TINY, {"train.lr": 1e30, "method": method}))
    assert ended.status == 1
    assert f"In round {0 if method == 'cosmos' else 1}, client " in ended.err
    assert "not finite" in ended.err
    assert "Traceback" not in ended.err


def test_a_corrupt_upload_is_caught_before_merging_and_the_checkpoint_survives():
    @dataclass(frozen=True)
    class Corrupt(FedAvg):
        def round(self, fed, shared):
            return fed.call(self.update, fed.sample(), shared, fed.round).mean()

        def update(self, client, shared, round):
            client.send(shared * float("nan") if (client.id, round) == (2, 3) else shared)

    results = run(TINY, {"method": Corrupt, "train.checkpoint_every": 1})
    assert results.runs[0]["error"].startswith("In round 3, client 2")
    assert list(results.folder.glob("runs/*/checkpoint/round-00000002.json"))


def test_a_server_step_that_overflows_in_the_last_round_gives_no_score():
    (found,) = run(TINY, {"method": {"name": "fedopt", "server_lr": 1e38}, "train.rounds": 1}).runs
    assert (found["accuracy"], "predictions are not finite" in found["error"]) == (None, True)


def test_a_connection_error_of_the_methods_own_is_not_a_lost_actor():
    @dataclass(frozen=True)
    class Calls(FedAvg):
        def round(self, fed, shared):
            raise ConnectionError("mine")

    assert run(TINY, {"method": Calls}).runs[0]["error"].startswith("In round 1, the server: ConnectionError: mine")


def test_the_seed_fixes_the_result_on_any_number_of_hosts():
    settings = {"model": {"name": "mlp", "widths": 16, "dropout": 0.3}, "train.per_round": 2, "method": "ditto"}

    def result(engine, actors, seed=0):
        return run(
            TINY,
            settings,
            {"train.engine": engine, "cluster.actors": actors, "seed": seed},
            out=f"{engine}{actors}{seed}",
        )

    one, four = result("eager", 1), result("eager", 4)
    assert one.runs[0]["digest"] == four.runs[0]["digest"] != result("eager", 1, seed=1).runs[0]["digest"]
    torch.testing.assert_close(vector(result("stacked", 3)), vector(one), rtol=0, atol=1e-5)


def test_a_client_finds_its_own_state_as_it_left_it():
    @dataclass(frozen=True)
    class Keeps(Local):
        def round(self, fed, state):
            present = [0] if fed.round in (1, 5) else [1, 2]
            fed.log(found=fed.call(self.update, present)[present[0]])

        async def update(self, client):
            before = packs.digest(dict(client.state))
            start = client.state.get("carry", (client.initial, client.initial * 0))
            client.state["carry"] = (await client.train(start, step=self.step)).carry
            return [before, packs.digest(dict(client.state))]

        def step(self, carry, batch, ops):
            velocity = 0.9 * carry[1] + ops.grad(carry[0], batch)
            return carry[0] - ops.lr * velocity, velocity

    for budget in (512, 0):
        rows = served(TINY, NARROW, {"method": Keeps, "train.rounds": 5, "cluster.state_mb": budget}).record.rows
        assert rows[4]["found"][0] == rows[0]["found"][1] != rows[3]["found"][1]
        assert rows[1]["found"][0] == packs.digest({})


def test_state_on_disk_gives_the_same_result_within_the_budget():
    servers = [served(TINY, NARROW, {"method": "fedprism", "cluster.state_mb": mb}) for mb in (512, 0.015)]
    held = [len(server.hosts.hosts[0].states._in_memory) for server in servers]
    assert held == [4, 1]
    assert len({server.conclude().figures["digest"] for server in servers}) == 1


def test_kept_state_does_not_hold_its_stack_alive():
    kept = list(trees.leaves(state_of(served(TINY, {"model": "lenet", "method": "fedper"}), 0)))
    assert [x.untyped_storage().nbytes() for x in kept] == [x.nbytes for x in kept] != []


def test_state_is_read_only_while_scoring():
    @dataclass(frozen=True)
    class Writes(FedAvg):
        async def personal(self, client, shared):
            client.state["seen"] = 1
            return Predictor(shared)

    assert "cannot change while a client is scored" in run(TINY, {"method": Writes}).runs[0]["error"]


def test_personal_and_shared_models_are_scored_apart():
    x = np.tile(np.random.default_rng(0).choice([-1.0, 1.0], (200, 1)), (2, 1))
    opposite = natural([200, 200], x, (x[:, 0] > 0) ^ (np.arange(400) >= 200))
    (found,) = run(opposite, NARROW, {"method": "ditto", "train.rounds": 10}).runs
    assert found["accuracy"] == 1
    assert 0.35 < found["global_accuracy"] < 0.65


def test_each_average_has_its_own_name():
    task = Classification(("a", "b"))
    tallies = [task.mark(np.eye(2)[[0] * n], np.full(n, y), task.brief) for n, y in ((90, 0), (10, 1), (0, 0))]
    marks = {
        i: ClientMetrics(tally, MetricTotals(), MetricTotals(), np.zeros((2, 2)), None)
        for i, tally in enumerate(tallies)
    }
    figures = Scores(task, marks).figures()
    names = ("accuracy", "mean_accuracy", "worst_accuracy", "fairness", "global_accuracy")
    assert [figures[name] for name in names] == [0.9, 0.5, 0, 0.25, None]


def test_methods_of_one_seed_meet_the_same_clients_and_rows():
    sampled = {"train": {"per_round": 2, "dropout": 0.5, "rounds": 12}, "sweep.method": ["fedper", "fedavg", "fedmd"]}
    results = run(TINY, NARROW, sampled, {"sweep.seed": [0, 1]})
    steps = [results.rounds(run["id"])["client_steps"].to_pylist() for run in results.runs]
    assert steps[0] == steps[2] != steps[1] == steps[3]
    assert None in steps[0] + steps[1]  # a round that everybody missed
    assert len({run["partition_digest"] for run in results.runs}) == 2


def test_evaluation_changes_nothing():
    results = run(TINY, NARROW, {"method": "fedavg-ft", "sweep.train.eval_every": [0, 1]})
    assert len({(run["digest"], run["bytes_up"], run["accuracy"]) for run in results.runs}) == 1


def test_the_common_test_set_and_transfer():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    data = {"x": x[:200], "y": x[:200, 0] > 0, "x_test": x[200:], "y_test": x[200:, 0] < 0}
    (found,) = run(
        {"data.source": data, "partition": {"kind": "iid", "clients": 2}, "train.transfer": True}, NARROW
    ).runs
    assert found["accuracy"] > 0.9
    assert found["global_accuracy"] == found["transfer_accuracy"] < 0.1
