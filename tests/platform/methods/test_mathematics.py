"""Cases worked by hand."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.nn import functional as F

from fedkin import Batch, Predictor, Weights
from fedkin.core.weights import Layer, Layout
from fedkin.inspection.sensitivity import sensitivity
from fedkin.methods import _neighbours, _pool, cosmos, fedct, fedopt, fedprism, playerfl
from fedkin.methods.fedamp import FedAMP
from fedkin.methods.fedref import FedRef
from fedkin.methods.perfedavg import PerFedAvg
from helpers import NARROW, TINY, near, plan, run, served, state_of


def weights(*layers):
    names = [str(place) for place in range(len(layers))]
    layout = Layout("m", tuple(Layer(name, (name,), (name,)) for name in names), frozenset())
    return Weights({name: tensor(values, dtype=torch.float32) for name, values in zip(names, layers)}, layout)


def scalar(value):
    return weights([value])


def test_playerfl_sensitivity_and_cut():
    total = sensitivity(weights([1, 2], [0.5, -0.5], [2, 1]), weights([0.1, 0.05], [0.04, 0.04], [0.1, 0.2]))
    assert total.dtype == torch.float64
    assert total.tolist() == pytest.approx([0.01, 0.0104, 0.0504])
    assert playerfl.ratios_of(total) == pytest.approx([1.04, 4.846], abs=1e-3)
    assert [playerfl.first_jump(total, t) for t in (1.1, 1.03, 5)] == [2, 1, None]
    assert playerfl.first_jump(tensor([0, 1, 3.0]), 1.1) == 2


def test_fedref_reference_and_both_modes():
    reference, earlier = (FedRef.reference(list(map(scalar, history))) for history in ([4, 2, 1], [2, 1, 0]))
    assert [reference["0"].item(), earlier["0"].item()] == near([2.8333, 1.3333])
    methods = [FedRef("anchor"), FedRef(lambda_ref=0.1), FedRef(), FedRef(kappa=0.6)]
    steps = [method.correct(scalar(8), scalar(4), reference, earlier)["0"].item() for method in methods]
    assert steps == near([7.2361, 7.2361, 7.5, 6.5])


def test_fedref_corrects_more_as_the_cohort_shrinks():
    """Three of the four clients are absent, so κ is 0.2 + 0.5 · 0.75."""
    settings = TINY | NARROW | {"train.rounds": 5, "train.per_round": 1}
    found, expected = (served(settings, {"method": {"name": "fedref", "kappa": x}}) for x in (None, 0.575))
    assert found.record.rows[-1]["correction"] > 0
    torch.testing.assert_close(dict(found.state.history[0]), dict(expected.state.history[0]))


@pytest.mark.parametrize(
    ("method", "opens"),
    [
        (FedRef(), [True, True, True]),
        (FedRef(gate=True), [False, True, True]),
        (FedRef("trend", delta=0.0), [False, True, True]),
        (FedRef("trend", delta=0.5), [False, False, True]),
        (FedRef("anchor"), [True, True, True]),
    ],
)
def test_fedref_is_gated_only_on_request(method, opens):
    assert [method.gate_opens(rise) for rise in (-1, 0.1, 1)] == opens


def test_fedref_corrects_only_after_its_window():
    rows = served(TINY, NARROW, {"method": "fedref", "train.rounds": 5}).record.rows
    assert [row["correction"] > 0 for row in rows] == [row["gate_opened"] for row in rows] == [False] * 3 + [True] * 2
    assert rows[0]["cost_loss"] == pytest.approx(rows[0]["train_loss"])


def test_cosmos_radius_and_clusters():
    q = [tensor([[p, 1 - p]] * 5) for p in (0.9, 0.8, 0.2, 0.0)]
    d = cosmos.distances(q, q, 2).numpy()
    assert _neighbours.merge_heights(d).tolist() == near([0.1414, 0.2828, 0.8485])
    assert _neighbours.auto_radius(d) == near(0.2828)
    assert _neighbours.greedy_clusters(d, _neighbours.auto_radius(d)) == [0, 0, 1, 1]
    assert _neighbours.greedy_clusters(d, 0.2) == [0, 0, 1, 2]
    even = np.abs(np.subtract.outer(np.arange(6.0), np.arange(6.0))) / 5
    assert set(_neighbours.greedy_clusters(even, _neighbours.auto_radius(even))) == {0}


def test_cosmos_groups_a_timid_model_with_the_sure_one_that_it_agrees_with():
    votes = torch.eye(4)[tensor([[0, 1, 0, 1], [2, 3, 2, 3]])]
    q = [sure * vote + (1 - sure) / 4 for vote in votes for sure in (1.0, 0.1)]
    assert cosmos.distances(q, q, 4)[1].argsort()[1] == 3
    d = cosmos.distances(q, q, 4, cosmos.Cosmos().cosine).numpy()
    assert d[1].tolist() == near([0, 0, (4 / 3) ** 0.5, (4 / 3) ** 0.5])
    assert _neighbours.greedy_clusters(d, _neighbours.auto_radius(d)) == [0, 0, 1, 1]
    assert not cosmos.Cosmos(radius=0.2).cosine


@pytest.mark.parametrize(("shift", "moves"), [(0.5, True), (0.0, False)])
def test_cosmos_consistency_has_a_gradient_only_under_augmentation(shift, moves):
    model = nn.Linear(4, 3)
    ops = SimpleNamespace(forward=model, augment=lambda x: x + shift)
    _, consistency = cosmos.Cosmos().loss(Batch(torch.randn(6, 4), torch.full((6, 3), 1 / 3)), ops)
    (gradient,) = torch.autograd.grad(consistency.mean(), model.weight)
    assert bool(gradient.abs().max() > 1e-6) == moves


def test_cosmos_gives_no_weight_to_a_hard_label_of_a_class_that_the_client_lacks():
    own_logits = tensor([[5.0, 0, -30], [0, 5, -30], [5, 0, -30]])
    targets = cosmos.tilted(torch.eye(3), own_logits)
    torch.testing.assert_close(targets, tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 0]]), rtol=0, atol=1e-3)


def test_cosmos_under_row_privacy_takes_no_step_on_own_rows_while_it_distils():
    settings = TINY | NARROW | {"privacy": {"unit": "row", "noise": 0.5}, "split.public": 40}
    with_tilt, without = (run(settings, {"method": {"name": "cosmos", "tilt": x}}).runs[0] for x in (True, False))
    assert with_tilt["digest"] != without["digest"]
    assert with_tilt["own_passes"] == without["own_passes"]
    assert with_tilt["epsilon"] == without["epsilon"]


def test_the_pools_labels_change_nothing():
    x, y = np.random.default_rng(0).normal(size=(200, 5)), np.arange(200) % 3
    settings = {"method": "cosmos", "partition.clients": 4, "train.rounds": 2}
    pool, other = plan(settings, {"data.source": (x, y)}).specs[0].setup.population.pool, y.copy()
    other[pool] = (y[pool] + 1) % 3
    assert len({run(NARROW, settings, {"data.source": (x, labels)}).runs[0]["digest"] for labels in (y, other)}) == 1


def test_labels_on_the_wire():
    p = tensor([[0.3, 0.7], [0.5, 0.5]])
    assert _pool.encode(p, "hard").dtype == torch.uint8
    assert _pool.decode(_pool.encode(p, "hard"), 2).tolist() == [[0, 1], [1, 0]]
    assert _pool.decode(_pool.encode(torch.eye(300)[299:], "hard"), 300).argmax() == 299
    assert _pool.decode(_pool.encode(p, "float16"), 2).sum(1).tolist() == pytest.approx([1, 1], abs=1e-7)
    votes = [tensor([2, 1], dtype=torch.uint8), tensor([1, 0], dtype=torch.uint8), tensor([2, 2], dtype=torch.uint8)]
    assert fedct.majority(votes, 3)[0] == 2
    assert fedct.majority(votes[:2], 3)[1] == 0


def test_fedct_labels_only_rows_that_reach_its_quorum():
    """Of ten voters, ten, nine and eight agree."""
    votes = [tensor([1, 1, 1])] * 8 + [tensor([1, 1, 0]), tensor([1, 0, 0])]
    assert fedct.majority(votes, 2, 0.9).tolist() == [1, 1, 2]
    assert fedct.majority(votes, 2, 1).tolist() == [1, 2, 2]
    assert fedct.majority(votes, 256, 1).tolist() == [1, 256, 256]


def test_fedprism_mixture_means_assignment_and_routing():
    method = fedprism.FedPrism(clusters=2)
    state = fedprism.State(scalar(1), [scalar(2), scalar(4)], {}, None, {1: [0.75, 0.25], 2: [0.25, 0.75]})
    client = SimpleNamespace(state={"private": scalar(3)}, initial=None)
    message = method.message(state.shared, state.models, state.pi[1])
    assert method.backbone(client, message, 0.2)["0"].item() == near(2)
    after = method.aggregate(state, {1: scalar(5), 2: scalar(1)}, {1: 10, 2: 30})
    assert [model["0"].item() for model in (after.shared, *after.models)] == near([2, 3, 1.4])
    centroids = tensor([[c, (1 - c * c) ** 0.5] for c in (0.9, 0.7, 0.1)])
    assert method.assign({0: tensor([1.0, 0])}, 3 * centroids)[0] == near([0.8808, 0.1192, 0])
    routed = Predictor(scalar(0), scalar(0), 1.0).probabilities([tensor([[0.3, 0.7]]).log(), tensor([[2.0, 0]])])
    assert routed[0].tolist() == near([0.8116, 0.1884])
    assert fedprism.FedPrism(ablation="no-global").g_of(SimpleNamespace(state={})) == near(1 / 3)


def test_fedprisms_backbone_keeps_up_with_fedavg_on_iid_data():
    results = run(
        {"partition": {"kind": "iid", "clients": 8}, "train.eval_every": 0, "sweep.method": ["fedavg", "fedprism"]}
    )
    assert results.rounds("fedprism")["backbone_score"][-1].as_py() > results.find("fedavg")["accuracy"] - 0.03


@pytest.mark.parametrize(("variant", "expected"), [("fo", 0.55), ("hf", 0.595)])
def test_perfedavg_on_a_parabola(variant, expected):
    ops = SimpleNamespace(lr=0.5, grad=lambda w, batch: w, draw=lambda: None)
    assert PerFedAvg(variant, alpha=0.1).step(scalar(1), None, ops)["0"].item() == near(expected)


@pytest.mark.parametrize(
    ("optimizer", "m", "v", "theta"),
    [
        ("momentum", 2.9, 9, 3.9),
        ("adam", 1.1, 8.95, 1 + 0.011 / (8.95**0.5 + 1e-3)),
        ("yogi", 1.1, 8.96, 1 + 0.011 / (8.96**0.5 + 1e-3)),
        ("adagrad", 2, 13, 1 + 0.02 / (13**0.5 + 1e-3)),
    ],
)
def test_fedopt_steps(optimizer, m, v, theta):
    after = fedopt.FedOpt(optimizer).step(fedopt.State(scalar(1), scalar(1), scalar(9)), scalar(3))
    assert [after.m["0"].item(), after.v["0"].item(), after.shared["0"].item()] == pytest.approx([m, v, theta])


def test_fedamp_attention():
    near_share = 0.5 / (1 + np.exp(-2))  # squared distances 1, 4 and 9, so σ = 4
    assert FedAMP().attention(tensor([[0.0], [1], [3]]))[0].tolist() == near([0.5, near_share, 0.5 - near_share])
    assert FedAMP().attention(torch.ones(3, 2))[0].tolist() == [0.5, 0.25, 0.25]


FULL_BATCH = {"partition": {"kind": "iid", "clients": 2}, "split.test": 0, "train.batch": 1000, "train.lr": 0.5}


def plain_parts(server):
    """The model as a function of plain tensors, θ_0, and each client's rows."""
    model, population = server.setup.model_of(0), server.setup.population
    rows = [population.rows(client, "train") for client in (0, 1)]
    data = [(population.inputs.take(own.index), own.labels) for own in rows]
    return partial(torch.func.functional_call, model.copy()), dict(model.initial), data


