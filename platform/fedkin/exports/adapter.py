"""A predictor of a pretrained model as peft saves an adapter, beside the model's tokenizer or image processor."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedkin.exports.export import Export
from fedkin.hub import backbone
from fedkin.hub import base as hub
from fedkin.hub.libraries import require
from fedkin.models.pretrained import RESIDUAL, A, Adapted, B, FullyTrained, targets_of

FOLDER = "adapter"
TASKS = {"text": "SEQ_CLS", "image": None, "next-token": "CAUSAL_LM"}


def why_none(export: Export) -> str | None:
    """Why peft could not give its logits."""
    modules = export.parts[0]
    if len(modules) > 1 or not isinstance(module := modules[0], Adapted):
        return "it is made of several models, or has a rule of its own"
    if isinstance(module.body, FullyTrained):
        return "the whole model was trained"
    return "it mixes two adapters" if module.gate is not None else None


def _factors(own: Any) -> tuple[Tensor, Tensor]:
    """A residual is further rank."""
    a, b = own[A].weight, own[B].weight
    if RESIDUAL not in own:
        return a, b
    identity = torch.eye(len(b)).view(len(b), len(b), *b.shape[2:])
    return torch.cat([a, own[RESIDUAL].weight]), torch.cat([b, identity], 1)


def _save(module: Adapted, classes: int, folder: Path) -> None:
    peft, base, reads = require("peft"), module.body.base, module.body.reads
    network = backbone.whole(base, reads, classes)[0]
    factors = {name: _factors(module.get_submodule(name)) for name in module.targets}
    targets = (
        module.targets or targets_of(backbone.backbone(base, reads))[:1]
    )  # a head alone, as an adapter of zeros
    rank = max((len(a) for a, _ in factors.values()), default=1)
    for name in module.head_names:
        network.get_submodule(name).load_state_dict(module.get_submodule(name).state_dict())
    config = peft.LoraConfig(
        task_type=TASKS[reads],
        r=rank,
        lora_alpha=module.scale * rank,
        target_modules=targets,
        modules_to_save=module.head_names or None,
        fan_in_fan_out=type(network.get_submodule(targets[0])).__name__ == "Conv1D",
    )
    adapted = peft.get_peft_model(
        network, config, revision=None if base.is_folder else base.revision
    )
    for name, (a, b) in factors.items():
        layer = network.get_submodule(name)
        layer.lora_A["default"].weight[: len(a)], layer.lora_B["default"].weight[:, : len(a)] = a, b
    adapted.save_pretrained(folder, save_embedding_layers=False)


def files_of(export: Export) -> dict[str, bytes]:
    """By their paths in the export. There are none unless a model is pretrained."""
    found = [
        part for module in export.parts[0] for part in module.modules() if isinstance(part, Adapted)
    ]
    if not found:
        return {}
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad(), torch.random.fork_rng([]):
        body, folder = found[0].body, Path(scratch)
        (
            hub.pictures(body.base).processor if body.reads == "image" else hub.tokenizer(body.base)
        ).save_pretrained(folder)
        if not any(folder.iterdir()):  # timm's processor is made from the model's config
            body.base.load("AutoConfig").save_pretrained(folder)
        if not why_none(export):
            _save(found[0], export.task.classes, folder)
        return {
            f"{FOLDER}/{path.name}": path.read_bytes()
            for path in sorted(folder.iterdir())
            if path.suffix != ".md"
        }
