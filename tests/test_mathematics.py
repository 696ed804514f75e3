"""Cases worked by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score
from torch import nn, tensor

from fedkin import Batch, Predictor, Weights, metrics, pick
from fedkin.architecture import Architecture
from fedkin.layer_study import sensitivity
from fedkin.methods import _neighbours, _pool, cosmos, fedct, fedopt, fedprism, playerfl
from fedkin.methods.fedamp import FedAMP
from fedkin.methods.fedref import FedRef
from fedkin.methods.perfedavg import PerFedAvg
from fedkin.task import Task, dice
from fedkin.weights import Layer, Layout
from helpers import NARROW, TINY, plan, run, served


def weights(*layers):
    names = [str(place) for place in range(len(layers))]
    layout = Layout("m", tuple(Layer(name, (name,), (name,)) for name in names), frozenset())
    return Weights({name: tensor(values, dtype=torch.float32) for name, values in zip(names, layers)}, layout)


def scalar(value):
    return weights([value])


def near(expected):
    return pytest.approx(expected, abs=1e-4)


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
    steps = [FedRef(mode).correct(scalar(8), scalar(4), reference, earlier)["0"].item() for mode in ("anchor", "trend")]
    assert steps == near([7.2361, 7.5])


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


def test_the_pools_labels_change_nothing():
    x, y = np.random.default_rng(0).normal(size=(200, 5)), np.arange(200) % 3
    settings = {"method": "cosmos", "partition.clients": 4, "train.rounds": 2}
    pool, other = plan(settings, {"data.source": (x, y)}).jobs[0].setup.population.pool, y.copy()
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


def test_layers_are_in_forward_order_with_their_normalisation():
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.norm = nn.Linear(4, 2), nn.BatchNorm1d(4)
            self.first, self.before = nn.Linear(3, 4), nn.LayerNorm(3)

        def forward(self, x):
            return self.last(self.norm(self.first(self.before(x))))

    first, last = Architecture("m", lambda *_: Backwards(), torch.zeros(2, 3), 2, 0).layout.layers
    assert (first.name, first.kernels, last.keys) == ("first", ("first.weight",), ("last.weight", "last.bias"))
    assert {"before.weight", "norm.bias", "norm.running_var"} < set(first.keys)


def test_macro_f1_is_scikit_learns():
    rng = np.random.default_rng(0)
    truth, p = rng.integers(0, 4, 50), torch.from_numpy(rng.dirichlet([1, 1, 1, 0.01, 1, 0.01], 50))
    tally, _ = Task("classification", 6).mark(p, torch.from_numpy(truth))
    assert tally.macro_f1 == pytest.approx(f1_score(truth, p.argmax(1), average="macro"))


def test_dice():
    truth, guess = np.array([[[1, 1], [0, 0]], [[0, 0], [0, 2]]]), np.array([[[1, 0], [0, 0]], [[0, 0], [0, 0]]])
    assert dice(guess, truth, 3) == pytest.approx(((2 / 3 + 1) / 2 + (1 + 0) / 2) / 2)


def test_focal_loss_with_class_weights():
    loss = Task("classification", 2, 2.0, (1.0, 3.0)).criterion(tensor([[0.2, 0.8]]).log(), tensor([1]))
    assert loss.item() == pytest.approx(3 * 0.2**2 * -np.log(0.8), rel=1e-5)


def test_forgetting_incentives_and_ranks():
    assert metrics.forgetting([0.5, 0.8, 0.7]) == pytest.approx({"zeta": -0.1, "zeta_plus": 0.1})
    assert metrics.real_forgetting(np.array([0.8, 0.2, np.nan]), np.array([0.7, 0.9, np.nan])) == pytest.approx(0.05)
    own, alone, shared = np.array([[0.9, 0.8, 0.5, np.nan], [0.5, 0.7, 0.5, np.nan], [0.6, 0.9, 0.1, np.nan]])
    assert (metrics.share_above(own, alone), metrics.share_above(own, alone, shared)) == (2 / 3, 1 / 3)
    assert metrics.worst_tenth(np.arange(11.0)) == 0.5
    ranks, statistic, p = metrics.mean_ranks(np.array([[3.0, 2, 1]] * 4))
    assert [*ranks, statistic, p] == near([1, 2, 3, 8, 0.0183])
    assert all(metrics.mean_ranks(x)[2] is None for x in (np.ones((4, 3)), np.eye(2), np.array([[1.0, 2, 3]])))


def test_drift_and_real_forgetting_of_a_run():
    settings = (TINY, NARROW, {"partition.clients": 1})
    before, after = (served(*settings, {"train.rounds": rounds}) for rounds in (2, 3))
    row = after.conclude().rounds[-1]
    assert [row["server_drift"], row["client_drift"]] == pytest.approx(
        [(after.state - before.state).norm()] * 2, rel=1e-4
    )
    rows = served(*settings, {"train.lr": 0.9, "train.rounds": 8}).conclude().rounds
    falls = [max(0, max(r["accuracy"] for r in rows[:i]) - rows[i]["accuracy"]) for i in range(1, 8)]
    assert [row["forgetting"] for row in rows[1:]] == pytest.approx(falls)
    assert max(falls) > 0


def test_layer_study_of_a_linear_model_has_its_closed_form():
    x = np.random.default_rng(0).normal(size=(100, 30)).astype(np.float32)
    linear = {"data.source": (x, np.arange(100) % 2), "model": {"name": "mlp", "widths": []}, "split.public": 20}
    server = served(linear, {"partition": {"kind": "iid", "clients": 2}, "train": {"rounds": 1, "layer_study": 1}})
    (found,), population = server.conclude().layers, server.setup.population
    traces, variances = [], []
    for rows in (population.rows(client, "train") for client in (0, 1)):
        inputs = population.inputs.take(rows.index)
        p = (inputs @ server.state["1.weight"].T + server.state["1.bias"]).softmax(1)
        traces.append(((p * (1 - p)).sum(1) * inputs.square().sum(1)).mean().item())
        variances.append(((p - torch.eye(2)[rows.labels]).T @ inputs / len(rows)).var(correction=0).item())
    assert found["hessian_trace"] == pytest.approx(np.mean(traces), rel=0.2)  # sixteen random probes
    assert found["gradient_variance"] == pytest.approx(np.mean(variances), rel=1e-4)
    assert found["cka"] == pytest.approx(1)
    alone = run(TINY, NARROW, {"method": "local", "train.layer_study": [1, 3]}).layers().to_pydict()
    assert alone["round"] == [1] * 3 + [3] * 3
    assert 0 < alone["cka"][-1] < alone["cka"][0] < 1


def test_picks_weights():
    chances = np.array([[1, 1e-12]] * 30)
    assert pick.em(chances, np.array([0.5, 0.5]), 10).tolist() == near([35 / 40, 5 / 40])
    shares = pick.Pick().shares({0: chances, 1: chances[:0]}, [0, 1])
    assert shares[1].tolist() == near([30.5 / 31, 0.5 / 31])


def test_no_row_has_a_say_in_the_blend_that_it_judges():
    rng = np.random.default_rng(0)
    chances = {client: rng.random((rows, 2, 2, 3)) for client, rows in enumerate((12, 1, 0))}
    before = pick.Pick().unseen_shares(chances, [0, 1, 2])
    chances[0][6] = [1, 1e-12, 1e-12]
    after = pick.Pick().unseen_shares(chances, [0, 1, 2])
    assert [own.shape for own in after.values()] == [(12, 3), (1, 3), (0, 3)]
    assert np.flatnonzero((before[0] == after[0]).all(1)).tolist() == [1, 6, 11]
