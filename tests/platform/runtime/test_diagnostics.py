"""Drift, forgetting and the layer study."""

import numpy as np
import pytest
import torch

from helpers import NARROW, TINY, run, served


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
