"""Each condition's own formula, against values that were not computed by it."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from fedkin import Batch, Weights
from fedkin.aggregation import compression, faults, robust_rules
from fedkin.aggregation.origins import UpdateOrigins
from fedkin.aggregation.uplink import Uplink
from fedkin.core.conditions import Aggregate, Compress, Faulty
from fedkin.engine.dp_sgd import gradients as private
from fedkin.privacy import accounting, clipping

POINTS = torch.tensor([[0.0, 0], [1, 0], [0, 2], [4, 3], [5, 1], [40, -30]])
MLP = [156_800, 200, 40_000, 200, 2000, 10]


def random():
    return np.random.default_rng(0)


def rule(name, before="none"):
    return robust_rules.apply(Aggregate(name, 1 / 6, before), POINTS, None, random())


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (lambda: rule("median"), [2.5, 0.5]),
        (lambda: rule("trimmed"), [2.5, 0.75]),
        (lambda: rule("krum"), [1, 0]),
        (lambda: rule("multi-krum"), [2, 1.2]),
        (lambda: rule("trimmed", "nnm"), [2, 1.2]),
        (lambda: robust_rules.geometric_median(POINTS, 0.1), [1.11747, 0.26456]),
        (lambda: robust_rules.clipped(POINTS, 5, torch.zeros(2)), [2.31715, 0.49676]),
        (lambda: faults.forged(Faulty("alie"), POINTS[:5], 1, random())[0], [5.51781, 3.15576]),
        (lambda: faults.forged(Faulty("ipm"), POINTS[:5], 1, random())[0], [-4, -2.4]),
        (lambda: faults.forged(Faulty("sign-flip"), POINTS[:5], 1, random())[0], [-2, -1.2]),
    ],
)
def test_rules_and_faults_give_byzfls_values(found, expected):
    assert found().tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("noise", "event", "delta", "expected"),
    [
        (1.3, (0.0025, 6000), 1e-5, 0.64011),
        (1.0, (0.001, 30000), 1e-7, 1.09820),
        (0.7, (0.01, 120), 1e-5, 2.46124),
        (0.7, (1, 2), 1e-5, 10.12249),
        (1.5, (0.04, 2250), 1e-5, 6.76879),
    ],
)
def test_epsilon_is_the_published_one(noise, event, delta, expected):
    assert expected - 1e-3 <= accounting.epsilon(noise, event, delta) <= expected + 5e-3


def test_the_noise_is_the_least_that_serves_every_client():
    events = [(0.5, 4), (0.05, 900), (0.04, 100)]
    noise = accounting.noise_for(2, events, 1e-5)
    assert max(accounting.epsilon(noise, event, 1e-5) for event in events) <= 2
    assert accounting.largest(0.98 * noise, events, 1e-5) > 2


def test_an_adaptive_clip_takes_its_share_of_the_noise():
    assert clipping.split_noise(1, 100) == pytest.approx((1.00504, 5), abs=1e-5)
    noise, deviation = clipping.split_noise(3, 10)
    assert noise**-2 + (2 * deviation) ** -2 == pytest.approx(3**-2)


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        (Compress("float16"), 398_420),
        (Compress("int8"), 199_234),
        (Compress("qsgd"), 101_165),
        (Compress("topk"), 15_944),
        (Compress("topk", 0.5), 24_902 + 4 * 99_605),
    ],
)
def test_bytes_are_those_encoded(settings, size):
    x = torch.randn(sum(MLP), generator=torch.Generator().manual_seed(0))
    arrived, found = compression.transmit(settings, x, MLP, random())
    bound = {"float16": 1e-6, "int8": 1e-3, "qsgd": math.sqrt(512) / 7, "topk": 1 - settings.fraction}[settings.kind]
    assert (found, (arrived - x).square().sum() <= bound * x.square().sum()) == (size, True)


@pytest.mark.parametrize("kind", ["int8", "qsgd"])
def test_random_rounding_has_no_bias(kind):
    x, draws = torch.tensor([0.0, 0.003, -0.31, 1.0, 0.0, 0.0]), random()
    mean = torch.stack([compression.transmit(Compress(kind), x, [4, 2], draws)[0] for _ in range(3000)]).mean(0)
    assert torch.allclose(mean, x, atol=3e-4 if kind == "int8" else 4e-3)


def test_what_top_k_has_sent_and_held_back_is_all_that_changed():
    start, unsent = Weights({"w": torch.full((20,), 9.0)}), {}
    changes = torch.randn(5, 20, generator=torch.Generator().manual_seed(0))
    (origins := UpdateOrigins([start], start)).record_training(start, None)
    uplink = Uplink(Compress("topk", 0.1), origins, random(), unsent)
    sent = [(uplink.transmit(start + Weights({"w": change}), None)[0] - start)["w"] for change in changes]
    assert [int(own.count_nonzero()) for own in sent] == [2] * 5
    assert torch.allclose(sum(sent) + next(iter(unsent.values())), changes.sum(0), atol=1e-5)


def test_an_uploads_start_follows_from_its_training_before_its_distance():
    model, control, other = (Weights({"w": torch.full((2,), x)}) for x in (1.0, 0.1, 5.0))
    origins, decayed = UpdateOrigins([model, control, other], model), model * 0.01
    origins.record_training(model, decayed)
    found = [origins.start_of(*upload) for upload in ((decayed, None), (control * 0.9, "control"), (decayed, 2))]
    assert [(start.position, start.is_fresh) for start in found] == [(0, True), (None, True), (2, False)]


def convolutional():
    layers = [nn.Conv2d(2, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.ReLU(), nn.Flatten(2), nn.Linear(9, 5), nn.LayerNorm(5)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(20, 3))


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("way", [private.by_layer, private.row_by_row])
def test_each_rows_gradient_and_their_clipped_sum_are_opacuss(way):
    import opacus

    torch.manual_seed(0)
    module, theirs, batch = convolutional(), convolutional(), Batch(torch.randn(6, 2, 6, 6), torch.arange(6) % 3)
    theirs.load_state_dict(module.state_dict())
    wanted = dict(module.named_parameters())
    found, _ = way(module, wanted, lambda b: nn.functional.cross_entropy(module(b.x), b.y, reduction="none"), batch)
    nn.functional.cross_entropy(opacus.GradSampleModule(theirs)(batch.x), batch.y).backward()
    for key, value in theirs.named_parameters():
        assert torch.allclose(private.multiplied_out(found)[key], value.grad_sample, atol=1e-5), key
    optimizer = torch.optim.SGD(theirs.parameters(), 1)
    opacus.optimizers.DPOptimizer(optimizer, noise_multiplier=0, max_grad_norm=4, expected_batch_size=1).pre_step()
    private.add_clipped(found, 4, sums := {key: torch.zeros_like(value) for key, value in wanted.items()})
    assert all(torch.allclose(sums[key], value.grad, atol=1e-4) for key, value in theirs.named_parameters())


def test_a_row_whose_gradient_is_not_finite_adds_nothing():
    slopes, sums = torch.tensor([[3.0], [math.nan]]), {"w": torch.zeros(1, 1), "b": torch.zeros(1)}
    private.add_clipped({"w": private.OuterProduct(slopes, torch.tensor([[4 / 3], [1.0]])), "b": slopes}, 1, sums)
    assert (sums["w"].item(), sums["b"].item()) == pytest.approx((0.8, 0.6))