def descended(w, loss):
    return {key: w[key] - 0.5 * slope for key, slope in torch.func.grad(loss)(w).items()}


def test_fedala_is_its_plain_loop():
    method = {"name": "fedala", "eta": 300, "fraction": 1}
    server = served(NARROW, FULL_BATCH, {"data.limit": 60, "method": method, "train.rounds": 2})
    net, initial, data = plain_parts(server)
    losses = [lambda w, x=x, y=y: F.cross_entropy(net(w, x), y) for x, y in data]
    first = [descended(initial, loss) for loss in losses]
    shared, second = {key: (first[0][key] + first[1][key]) / 2 for key in initial}, []
    for client, (own, loss) in enumerate(zip(first, losses)):

        def start(gate, own=own):
            return shared | {key: own[key] + gate[key] * (shared[key] - own[key]) for key in gate}

        gate = {key: torch.ones_like(own[key]) for key in ("5.weight", "5.bias")}
        for _ in range(10):  # by then the loss has settled
            slopes = torch.func.grad(lambda gate, loss=loss: loss(start(gate)))(gate)
            gate = {key: (gate[key] - 300 * slopes[key]).clamp(0, 1) for key in gate}
        assert gate["5.bias"].min() == 0 < gate["5.weight"].min() < 0.9
        torch.testing.assert_close(dict(state_of(server, client)["gate"]), gate, rtol=0, atol=1e-4)
        second.append(descended(start(gate), loss))
    torch.testing.assert_close(dict(server.state), {key: (second[0][key] + second[1][key]) / 2 for key in initial})


