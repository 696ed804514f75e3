"""DP-SGD in stacks, against plain PyTorch a row at a time."""

import numpy as np
import pytest
import torch
from torch import nn

from apart import ON_STAND_IN, STAND_IN, on_stand_in
from fedkin.engine.kernels import native, normals
from fedkin.engine.requests import DpSgdSettings
from fedkin.engine.runner import Engine, JobFailure
from fedkin.engine.stacked.private import clipping
from helpers import NARROW, TINY, run, vector
from zoo import FLAT, IMAGE, RAGGED, SHARE, WAYS, ZOO, answers, assert_near, requests, seq, workspace

PRIVATE = DpSgdSettings(clip=0.7, noise=0.05)
"""It clips only some rows, and its noise is too weak to hide a wrong gradient."""
MODELS = ["dense", "used twice", "unused layer", "strided, padded", "layer norm", "group norm", "frozen start"]


def assert_stacks_agree(shape, build, device="cpu", train=None, spoil=lambda _: None, **options):
    engines = [Engine(workspace(shape, build, engine, device, **train or {})) for engine in ("eager", "stacked")]
    for engine in engines:
        spoil(engine.space.inputs.stored)
    asked = [requests(engine.space, RAGGED, private=PRIVATE, **options) for engine in engines]
    for request, expected, found in zip(asked[0], *map(answers, engines, asked), strict=True):
        assert found.finite and found.terms == pytest.approx(expected.terms, rel=SHARE, nan_ok=True)
        assert_near(*(x.vector() for x in (found.weights, expected.weights, request.carry[0])), SHARE)
    assert (engines[1].used, engines[1].notices) == ({"stacked"}, [])


@pytest.mark.parametrize("name", MODELS)
def test_architectures(name):
    assert_stacks_agree(*ZOO[name])


@pytest.mark.parametrize("way", ["momentum, decay", "adamw", "proximal", "frozen body", "augmented", "full batch"])
def test_ways_of_training(way):
    assert_stacks_agree(IMAGE, lambda: seq(nn.Conv2d(2, 3, 3), nn.Tanh()), **WAYS[way])


def with_overflowing_rows(stored):
    stored[::4] = torch.nan


def test_a_row_that_is_not_finite_adds_nothing():
    assert_stacks_agree(*ZOO["dense"], spoil=with_overflowing_rows)


@pytest.mark.full
@pytest.mark.parametrize("name", ["used twice", "dropout", "transformer", "lstm"])
@on_stand_in
def test_on_a_device_with_dropout_too(name):
    spoil = with_overflowing_rows if name == "used twice" else lambda _: None
    assert_stacks_agree(*ZOO[name], device=STAND_IN, spoil=spoil)


@pytest.mark.full
@on_stand_in
def test_on_a_device_each_step_and_client_has_noise_of_its_own_and_of_the_right_size():
    """The clip is so small beside the noise that an update is noise alone."""
    space = workspace(FLAT, lambda: seq(nn.Linear(6, 2000)), "stacked", STAND_IN, lr=1.0)
    asked = requests(space, [20, 20], private=DpSgdSettings(clip=1e-6, noise=1e4))
    start = asked[0].carry[0].vector()
    changes = torch.stack([answer.weights.vector() - start for answer in answers(Engine(space), asked)])
    assert changes.std(1).tolist() == pytest.approx([8**0.5 * 1e-2 / 5] * 2, rel=0.03)  # 8 steps of 5 rows
    assert abs(torch.corrcoef(changes)[0, 1]) < 0.03


@pytest.mark.full
@on_stand_in
def test_a_private_run_on_a_device_is_the_cpus_apart_from_its_noise():
    settings = TINY | NARROW | {"method": "ditto", "train.rounds": 2, "privacy.noise": 1e-4}
    expected, found = run(settings, {"train.engine": "eager"}, out="cpu"), run(settings, ON_STAND_IN, out="device")
    assert found.runs[0]["engine"] == "stacked"
    assert torch.allclose(vector(found), vector(expected), atol=1e-4)


def test_a_wrong_norm_is_found_before_any_private_row_is_used(monkeypatch):
    monkeypatch.setattr(clipping, "_squared_norms", lambda at_outputs, _: at_outputs.square().sum((1, 2)))
    engine = Engine(workspace(*ZOO["dense"], "auto"))
    answers(engine, requests(engine.space, RAGGED, private=PRIVATE))
    assert engine.used == {"eager"}


def test_people_with_several_rows_are_never_stacked():
    engine = Engine(workspace(*ZOO["dense"], "stacked"))
    with pytest.raises(JobFailure, match="a person has several rows"):
        answers(engine, requests(engine.space, [8], private=PRIVATE, people=np.arange(8) // 2))


@pytest.mark.skipif(not native.serves(), reason="needs a C compiler")
def test_the_kernel_draws_torchs_noise():
    assert normals._agrees_with_torch(native.kernel("normals", []))
    sizes = [300_001, 5, 16, 1, 1040]
    found = torch.ones(1, sum(sizes))
    normals.NormalStreams([torch.Generator().manual_seed(7)]).add_to(found.split(sizes, 1), torch.tensor([0.5]))
    generator = torch.Generator().manual_seed(7)
    expected = torch.cat([torch.empty(size).normal_(1, 0.5, generator=generator) for size in sizes])
    assert torch.allclose(found[0], expected, rtol=0, atol=3e-6)


def test_without_a_compiler_the_noise_is_the_same(monkeypatch):
    monkeypatch.setenv("FEDKIN_CC", "")
    assert_stacks_agree(*ZOO["dense"])
