"""Models and tasks beyond the small classifiers."""

import runpy

import numpy as np
import pytest
import torch

from fedkin import load_export, models
from helpers import HERE, ROOT, fedkin, keys, run

DEEP = ["alexnet", "resnet18", "resnet34", "mobilenetv2", "squeezenet", "vgg16", "cnn3", "lenet", "cnn"]


@pytest.mark.parametrize("name", DEEP)
def test_image_models_take_28_to_64_pixels(name):
    with torch.device("meta"):
        for shape in ((1, 28, 28), (3, 32, 32), (3, 64, 64)):
            assert models.find(name)(shape, 7)(torch.zeros(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize(
    ("name", "millions"), [("resnet18", 11.17), ("resnet34", 21.28), ("mobilenetv2", 2.24), ("cnn", 0.58)]
)
def test_sizes_are_the_known_ones(name, millions):
    with torch.device("meta"):
        assert round(sum(p.numel() for p in models.find(name)((1, 28, 28), 10).parameters()) / 1e6, 2) == millions


@pytest.mark.parametrize("name", ["mlp", "lenet", "cnn"])
def test_the_benchmark_models_are_the_peers(name):
    network = runpy.run_path(str(ROOT / "benchmarks/drivers/workloads.py"))["network"]
    assert repr(models.find(name)((1, 28, 28), 10)) == repr(network(name))


@pytest.mark.full
def test_cosmos_with_four_deep_clients_and_a_vgg_teacher():
    x = np.random.default_rng(0).integers(0, 255, (32, 1, 28, 28), np.uint8)
    method = {"name": "cosmos", "teacher_model": "vgg16", "pretrain_epochs": 1, "teacher_epochs": 1, "radius": 2}
    settings = {"data.source": (x, np.arange(32) % 2), "partition": {"kind": "iid", "clients": 4}, "split.public": 8}
    train = {"rounds": 1, "lr": 1e-3, "engine": "eager", "keep_predictors": False}
    results = run(settings, {"model": DEEP[:4], "method": method, "train": train})
    assert results.clients()["model"].to_pylist() == DEEP[:4]
    assert results.rounds()["teacher_loss"].null_count == 0


def test_the_transformer_ignores_padding():
    model = models.find("transformer")((6,), 3).eval()
    ids = torch.tensor([[5, 9, 2, 0, 0, 0], [0] * 6])
    torch.testing.assert_close(model(ids), model(ids[:, :3]))


@pytest.mark.parametrize(("model", "lr"), [("transformer", 0.01), ("mlp", 0.002)])
@pytest.mark.full
def test_text_is_learned(model, lr):
    train = {"rounds": 4, "optimizer": "adam", "lr": lr, "batch": 32, "eval_every": 0}
    (found,) = run(
        {"data.source": "python-docs", "partition": {"kind": "iid", "clients": 3}, "model": model, "train": train}
    ).runs
    assert (found["classes"], found["engine"]) == (6, "stacked")
    assert found["accuracy"] > 0.5  # the largest class has about a quarter of the rows


def test_segmentation(fashion):
    masks = {
        "data": {"source": "fashion-masks", "limit": 160, "merge_test": True},
        "model": {"name": "unet", "width": 4},
    }
    names = ["fedavg", "fedprox", "fedopt", "fedref", "playerfl", "fedper", "fedrep", "fedbabu", "fedlp"]
    train = {"rounds": 5, "lr": 0.3, "eval_every": 0, "augment": True}
    results = run(masks, {"partition": {"clients": 2, "alpha": 1}, "train": train, "sweep.method": names})
    assert {found["method"]: found["dice"] > 0.7 for found in results.runs} == dict.fromkeys(names, True)
    assert "dice" in repr(results)
    results.export("model", "fedper", "0")
    assert load_export("model").predict(np.zeros((2, 1, 28, 28), np.uint8)).shape == (2, 28, 28)
    for wrong, cause in (({"method": "cosmos"}, "cannot serve segmentation"), ({"model": "mlp"}, "such as `unet`")):
        ended = fedkin("run", *keys(HERE, masks, wrong, {"partition.clients": 2}))
        assert (ended.status, cause in ended.err) == (2, True)


def test_models_declare_what_they_read():
    readers = {name: needs for name in models.BUILT_IN if (needs := models.input_needs(name)).tokens}
    assert {name: (needs.default_length, needs.default_task) for name, needs in readers.items()} == {
        "transformer": (48, None),
        "lstm": (None, "next-token"),
    }
    assert models.input_needs("net.py:net") == models.input_needs(lambda shape, classes: None) == models.InputNeeds()