def test_comet_is_its_plain_loop():
    """The pool is as large as a client, so that every draw is all of it."""
    method = {"name": "comet", "lam": 30, "clusters": 1, "pretrain_epochs": 1, "soft_dtype": "float32"}
    server = served(NARROW, FULL_BATCH, {"data.limit": 90, "split.public": 30, "method": method, "train.rounds": 1})
    net, initial, data = plain_parts(server)
    pool = server.setup.population.inputs.take(server.setup.population.pool)
    losses = [lambda w, x=x, y=y: F.cross_entropy(net(w, x), y) for x, y in data]
    own = [descended(initial, loss) for loss in losses]
    centroid = sum(net(w, pool).softmax(1) for w in own) / 2
    for client, (w, loss) in enumerate(zip(own, losses)):
        held = descended(
            w, lambda w, loss=loss: loss(w) + 30 * (net(w, pool).softmax(1) - centroid).square().sum(1).mean()
        )
        assert (held["5.bias"] - descended(w, loss)["5.bias"]).norm() > 0.01
        torch.testing.assert_close(dict(state_of(server, client)["own"]), held)


def test_cosmos_distances_and_clusters_do_not_depend_on_their_blocks(monkeypatch):
    q = list(torch.randn(5, 7, 3, generator=torch.Generator().manual_seed(0)).softmax(2)) * 3
    monkeypatch.setattr(_neighbours, "BLOCK_BYTES", 400)
    d, points = _neighbours.distances(q, q, 3), torch.stack(q).flatten(1)
    assert torch.allclose(d, (points[:, None] - points).norm(dim=2) / 7**0.5, atol=1e-6) and d.equal(d.T)
    assert _neighbours.greedy_clusters(d.numpy(), 0) == [0, 1, 2, 3, 4] * 3
