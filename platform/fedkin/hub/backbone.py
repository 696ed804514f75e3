"""A pretrained network without its new head. A process holds it once, frozen, and all clients' adapters act on it."""

import functools
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedkin.core.errors import InputError
from fedkin.core.seeding import seeded
from fedkin.hub import base as hub
from fedkin.hub.base import PREFIX, Base

Reads = Literal["text", "image", "next-token"]
Delta = Callable[[str, Tensor], Tensor | None]
"""From a layer's name and input to what an adapter adds to its output."""
CLASSES = {
    "text": "AutoModelForSequenceClassification",
    "image": "AutoModelForImageClassification",
    "next-token": "AutoModelForCausalLM",
}
UNUSUAL = 37  # as a number of classes, so that a checkpoint's own classifier shows as one that does not fit
ACTIVATIONS = (nn.Identity, nn.ReLU, nn.Tanh, nn.GELU)
_LOADING = threading.Lock()


class _Pass(NamedTuple):
    delta: Delta | None
    features: list[Tensor]


_PASS: ContextVar[_Pass] = ContextVar("pass")


def whole(base: Base, reads: Reads, classes: int = UNUSUAL) -> tuple[Any, set[str]]:
    """The network as transformers builds it for the task, and the tensors that the checkpoint does not give it."""
    sized: dict[str, Any] = (
        {} if reads == "next-token" else {"num_labels": classes, "ignore_mismatched_sizes": True}
    )
    if "num_classes" in (
        own := getattr(base.load("AutoConfig"), "model_args", None) or {}
    ):  # as timm saves a folder
        sized["model_args"] = {key: value for key, value in own.items() if key != "num_classes"}
    with seeded("base"):
        network, report = base.load(
            CLASSES[reads],
            use_safetensors=True,
            dtype=torch.float32,
            output_loading_info=True,
            **sized,
        )
    if reads != "image" and getattr(network.config, "pad_token_id", None) is None:
        network.config.pad_token_id = (
            hub.tokenizer(base).pad_token_id or hub.tokenizer(base).eos_token_id or 0
        )
    network.config.use_cache = False
    return network, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def _adapted(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    delta = _PASS.get().delta
    return (
        output if delta is None or (change := delta(name, inputs[0])) is None else output + change
    )


def _note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    _PASS.get().features.append(inputs[0])


def can_adapt(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv2d):
        return (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    return isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"  # GPT-2's dense layer


class Backbone:
    def __init__(self, base: Base, reads: Reads) -> None:
        self.base, self.reads = base, reads
        self.network, fresh = whole(base, reads)
        self.network.eval().requires_grad_(False)
        layers = dict(self.network.named_modules())
        new = [
            name
            for name, layer in layers.items()
            if type(layer) is nn.Linear and f"{name}.weight" in fresh
        ]
        new = (
            new
            or [
                name
                for name, layer in layers.items()
                if getattr(layer, "out_features", 0) == UNUSUAL
            ][-1:]
        )
        self.head = {name: layers[name] for name in new[-2:] if reads != "next-token"}
        """The new dense layers, of which one leads to the next."""
        if lacking := sorted(key for key in fresh if key.rpartition(".")[0] not in self.head):
            raise InputError(
                f"{PREFIX}{base.name} has no weights for {lacking[0]}, which {CLASSES[reads]} needs."
            )
        if reads != "next-token" and not self.head:
            raise InputError(f"The classifier of {PREFIX}{base.name} is not a dense layer.")
        for name in self.head:
            self.network.set_submodule(name, stand_in := nn.Identity())
            stand_in.register_forward_pre_hook(_note)
        skipped = [*self.head.values(), self.network.get_output_embeddings()]
        self.layers = {
            name: layer
            for name, layer in layers.items()
            if can_adapt(layer) and layer not in skipped
        }
        """Those that can take an adapter."""
        for name, layer in self.layers.items():
            layer.register_forward_hook(partial(_adapted, name))
        self.activation = self._probe()

    def _probe(self) -> type[nn.Module]:
        """What lies between the two layers of the head. A decoder must not see what it is to predict."""
        x = (
            torch.zeros(1, *hub.pictures(self.base).black.shape)
            if self.reads == "image"
            else torch.arange(1, 5)[None]
        )
        with torch.no_grad(), hub.reading(PREFIX + self.base.name):
            logits, seen = self._run(x, None)
            if self.reads == "next-token" and not torch.allclose(
                self(x[:, :2]), logits[:, :2], 1e-3, 1e-3
            ):
                raise InputError(
                    f"{PREFIX}{self.base.name} is no decoder: a token sees those that follow it."
                )
        fitting = [
            kind
            for kind in ACTIVATIONS
            if len(seen) < 2 or torch.allclose(kind()(seen[0]), seen[1])
        ]
        if not fitting or len(seen) != len(self.head):
            raise InputError(
                f"The head of {PREFIX}{self.base.name} is not one or two dense layers in a row."
            )
        return fitting[0]

    def _pixels(self, x: Tensor) -> Tensor:
        from PIL import Image

        pictures, shades = hub.pictures(self.base), (x + 1) * 127.5
        if x.shape[2:] != pictures.black.shape[1:]:
            rows = (
                shades.detach()
                .round()
                .clamp(0, 255)
                .byte()
                .permute(0, 2, 3, 1)
                .squeeze(3)
                .cpu()
                .numpy()
            )
            shades = torch.from_numpy(
                np.stack([pictures(Image.fromarray(row)) for row in rows])
            ).to(x)
        return torch.from_numpy(pictures.black).to(x) + shades * torch.from_numpy(pictures.step).to(
            x
        )

    def _inputs(self, x: Tensor) -> dict[str, Tensor]:
        """A row of text holds each id plus one, and 0 where its mask is off. A batch ends with its longest row."""
        if self.reads == "image":
            return {"pixel_values": self._pixels(x)}
        x = x[:, : int(lengths(x).max())]
        ids, mask = (x - 1).where(x > 0, self.network.config.pad_token_id), x > 0
        mask[:, 0] = True
        return {"input_ids": ids, "attention_mask": mask.long()}

    def _run(self, x: Tensor, delta: Delta | None) -> tuple[Tensor, list[Tensor]]:
        if x.device != self.network.device:
            self.network.to(x.device)
        token = _PASS.set(own := _Pass(delta, []))
        try:
            return self.network(**self._inputs(x)).logits, own.features
        finally:
            _PASS.reset(token)

    def __call__(self, x: Tensor, delta: Delta | None = None) -> Tensor:
        """What the head reads; without a head, the logits [rows, tokens, vocabulary]."""
        logits, seen = self._run(x, delta)
        return seen[0] if len(seen) > 1 else logits  # a decoder picks its last token after the head


def lengths(x: Tensor) -> Tensor:
    """Of rows of ids, up to the last that is no padding."""
    return ((x > 0) * torch.arange(1, x.shape[1] + 1, device=x.device)).amax(1).clamp_min(1)


_backbone = functools.cache(Backbone)


def backbone(base: Base, reads: Reads) -> Backbone:
    with _LOADING, torch.inference_mode(False):
        return _backbone(base, reads)
