"""The engine off the CPU: on torch's meta device everywhere, and on CUDA where there is one."""

import itertools
from dataclasses import dataclass

import pytest
import torch

from fedkin import methods, models
from fedkin.engine import replay, stacked
from fedkin.engine.runner import Engine
from fedkin_pipelines import Results
from helpers import TINY, finish, keys, run, spawn, vector
from zoo import (
    CLASSES,
    IMAGE,
    RAGGED,
    WAYS,
    ZOO,
    answers,
    assert_engines_agree,
    normed,
    requests,
    workspace,
)

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
LONG = (83, 42, 40, 1)  # with stretches of equal steps that are long enough to be replayed
RANDOM = {"dropout", "attention", "transformer"}
GPU = {"cluster.gpus_per_actor": 1}


@dataclass(frozen=True)
class Stateless:
    def loss(self, batch, ops):
        logits = ops.forward(batch.x)
        return ops.criterion(logits, batch.y), 0.1 * logits.square().mean(1)

    def step(self, carry, batch, ops):
        """It hands one part on as the other, which a careless copy in place would spoil."""
        now, before = carry
        return now - ops.lr * ops.grad(now, batch) + 0.5 * (now - before), now


EVERY_WAY = WAYS | {
    "stateless loss": {"loss": Stateless().loss},
    "stateless step": {"step": Stateless().step, "start": lambda w: (w, w)},
}


def stack_of(way, device, sizes):
    options = dict(EVERY_WAY[way])
    engine = Engine(workspace(IMAGE, normed, "stacked", device, **options.pop("train", {})))
    (stack,) = stacked.stacks(engine.planner, requests(engine.space, sizes, **options))
    return stack


@pytest.mark.parametrize("way", WAYS)
def test_a_step_never_reads_from_the_device(way):
    """Meta tensors have no values, so a synchronisation or a tensor left on the CPU raises."""
    stack = stack_of(way, "meta", RAGGED * 30)
    stack.train()
    assert len(stack.requests) == 120
    assert {value.device.type for value in stack.model.values() if torch.is_tensor(value)} == {"meta"}


@pytest.mark.parametrize(
    ("way", "contained"), [("proximal", True), ("stateless step", True), ("custom loss", False), ("custom step", False)]
)
def test_a_step_that_draws_is_told_from_one_that_can_be_replayed(way, contained):
    stack = stack_of(way, "meta", LONG)
    given = stack.feed.enter(next(stack.feed.stretches())[0])
    carry, watch = stack._narrow(stack.carry, len(LONG)), replay.Watch()
    with watch:
        stack._step(carry, *given)
    assert watch.self_contained == contained


@pytest.mark.parametrize("way", ["momentum, decay", "proximal", "augmented", "stateless loss", "stateless step"])
def test_steps_in_place_on_held_inputs_give_the_same_bits(way, monkeypatch):
    """What a graph would hold is run again on the CPU in its place."""

    class Again:
        def record(self, work):
            terms = []
            return lambda: recorded.append(terms.__setitem__(slice(None), work())), terms

    def trained():
        stack = stack_of(way, "cpu", LONG)
        stack.train()
        return [([dict(part) for part in end.carry], end.terms) for _, end in stack.results()]

    plain, recorded = trained(), []
    monkeypatch.setattr(stacked, "Repeater", lambda step, carry, _: replay.Repeater(step, carry, True))
    monkeypatch.setattr(replay.Repeater, "_watch", replay.Repeater._take)
    monkeypatch.setattr(replay, "_recorder", lambda _: Again())
    torch.testing.assert_close(trained(), plain, rtol=0, atol=0)
    assert len(recorded) > 15


@cuda
@pytest.mark.parametrize("name", ZOO)
def test_architectures_on_cuda(name):
    oracle = "cuda" if name in RANDOM else "cpu"  # masks differ by device
    assert_engines_agree(*ZOO[name], LONG, {"lr": 0.005}, devices=(oracle, "cuda"))


@cuda
@pytest.mark.parametrize("name", ["lenet", "cnn3", "resnet18", "mobilenetv2", "vgg16", "unet"])
def test_built_in_models_on_cuda(name):
    narrow = {"width": 4} if name in ("resnet18", "vgg16") else {}
    build, loose = lambda: models.find(name)((1, 12, 12), CLASSES, **narrow), {"rtol": 2e-2, "atol": 2e-3}
    train = {"lr": 1e-5 if name == "mobilenetv2" else 1e-3, "batch": 12}
    assert_engines_agree((1, 12, 12), build, (12, 9), train, loose, devices=("cpu", "cuda"))


@cuda
@pytest.mark.parametrize("way", EVERY_WAY)
def test_ways_of_training_on_cuda(way, monkeypatch):
    recorded, record = [], replay._Recorder.record
    monkeypatch.setattr(replay._Recorder, "record", lambda *args: recorded.append(1) or record(*args))
    assert_engines_agree(IMAGE, normed, LONG, devices=("cpu", "cuda"), **EVERY_WAY[way])
    assert bool(recorded) == (way not in ("full batch", "custom loss", "custom step"))


@cuda
def test_a_step_that_counts_its_calls_is_called_every_time():
    def step(weights, batch, ops):
        return weights - ops.lr / next(calls) * ops.grad(weights, batch)

    calls, engine = itertools.count(1), Engine(workspace(IMAGE, normed, "stacked", "cuda"))
    answers(engine, requests(engine.space, [50], step=step))
    assert next(calls) == 21


@cuda
@pytest.mark.parametrize("way", EVERY_WAY)
def test_no_step_waits_for_cuda(way):
    stack = stack_of(way, "cuda", LONG)
    torch.cuda.set_sync_debug_mode("error")
    try:
        stack.train()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(end.loss > 0 for _, end in stack.results())


@cuda
@pytest.mark.parametrize("name", methods.built_in())
def test_every_method_on_cuda_agrees_with_the_cpu_and_resumes_to_the_same_bits(name):
    settings = TINY | {"method": name, "model": "lenet", "train.batch": 4, "train.lr": 0.01}
    cpu, gpu = run(settings, out="cpu"), run(settings, GPU, out="gpu")
    assert gpu.runs[0]["engine"] == "stacked"
    assert gpu.runs[0]["digest"] != cpu.runs[0]["digest"]
    assert (vector(gpu) - vector(cpu)).norm() < 1e-2 * vector(cpu).norm()
    run(settings, GPU, {"train.rounds": 1}, out="resumed")
    assert run(settings, GPU, out="resumed").runs[0]["digest"] == gpu.runs[0]["digest"]


GREEDY = """
from dataclasses import dataclass
import torch
from fedkin.methods.fedavg import FedAvg

@dataclass(frozen=True)
class Greedy(FedAvg):
    share: float = 0.0

    async def update(self, client, shared):
        whole = torch.cuda.get_device_properties(0).total_memory
        torch.empty(int(self.share * whole), dtype=torch.uint8, device="cuda")
        await FedAvg.update(self, client, shared)
"""


@cuda
def test_an_actor_on_a_quarter_of_a_gpu_gets_no_more_of_its_memory(tmp_path):
    (tmp_path / "greedy.py").write_text(GREEDY)
    quarters = {"cluster.actors": "per-client", "cluster.gpus_per_actor": 0.25, "tracking.enabled": False}
    shares = {"method": "greedy.py:Greedy", "sweep": {"method.share": [0.05, 0.3]}}
    finish(spawn("run", *keys(TINY, quarters, shares), "--out", "out"), status=1)
    modest, greedy = Results("out").runs
    assert (modest["status"], modest["actors"]) == ("finished", 4)
    assert "out of memory" in greedy["error"]
