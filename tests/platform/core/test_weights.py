"""Choosing tensors by name, their means, and the copies that a method's code gets."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn

from fedkin import InputError, Weights, mix
from fedkin.core import lending
from fedkin.inspection.architecture import Architecture


def network(shape, classes):
    body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(4, classes)))


@pytest.fixture
def weights():
    return Architecture("net", network, torch.arange(12.0).view(4, 3), 2, 0).initial


@pytest.mark.parametrize(
    ("names", "parameters"),
    [
        (["head"], {"head.weight", "head.bias"}),
        ("head", {"head.weight", "head.bias"}),
        (["head.bias"], {"head.bias"}),
        (["body.1"], {"body.1.weight", "body.1.bias"}),
        (["type:norm"], {"body.1.weight", "body.1.bias"}),
        (["body.0"], {"body.0.weight", "body.0.bias", "body.1.weight", "body.1.bias"}),
        (["*.bias"], {"body.0.bias", "body.1.bias", "head.bias"}),
    ],
)
def test_a_name_is_of_a_tensor_a_layer_or_a_module(weights, names, parameters):
    assert set(weights.only(names).parameters()) == parameters
    assert set(weights.without(names)) == set(weights) - set(weights.only(names))


@pytest.mark.parametrize(
    "choose",
    [
        lambda weights: weights.only(["haed"]),
        lambda weights: weights.without(["head", "fc*"]),
        lambda weights: weights.head("hea"),
        lambda weights: weights.typed("Batchnorm"),
        lambda weights: weights.first(3),
        lambda weights: Weights({"count": torch.ones(1)}).only(["counts"]),
    ],
)
def test_a_name_that_matches_nothing_is_an_error(weights, choose):
    with pytest.raises(InputError):
        choose(weights)


def test_a_true_name_may_choose_nothing(weights):
    assert not weights.body().only(["head"])
    assert not weights.typed("Conv*")


def test_only_a_models_whole_buffers_take_the_maximum(weights):
    counter = "body.1.num_batches_tracked"
    models = [
        weights | Weights({counter: torch.tensor(count), "rows": torch.tensor(2**40 + count)}) for count in (1, 4)
    ]
    mean = mix(models, [1, 1])
    assert (mean[counter].item(), mean["rows"].item()) == (4, 2**40 + 2.5)


def test_a_sum_in_half_precision_does_not_overflow():
    assert mix([Weights({"value": torch.tensor(100.0).half()})] * 2, [600, 600])["value"] == 100


def test_lent_weights_act_as_a_deep_copy(weights):
    before = copy.deepcopy(weights)
    lent = lending.lend(weights)
    (lending.lend(weights) | lent.head())["head.bias"].fill_(7)
    untouched = copy.deepcopy(lent.body())
    lent.body().map(torch.Tensor.zero_)
    (lent * 1)["body.1.running_var"].fill_(7)
    taken = lending.take_back(lent)
    lent["head.bias"].fill_(8)

    torch.testing.assert_close(dict(weights), dict(before))
    torch.testing.assert_close(dict(untouched), dict(before.body()))
    assert (taken["head.bias"].tolist(), taken.body().norm()) == ([7, 7], 0)
    assert taken["body.1.running_var"] is weights["body.1.running_var"]
    assert pickle.loads(pickle.dumps(lent))["head.bias"].tolist() == [8, 8]


def test_weights_that_were_only_read_are_taken_back_as_they_were(weights):
    lent = lending.lend(weights)
    assert lent["head.bias"] is not weights["head.bias"]
    assert lending.take_back(lent) is weights
