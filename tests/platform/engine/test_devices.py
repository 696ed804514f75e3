"""The engine off the CPU: on torch's meta device everywhere, and on CUDA where there is one."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from fedkin import models
from fedkin.core import devices
from fedkin.engine import device_policy
from fedkin.engine.runner import Engine
from fedkin_pipelines import Results
from helpers import ON_ANY_MODEL, ROOT, TINY, finish, keys, run, spawn, vector
from zoo import (
    CLASSES,
    IMAGE,
    RAGGED,
    WAYS,
    ZOO,
    assert_engines_agree,
    normed,
    requests,
    stack_of,
    workspace,
)

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
RANDOM = {"dropout", "attention", "transformer"}
GPU = {"cluster.gpus_per_actor": 1}


def stack_for(way, device, sizes):
    options = dict(WAYS[way])
    engine = Engine(workspace(IMAGE, normed, "stacked", device, **options.pop("train", {})))
    return stack_of(engine, requests(engine.space, sizes, **options), loss_per_client=way == "batch-wide loss")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.full
def test_a_step_never_reads_from_the_device(way):
    """Meta tensors have no values, so a synchronisation or a tensor left on the CPU raises."""
    stack = stack_for(way, "meta", RAGGED * 30)
    stack.train()
    assert len(stack.requests) == 120
    assert {value.device.type for value in stack.model.values() if torch.is_tensor(value)} == {"meta"}


def test_rows_that_would_crowd_the_device_cross_batch_by_batch(monkeypatch):
    monkeypatch.setattr(devices, "STAND_IN_BYTES", 1000)
    monkeypatch.setattr(device_policy, "room", lambda _: 1 << 30)
    stack = stack_for(next(iter(WAYS)), "meta", RAGGED)
    stack.train()
    inputs = workspace(IMAGE, normed, "stacked", "meta").inputs
    assert (inputs.stored.device.type, inputs.take(torch.arange(2)).device.type) == ("cpu", "meta")


def test_stacks_and_waves_follow_the_actors_share_of_the_card(monkeypatch):
    card, found, fraction = torch.device("cuda"), [], [1.0]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 << 30))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", fraction.append)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: fraction[-1])
    for share in (1 / 16, 1 / 4):
        devices.take_share(share)
        assert (devices.room(card) + devices.CONTEXT_BYTES) / share <= 80 << 30
        found.append((device_policy.stack_width(200 << 20, card), device_policy.wave_size(45 << 20, card)))
    assert found == [(9, 17), (39, 73)]


def test_results_come_back_whole_in_one_copy():
    tensors = {"a": torch.randn(3, 4, 2).movedim(-1, 1), "count": torch.tensor(7), "b": torch.randn(5)}
    tensors |= {"flags": torch.ones(3, dtype=torch.bool), "none": torch.zeros(0, 2), "column": torch.randn(1, 3)[:, 1]}
    back = devices.in_one_copy(tensors)
    assert list(back) == list(tensors) and all(back[key].equal(value) for key, value in tensors.items())
    assert len({value.untyped_storage().data_ptr() for value in back.values()}) == 1


ONLY_TORCH = """
import runpy, sys
for name in "safetensors pyarrow pydantic yaml psutil platformdirs PIL rich xxhash greenlet ray".split():
    sys.modules[name] = None
sys.path.insert(0, sys.argv[1])
sys.argv = [sys.argv[1] + "/gpu.py", *"--device cpu fedavg gpfl cosmos batch-norm dropout device-mlp".split()]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.full
def test_the_gpu_check_needs_only_torch_numpy_and_scikit_learn():
    printed = subprocess.check_output([sys.executable, "-c", ONLY_TORCH, ROOT / "benchmarks"], text=True)
    assert "5 of 5 checks agree" in printed and "`device-mlp`" in printed


@cuda
@pytest.mark.parametrize("name", ZOO)
def test_architectures_on_cuda(name):
    oracle = "cuda" if name in RANDOM else "cpu"  # masks differ by device
    assert_engines_agree(*ZOO[name], RAGGED, {"lr": 0.005}, devices=(oracle, "cuda"))


@cuda
@pytest.mark.parametrize("name", ["lenet", "cnn3", "resnet18", "mobilenetv2", "vgg16", "unet"])
def test_built_in_models_on_cuda(name):
    narrow = {"width": 4} if name in ("resnet18", "vgg16") else {}
    build, loose = lambda: models.find(name)((1, 12, 12), CLASSES, **narrow), 2e-2
    train = {"lr": 1e-5 if name == "mobilenetv2" else 1e-3, "batch": 12}
    assert_engines_agree((1, 12, 12), build, (12, 9), train, loose, devices=("cpu", "cuda"))


@cuda
@pytest.mark.parametrize("way", WAYS)
def test_ways_of_training_on_cuda(way):
    assert_engines_agree(IMAGE, normed, devices=("cpu", "cuda"), **WAYS[way])


@cuda
@pytest.mark.parametrize("way", WAYS)
def test_no_step_waits_for_cuda(way):
    stack = stack_for(way, "cuda", RAGGED)
    torch.cuda.set_sync_debug_mode("error")
    try:
        stack.train()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(end.loss > 0 for end in stack.results())


@cuda
@pytest.mark.parametrize("name", ON_ANY_MODEL)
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
