"""The hand-written operations against torch's."""

import os
import shutil
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from fedkin.engine.compile import rules
from fedkin.engine.kernels import masks, native, patches, skinny_product, spectral, winograd
from helpers import TINY, fedkin, keys
from zoo import ZOO, assert_engines_agree, seq, wide


@settings(max_examples=12)
@given(st.integers(1, 21), st.integers(1, 5), st.integers(1, 2), st.integers(0, 2), st.booleans(), st.booleans())
@pytest.mark.full
def test_pooled_convolutions(channels, size, stride, padding, overlapping, bias):
    def build():
        pool = nn.MaxPool2d(3, 2, ceil_mode=True) if overlapping else nn.MaxPool2d(2)
        middle = nn.Conv2d(channels, 3, (size, 3), stride, (padding, 1), bias=bias)
        return seq(nn.Conv2d(1, channels, 3), nn.MaxPool2d(2), nn.Tanh(), middle, nn.ReLU(), pool)

    assert_engines_agree((1, 22, 18), build, (7, 3))


@settings(max_examples=10)
@given(st.sampled_from([3, 9, 32, 50]), st.sampled_from([(2, 2), (1, 3), (3, 2), (4, 4)]), st.integers(1, 9))
def test_the_fused_forward_pass_has_torchs_values_and_nans(outputs, window, clients):
    torch.manual_seed(0)
    x, weight = rules.to_maps(torch.randn(clients, 2, 11, 11, 14)), torch.randn(clients, outputs, 11, 3, 3)
    x[0, 0, 4, 5] = torch.nan
    given = rules.StackStep([2] * clients, 2), x, weight, torch.randn(clients, outputs), [1, 1], [1, 0], [1, 1], 1
    expected = nn.functional.max_pool2d(rules.convolution(torch.conv2d, 3)(*given), window)
    found = rules.pooled_convolution(*given, pool=(window, [], [0], [1], False), shape=expected.shape[2:])
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-4, atol=1e-4)


@settings(max_examples=40)
@given(
    *[st.tuples(st.integers(*limits), st.integers(*limits)) for limits in ((1, 9), (1, 6), (0, 4))], st.integers(1, 3)
)
def test_spectral_convolutions_have_torchs_values_and_gradients(sides, window, padding, clients):
    sides = [max(side, size - 2 * pad) for side, size, pad in zip(sides, window, padding)]
    torch.manual_seed(0)
    given = (
        rules.to_maps(torch.randn(clients, 3, 2, *sides)),
        torch.randn(clients, 5, 2, *window),
        torch.randn(clients, 5),
    )
    with mock.patch.dict(os.environ, FEDKIN_CC=""):  # every size would be compiled anew
        assert_as_conv2d(lambda *own: spectral.convolution(*own, padding), given, 1, padding)


def assert_as_conv2d(convolve, given, *options):
    x, weight, bias = given = [part.requires_grad_() for part in given]
    expected = F.conv2d(x, weight.flatten(0, 1), bias.flatten(), *options, groups=len(weight))
    slope = torch.randn_like(expected)
    both = [(y, *torch.autograd.grad(y, given, slope)) for y in (convolve(*given), expected)]
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-4)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
@given(pairs(3, 9), pairs(0, 2), st.sampled_from([2, 4]), st.integers(1, 2))
def test_minimal_filtering_has_torchs_values_and_gradients(sides, padding, side, clients):
    torch.manual_seed(0)
    x, weight = rules.to_maps(torch.randn(clients, 2, 16, *sides)), torch.randn(clients, 32, 16, 3, 3)
    given = x, weight, torch.randn(clients, 32)
    assert_as_conv2d(lambda *own: winograd.convolution(*own, padding, side), given, 1, padding)


@given(pairs(5, 8), pairs(1, 3), pairs(1, 3), pairs(0, 2), pairs(1, 2))
def test_a_product_of_patches_has_torchs_values_and_gradients(sides, window, stride, padding, dilation):
    torch.manual_seed(0)
    given = torch.randn(2, 3, *sides), torch.randn(1, 4, 3, *window), torch.randn(1, 4)
    options = stride, padding, dilation
    assert_as_conv2d(lambda *own: patches.convolution(*own, *options), given, *options)


@given(st.integers(0, 700), st.sampled_from([0.0, 0.1, 0.9, 1.0]), st.integers(0, 2), st.integers(1, 7))
def test_a_mask_is_torchs_and_leaves_the_generator_as_torch_does(drawn, keep, axis, length):
    found = []
    for fill in (masks.fill, masks._in_torch):
        generator, mask = torch.Generator().manual_seed(3), torch.empty(9, 70, 7).transpose(0, 1)
        torch.rand(drawn, generator=generator)
        fill(mask, keep, generator, axis, length)
        found.append((mask, torch.rand(700, generator=generator)))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("hidden", [torch.rand(2, 1, 1, 3, 19) < 0.7, torch.zeros(2, 3, 1, dtype=torch.bool), None])
