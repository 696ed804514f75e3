"""Whole runs on the stand-in for a GPU, against the eager engine on the CPU."""

from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

import hub
from apart import ON_STAND_IN, STAND_IN, counting, on_stand_in
from fedkin import InputError, load_export
from fedkin.engine import frozen_front
from fedkin.engine.runner import Engine
from fedkin.tasks import TASKS
from grids import EVERY, IN_GRIDS, IN_GRIDS_ON_ANY_MODEL
from helpers import NARROW, TINY, light, model_for, plan, run, vector
from zoo import FLAT, answers, assert_engines_agree, requests, workspace

pytestmark = pytest.mark.full

BRIEF = TINY | {"data.limit": 160, "train.rounds": 2, "train.batch": 16}
ROWS = np.arange(90)
NUMBERS = {"a": np.sin(ROWS), "b": np.cos(ROWS**2.0), "site": np.array(list("NSE"))[ROWS % 3]}
PIXELS = np.sin(np.arange(2560.0) ** 1.5).reshape(40, 1, 8, 8)
TEXT = {"data": {"source": hub.texts(48), "text": "text", "label": "y", "client": "site"}}


def table(columns, **data):
    return {"data": {"source": pa.table(NUMBERS | columns), "client": "site", **data}} | NARROW


def assert_as_on_the_cpu(*settings, engine="stacked"):
    """The weights agree up to rounding over a few steps, and so does every figure of every round."""
    expected = run(*settings, {"train.engine": "eager"}, out="cpu")
    with counting() as counts:
        found = run(*settings, ON_STAND_IN, out="device")
    assert not found.runs[0].get("error"), found.runs[0]["error"]
    assert counts.operations
    assert found.runs[0]["engine"] == engine
    assert not [notice for notice in found.runs[0]["notices"] if "on a sample" in notice]
    assert (vector(found) - vector(expected)).norm() < 1e-4 * vector(expected).norm()
    for theirs, ours in zip(expected.rounds().to_pylist(), found.rounds().to_pylist(), strict=True):
        names = [name for name in ("loss", "train_loss", "client_drift", "bytes_up") if theirs.get(name)]
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names], rel=2e-3)
    return found


@on_stand_in
def test_the_stand_in_refuses_and_counts_as_a_card_would():
    with counting() as counts:
        x = torch.ones(5).to(STAND_IN)
        assert float((x + x).sum()) == 10
    assert (counts.waits, counts.bytes_up, counts.operations) == (2, 20, 4)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(5)
    with pytest.raises(TypeError):
        x.numpy()


@pytest.mark.parametrize("name", IN_GRIDS)
@on_stand_in
def test_every_method(name):
    model = {"model": model_for(name)} if model_for(name) else NARROW
    settings = (BRIEF, model, {"method": light(name)})
    engine = run(*settings, out="auto").runs[0]["engine"]
    assert_as_on_the_cpu(*settings, engine=engine)


@pytest.mark.parametrize("name", IN_GRIDS if EVERY else ["scaffold", "moon"])
@on_stand_in
def test_every_method_on_the_eager_engine(name):
    model = {"model": model_for(name)} if model_for(name) else NARROW
    assert_as_on_the_cpu(BRIEF, model, {"method": light(name), "train.engine": "eager"}, engine="eager")


def with_batch_norm(shape, classes):
    layers = [nn.Flatten(), nn.Linear(64, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, classes))


@pytest.mark.parametrize("name", IN_GRIDS_ON_ANY_MODEL if EVERY else ["fedavg", "fedbn", "apfl"])
@on_stand_in
def test_every_method_with_running_statistics(name):
    settings = (BRIEF, {"model": with_batch_norm, "method": light(name)})
    assert_as_on_the_cpu(*settings, engine=run(*settings, out="auto").runs[0]["engine"])


