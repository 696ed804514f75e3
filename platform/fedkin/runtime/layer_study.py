"""PLayer-FL's study of a model's layers.

It measures each layer's sensitivity, the variance of its gradient and the trace of its Hessian, and
how alike the clients' representations are after it.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedkin.api.client import Client
from fedkin.api.predictor import Predictor
from fedkin.core import trees
from fedkin.core.layout import Layout
from fedkin.core.weights import Weights
from fedkin.engine.requests import Inspect
from fedkin.inspection.module_tools import tensors_of
from fedkin.inspection.sensitivity import sensitivity
from fedkin.tasks.task import Task

STUDY_ROWS = 64
HESSIAN_PROBES = 16
MEASURES = ("sensitivity", "gradient_variance", "hessian_trace")


async def study(task: Task, client: Client, predictor: Predictor) -> dict[str, Any]:
    """Measure each layer of one client's model.

    Returns:
        The name of the `model`, and a list with an entry for each layer under each of `MEASURES`
        and under `grams`. The measures are from one batch of the client's rows. The Gram matrices
        are from the pool's first rows, which all clients share.
    """
    rows = client.some(STUDY_ROWS, "study")
    function = partial(
        _measure, task, trees.on_cpu(predictor.weights), rows.labels, client.rng("hessian")
    )
    return await Inspect(predictor.weights, (rows, client.public[:STUDY_ROWS]), function)


def _measure(
    task: Task,
    weights: Weights,
    labels: Tensor,
    rng: np.random.Generator,
    module: nn.Module,
    x: Tensor,
    public_x: Tensor,
) -> dict[str, Any]:
    tensors = tensors_of(module)
    layers = weights.layout.layers
    keys = [key for layer in layers for key in layer.kernels]
    kernels = [tensors[key] for key in keys]
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
        loss = task.criterion(module(x), labels.to(x.device)).mean()
    gradients = torch.autograd.grad(loss, kernels, create_graph=True, materialize_grads=True)
    traces = dict(zip(keys, _hessian_traces(kernels, gradients, rng)))
    on_cpu = {key: gradient.detach().cpu() for key, gradient in zip(keys, gradients)}
    gradient = Weights(on_cpu, weights.layout)
    return {
        "model": weights.layout.model,
        "sensitivity": sensitivity(weights, gradient).tolist(),
        "gradient_variance": [
            float(gradient.of([layer]).vector().var(correction=0)) for layer in layers
        ],
        "hessian_trace": [sum(traces[key] for key in layer.kernels) for layer in layers],
        "grams": _grams(module, weights.layout, public_x),
    }


def _hessian_traces(
    kernels: Sequence[Tensor], gradients: Sequence[Tensor], rng: np.random.Generator
) -> list[float]:
    """Return Hutchinson's estimate of the trace of each tensor's block of the Hessian."""
    traces = [0.0] * len(kernels)
    for _ in range(HESSIAN_PROBES):
        signs = [
            torch.from_numpy(rng.choice([-1.0, 1.0], tuple(kernel.shape))).to(kernel)
            for kernel in kernels
        ]
        slopes = [(gradient * sign).sum() for gradient, sign in zip(gradients, signs)]
        curvatures = torch.autograd.grad(
            torch.stack(slopes).sum(), kernels, retain_graph=True, materialize_grads=True
        )
        for position, (curvature, sign) in enumerate(zip(curvatures, signs)):
            traces[position] += float((curvature * sign).sum()) / HESSIAN_PROBES
    return traces


def _grams(module: nn.Module, layout: Layout, x: Tensor) -> list[Tensor | None]:
    """Return each layer's centred Gram matrix of unit norm, [rows, rows], where it has one.

    The inner product of two such matrices is their linear CKA.
    """
    grams: dict[str, Tensor] = {}

    def record(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, tuple):
            output = output[0]
        if len(output) == len(x):
            features = output.flatten(1).double()
            features = features - features.mean(0)
            gram = features @ features.T
            grams[name] = (gram / gram.norm().clamp_min(1e-300)).cpu()

    modules = dict(module.named_modules())
    names = [layer.name for layer in layout.layers if layer.name in modules]
    hooks = [modules[name].register_forward_hook(partial(record, name)) for name in names]
    try:
        if len(x) > 1:
            with torch.no_grad():
                module(x)
    finally:
        for hook in hooks:
            hook.remove()
    return [grams.get(layer.name) for layer in layout.layers]


def summarise(
    round: int, studies: list[dict[str, Any]], layouts: Mapping[str, Layout]
) -> list[dict[str, Any]]:
    """Return a row of figures for each layer of each model.

    Args:
        round: The number of the round.
        studies: What `study` has returned for each client.
        layouts: The layout of each model, by name.

    Returns:
        Rows with the mean of each measure over the clients, and the mean CKA over pairs of them.
    """
    rows = []
    for model in dict.fromkeys(result["model"] for result in studies):
        results = [result for result in studies if result["model"] == model]
        for position, layer in enumerate(layouts[model].layers):
            row: dict[str, Any] = {
                "round": round,
                "model": model,
                "layer": position + 1,
                "name": layer.name,
            }
            for name in MEASURES:
                row[name] = float(np.mean([result[name][position] for result in results]))
            row["cka"] = _mean_cka([result["grams"][position] for result in results])
            rows.append(row)
    return rows


def _mean_cka(grams: Sequence[Tensor | None]) -> float | None:
    """Return the mean inner product over all pairs of Gram matrices, if there is any pair."""
    present = [gram for gram in grams if gram is not None]
    if len(present) < 2:
        return None
    stacked = torch.stack(present)
    over_ordered_pairs = float(stacked.sum(0).square().sum() - stacked.square().sum())
    return over_ordered_pairs / (len(present) * (len(present) - 1))
