"""Saves an export of a pretrained model as an adapter for peft, with its tokenizer or processor."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedkin.exports.export import Export
from fedkin.hub import backbone
from fedkin.hub import base as hub
from fedkin.hub.libraries import require
from fedkin.models.pretrained import RESIDUAL, A, Adapted, B, FullyTrained, SharedBody, targets_of

FOLDER = "adapter"
PEFT_TASKS = {"text": "SEQ_CLS", "image": None, "next-token": "CAUSAL_LM"}


def why_none(export: Export) -> str | None:
    """Return why peft could not give an export's logits, or None if it can."""
    model, *others = export.fitted_models
    if others or not isinstance(model, Adapted):
        return "it is made of several models, or has a rule of its own"
    if isinstance(model.body, FullyTrained):
        return "the whole model was trained"
    if model.gate is not None:
        return "it mixes two adapters"
    return None


def files_of(export: Export) -> dict[str, bytes]:
    """Return the files of `adapter/` by path. There are none unless a model is pretrained."""
    pretrained = [
        part
        for model in export.fitted_models
        if isinstance(model, nn.Module)
        for part in model.modules()
        if isinstance(part, Adapted)
    ]
    if not pretrained:
        return {}
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad(), torch.random.fork_rng([]):
        folder = Path(scratch)
        _save_preprocessor(pretrained[0].body, folder)
        if not why_none(export):
            _save_adapter(pretrained[0], export.task.classes, folder)
        return {
            f"{FOLDER}/{path.name}": path.read_bytes()
            for path in sorted(folder.iterdir())
            if path.suffix != ".md"
        }


def _save_preprocessor(body: SharedBody, folder: Path) -> None:
    if body.reads == "image":
        hub.image_processor(body.base).processor.save_pretrained(folder)
    else:
        hub.tokenizer(body.base).save_pretrained(folder)
    if not any(folder.iterdir()):  # timm's processor is made from the model's config
        body.base.load("AutoConfig").save_pretrained(folder)


def _factors(adapter: Any) -> tuple[Tensor, Tensor]:
    """Return LoRA's A [rank, inputs, ...] and B [outputs, rank, ...]. A residual adds rank."""
    a = adapter[A].weight
    b = adapter[B].weight
    if RESIDUAL not in adapter:
        return a, b
    identity = torch.eye(len(b)).view(len(b), len(b), *b.shape[2:])
    return torch.cat([a, adapter[RESIDUAL].weight]), torch.cat([b, identity], 1)


def _save_adapter(module: Adapted, classes: int, folder: Path) -> None:
    peft = require("peft")
    base = module.body.base
    reads = module.body.reads
    network, _ = backbone.load_network(base, reads, classes)
    factors = {name: _factors(module.get_submodule(name)) for name in module.targets}
    # A head alone is saved with an adapter of zeros on one layer.
    targets = module.targets or targets_of(backbone.backbone(base, reads))[:1]
    rank = max((len(a) for a, _ in factors.values()), default=1)
    for name in module.head_names:
        network.get_submodule(name).load_state_dict(module.get_submodule(name).state_dict())
    config = peft.LoraConfig(
        task_type=PEFT_TASKS[reads],
        r=rank,
        lora_alpha=module.scale * rank,
        target_modules=targets,
        modules_to_save=module.head_names or None,
        fan_in_fan_out=backbone.is_transposed_dense(network.get_submodule(targets[0])),
    )
    revision = None if base.is_folder else base.revision
    adapted = peft.get_peft_model(network, config, revision=revision)
    for name, (a, b) in factors.items():
        layer = network.get_submodule(name)
        layer.lora_A["default"].weight[: len(a)] = a
        layer.lora_B["default"].weight[:, : len(a)] = b
    adapted.save_pretrained(folder, save_embedding_layers=False)