BY_TASK = {
    "classification": table({"y": ROWS % 4}, label="y"),
    "regression": table({"y": np.sin(ROWS) + ROWS % 7}, label="y", task="regression"),
    "multilabel": table({"y": ROWS % 2, "z": ROWS % 5 // 3}, label=["y", "z"]),
    "survival": table({"y": ROWS % 2, "days": 1.0 + ROWS * 7 % 31}, label="y", time="days"),
    "next-token": {
        "data": {"source": pa.table({"words": [f"w{row % 4} {row % 3}" for row in ROWS]}), "text": "words"},
        "partition": {"kind": "iid", "clients": 3},
        "model": {"name": "lstm", "width": 8},
    },
    "segmentation": {
        "data": {"source": (PIXELS, PIXELS[:, 0] > 0.3)},
        "partition": {"kind": "iid", "clients": 3},
        "model": {"name": "unet", "width": 2, "depth": 1},
    },
}


@pytest.mark.parametrize("task", TASKS)
@on_stand_in
def test_every_task(task):
    settings = BY_TASK[task] | {"method": "fedavg", "train.rounds": 2, "train.batch": 16}
    assert plan(settings).specs[0].setup.task.name == task
    assert_as_on_the_cpu(settings)


CONDITIONS = {
    "client privacy": {"privacy": {"unit": "client", "noise": 0.3, "clip": 0.1, "adaptive": True}},
    "faults and a robust rule": {"faulty": {"kind": "alie", "fraction": 0.25}, "aggregate": {}},
    "compression": {"compress": {"kind": "topk", "fraction": 0.5}, "method": "ditto"},
    "the clock": {"time.mode": "fedbuff", "time.online": 0.8},
    "drift, newcomers and the layer study": {
        "partition.drift": {"kind": "rotate", "at": 2},
        "split.newcomers": 1,
        "train.layer_study": [1],
        "method": "fedper",
    },
}


@pytest.mark.parametrize("condition", CONDITIONS)
@on_stand_in
def test_every_condition(condition):
    assert_as_on_the_cpu(BRIEF, NARROW, {"method": "fedavg"} | CONDITIONS[condition])


@pytest.mark.parametrize(("kind", "adapter"), [("bert", "lora"), ("gpt2", "lora"), ("distilbert", "head")])
@on_stand_in
def test_every_adapter(kind, adapter):
    model = {"model": {"name": hub.saved(kind), "adapter": adapter}}
    assert_as_on_the_cpu(TEXT, model, {"method": "fedavg", "train.rounds": 2})


@on_stand_in
def test_a_pretrained_model_that_is_trained_whole():
    """It has dropout, whose masks differ by device, so a rate near zero leaves only the way there and back."""
    model = {"model": {"name": hub.saved("distilbert"), "adapter": "none"}}
    settings = TEXT | model | {"method": "fedavg", "train.rounds": 1, "train.lr": 1e-6}
    expected, found = run(settings, out="cpu"), run(settings, ON_STAND_IN, out="device")
    assert not found.runs[0].get("error"), found.runs[0]["error"]
    assert found.rounds()["loss"].to_pylist() == pytest.approx(expected.rounds()["loss"].to_pylist(), rel=1e-3)


@on_stand_in
def test_a_frozen_front_runs_on_the_device():
    frozen_front._latest.clear()
    model = {"model": {"name": hub.saved("bert"), "adapter": "head"}}
    run(TEXT, model, ON_STAND_IN, {"method": "fedavg", "train.rounds": 1})
    assert [device.type for _, device in frozen_front._latest] == [STAND_IN]


@on_stand_in
def test_a_run_resumes_to_the_same_bits_and_exports():
    settings = BRIEF | NARROW | ON_STAND_IN | {"method": "ditto", "train.rounds": 3, "train.per_round": 3}
    whole = run(settings, out="whole")
    run(settings, {"train.rounds": 2}, out="resumed")
    assert run(settings, out="resumed").runs[0]["digest"] == whole.runs[0]["digest"]
    whole.export("export", client="0")
    assert load_export("export").probabilities(np.zeros((2, 1, 8, 8), np.float32)).sum() == pytest.approx(2)


class Flagged(nn.Linear):
    def forward(self, x):
        with nullcontext() if x.is_cpu else torch.backends.cudnn.flags(enabled=True):
            return super().forward(x)


def set_as_a_notebook_would(precision):
    torch.backends.fp32_precision = precision


def precisions():
    backends = torch.backends
    return [part.fp32_precision for part in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)]


@pytest.mark.parametrize(("precision", "flag"), [("float32", "ieee"), ("tf32", "tf32")])
@on_stand_in
def test_the_runs_precision_holds_whatever_flags_a_notebook_has_set(precision, flag):
    seen = set()

    def loss(batch, ops):
        seen.update(precisions() if batch.y.device.type == STAND_IN else ())
        return ops.criterion(ops.forward(batch.x), batch.y)

    set_as_a_notebook_would("tf32")
    before = precisions()
    try:
        engine = Engine(workspace(FLAT, lambda: nn.Linear(6, 3), "eager", STAND_IN, precision=precision))
        answers(engine, requests(engine.space, [4], loss=loss))
        assert precisions() == before
    finally:
        set_as_a_notebook_would("none")
    assert seen == {flag}


@on_stand_in
def test_a_model_may_set_cudnns_flags():
    assert_engines_agree(FLAT, lambda: Flagged(6, 3), train={"precision": "tf32"}, devices=("cpu", STAND_IN))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cluster.device": "abacus"}, "cluster.device is abacus, which torch cannot use"),
        ({"cluster.device": "meta"}, "cluster.device is meta, which torch cannot use"),
        ({"cluster.device": "cpu", "cluster.backend": "ray"}, "cluster.device is for cluster.backend=inprocess"),
    ],
)
def test_a_device_that_cannot_serve_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        plan(TINY, settings)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it has a GPU")
def test_asking_for_a_gpu_that_is_absent_gives_a_notice():
    notices = plan(TINY, {"cluster.gpus_per_actor": 0.25}).notices
    assert [x for x in notices if x.startswith("cluster.gpus_per_actor is set, but the CPU trains")]


def test_tf32_changes_nothing_on_a_cpu():
    plain, tf32 = (run(BRIEF, {"method": "fedavg", "train.precision": name}, out=name) for name in ("float32", "tf32"))
    assert plain.runs[0]["digest"] == tf32.runs[0]["digest"]
