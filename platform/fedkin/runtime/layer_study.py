"""PLayer-FL's study of layers: sensitivity, gradient variance, Hessian trace and clients' representations."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedkin.api.client import Client
from fedkin.api.predictor import Predictor
from fedkin.core.layout import Layout
from fedkin.core.weights import Weights
from fedkin.engine.requests import Inspect
from fedkin.inspection.handling import tensors_of
from fedkin.inspection.sensitivity import sensitivity
from fedkin.tasks.task import Task

STUDY_ROWS, HESSIAN_PROBES = 64, 16
MEASURES = ("sensitivity", "gradient_variance", "hessian_trace")


async def study(task: Task, client: Client, predictor: Predictor) -> dict[str, Any]:
    """One client's measures of each layer of its model, on one batch of its rows and on the pool's first rows."""
    rows, weights = client.some(STUDY_ROWS, "study"), predictor.weights
    function = partial(_measure, task, weights, rows.labels, client.rng("hessian"))
    return await Inspect(weights, (rows, client.public[:STUDY_ROWS]), function)


def _measure(
    task: Task,
    weights: Weights,
    labels: Tensor,
    rng: np.random.Generator,
    module: nn.Module,
    x: Tensor,
    probe: Tensor,
) -> dict[str, Any]:
    tensors, layers = tensors_of(module), weights.layout.layers
    keys = [key for layer in layers for key in layer.kernels]
    leaves = [tensors[key] for key in keys]
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
        loss = task.criterion(module(x), labels.to(x.device)).mean()
    slopes = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
    traces = dict.fromkeys(keys, 0.0)
    for _ in range(HESSIAN_PROBES):  # Hutchinson's estimate
        signs = [
            torch.from_numpy(rng.choice([-1.0, 1.0], tuple(leaf.shape))).to(leaf) for leaf in leaves
        ]
        along = torch.stack([(slope * sign).sum() for slope, sign in zip(slopes, signs)]).sum()
        curvatures = torch.autograd.grad(along, leaves, retain_graph=True, materialize_grads=True)
        for key, curvature, sign in zip(keys, curvatures, signs):
            traces[key] += float((curvature * sign).sum()) / HESSIAN_PROBES
    gradient = Weights(
        {key: slope.detach().cpu() for key, slope in zip(keys, slopes)}, weights.layout
    )
    return {
        "model": weights.layout.model,
        "sensitivity": sensitivity(weights, gradient).tolist(),
        "gradient_variance": [
            float(gradient.of([layer]).vector().var(correction=0)) for layer in layers
        ],
        "hessian_trace": [sum(traces[key] for key in layer.kernels) for layer in layers],
        "grams": _grams(module, weights.layout, probe),
    }


def _grams(module: nn.Module, layout: Layout, probe: Tensor) -> list[Tensor | None]:
    """Each layer's centred Gram matrix of unit norm. The inner product of two such is their linear CKA."""
    found: dict[str, Tensor] = {}

    def record(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if len(output) == len(probe):
            features = output.flatten(1).double()
            features = features - features.mean(0)
            gram = features @ features.T
            found[name] = (gram / gram.norm().clamp_min(1e-300)).cpu()

    modules = dict(module.named_modules())
    named = [layer.name for layer in layout.layers if layer.name in modules]
    hooks = [modules[name].register_forward_hook(partial(record, name)) for name in named]
    try:
        if len(probe) > 1:
            with torch.no_grad():
                module(probe)
    finally:
        for hook in hooks:
            hook.remove()
    return [found.get(layer.name) for layer in layout.layers]


def summarise(
    round: int, studies: list[dict[str, Any]], layouts: Mapping[str, Layout]
) -> list[dict[str, Any]]:
    """A row for each model and layer: means over the clients, and the mean CKA over pairs of them."""
    rows = []
    for model in dict.fromkeys(found["model"] for found in studies):
        mine = [found for found in studies if found["model"] == model]
        for place, layer in enumerate(layouts[model].layers):
            grams = [gram for found in mine if (gram := found["grams"][place]) is not None]
            cka = None
            if len(grams) > 1:
                stacked = torch.stack(grams)
                cka = float(stacked.sum(0).square().sum() - stacked.square().sum()) / (
                    len(grams) * (len(grams) - 1)
                )
            means = {
                name: float(np.mean([found[name][place] for found in mine])) for name in MEASURES
            }
            rows.append(
                {
                    "round": round,
                    "model": model,
                    "layer": place + 1,
                    "name": layer.name,
                    **means,
                    "cka": cka,
                }
            )
    return rows