def test_attention_has_torchs_values_and_gradients_even_where_nothing_may_be_seen(hidden):
    torch.manual_seed(0)
    shapes = (2, 3, 4, 2, 5), (2, 19, 4, 2, 5), (2, 19, 4, 2, 33)
    given = [(3 * torch.randn(shape)).movedim(1, 3).requires_grad_() for shape in shapes]
    found = rules.attention(rules.StackStep([4, 4], 4), *given, hidden, 0.0, False, None, False, row_axis=None)
    mask = hidden if hidden is None else hidden.view(2, 1, 1, *hidden.shape[-2:])
    expected, slope = F.scaled_dot_product_attention(*given, mask), torch.randn_like(found)
    both = [(y, *torch.autograd.grad(y, given, slope)) for y in (found, expected)]
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-4)


def test_only_large_plain_convolutions_are_spectral():
    def pays(rows=128, inputs=64, window=5, stride=1, dilation=1, groups=1):
        x, weight = torch.empty(rows, inputs * groups, 14, 14), torch.empty(1, 128, inputs, window, window)
        return spectral.pays(x, weight, [stride], [window // 2], [dilation], groups)

    assert pays() == bool(shutil.which("cc"))
    others = {"rows": 4, "inputs": 60, "window": 1, "stride": 2, "dilation": 2, "groups": 2}
    assert [name for name, value in others.items() if pays(**{name: value})] == []


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler", ""])
@pytest.mark.full
def test_kernels_are_used_with_a_compiler_and_not_missed_without(compiler, monkeypatch):
    found, kernel = {}, native.kernel
    monkeypatch.setenv("FEDKIN_CC", compiler)
    monkeypatch.setattr(
        native, "kernel", lambda name, *a, **k: found.update({name: kernel(name, *a, **k)}) or found[name]
    )
    assert_engines_agree(*ZOO["strided, padded"])
    assert_engines_agree((100,), wide, [10, 7, 3] * 10)
    assert_engines_agree(*ZOO["large dense"], train={"batch": 10})
    monkeypatch.setattr(masks, "FEW_ELEMENTS", 0)
    for name in ("transformer", "clamped batch norm", "lstm", "minimal filtering"):
        assert_engines_agree(*ZOO[name])
    monkeypatch.setattr(spectral, "MIN_GAIN", 0)
    assert_engines_agree((16, 5, 7), lambda: seq(nn.Conv2d(16, 64, (3, 5), padding=(1, 2)), nn.Tanh()), (9, 4))
    every = {"conv_pool_forward", "conv_pool_backward", "low_rank", "dots", "accumulate", "products", "chain"}
    every |= {"layer_norm", "attention", "masks", "batch_norm", "recurrence", "winograd"}
    assert {name for name, built in found.items() if built} == (every if shutil.which(compiler) else set())


def test_kernels_check_types_and_strides():
    x, weight = torch.zeros(1, 4, 16), torch.zeros(1, 16, 16)
    sizes = {"ROWS": 4, "K": 16, "N": 16, "TILE": 4}
    assert native.kernel("dots", [x, weight.double()], **sizes) is None
    if not (kernel := native.kernel("dots", [x, weight], **sizes)):
        pytest.skip("no C compiler")
    for wrong in (weight.mT, weight.double()):
        with pytest.raises(TypeError, match="A kernel was given"):
            kernel(torch.zeros(1, 4, 16), x, wrong, 1)


@pytest.mark.parametrize(
    ("compiler", "why"), [("", "is empty"), ("no-cc", "named no-cc"), ("false", "could not build")]
)
@pytest.mark.full
def test_it_says_once_why_kernels_are_off(compiler, why, monkeypatch):
    monkeypatch.setenv("FEDKIN_CC", compiler)
    settings = {"model": "lenet", "sweep.method": ["fedavg", "local"], "train.rounds": 1}
    said = fedkin("run", *keys({"cluster.backend": "inprocess", "tracking.enabled": False}, TINY, settings)).err
    assert [why in line for line in said.splitlines() if "kernels are off" in line] == [True]


def test_a_small_update_from_many_rows_is_not_lost_in_rounding():
    weight, x, delta = torch.ones(1, 4, 3), torch.ones(1, 2000, 3), torch.full((1, 2000, 4), 1e-8)
    skinny_product.descend(weight, x, delta, 1.0, 1.0)
    assert (1 - weight).flatten().tolist() == pytest.approx([2e-5] * 12, rel=0.01)


def test_a_kernel_is_built_once_for_all_processes_and_again_if_damaged(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("no C compiler")

    def builds(folder):
        monkeypatch.setenv("FEDKIN_KERNELS", str(folder))
        with mock.patch.object(native.subprocess, "run", wraps=native.subprocess.run) as called:
            assert native._compiled.__wrapped__("cc", "formula", ("FORMULA", "X(0)"))
        return sum("-o" in call.args[0] for call in called.call_args_list)

    assert builds(tmp_path / "kept") == 1
    damaged = shutil.copytree(tmp_path / "kept", tmp_path / "damaged")
    next(damaged.glob("*.so")).write_bytes(b"half")
    (tmp_path / "file").touch()
    assert list(map(builds, [tmp_path / "kept", damaged, damaged, tmp_path / "file/below"])) == [0, 1, 0, 1]
