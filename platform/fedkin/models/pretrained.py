"""`hf:NAME`: a pretrained model with LoRA adapters, with only a new head, or trained whole.

The module holds only what clients train, under peft's names. The frozen base is its process's `Backbone`.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedkin.core.errors import InputError, unknown
from fedkin.core.options import option
from fedkin.hub import backbone as hub
from fedkin.hub.backbone import Backbone, Delta, Reads
from fedkin.hub.base import Base
from fedkin.models.parts import Shape

Extra = Literal["plain", "residual", "personal"]
"""What a method needs of LoRA: no more; a full matrix beside each adapter; or a second adapter and its gate."""
A, B, RESIDUAL, OWN_A, OWN_B = "lora_A", "lora_B", "residual", "own_A", "own_B"
QUERY_AND_VALUE = (
    *("query", "value", "q", "v", "q_lin", "v_lin", "q_proj", "v_proj", "query_proj", "value_proj"),
    *("qkv", "qkv_proj", "Wqkv", "query_key_value", "c_attn"),
)
MASKED = -1
IMAGE_TOKENS = 128  # an image's cost, as if it were text
LORA = {"adapter": ["lora"]}


@dataclass(frozen=True)
class Options:
    adapter: Literal["lora", "head", "none"] = option(
        "lora",
        "What is trained: LoRA and a new head; the head alone; or, with `none`, the whole model.",
    )
    rank: int = option(8, "r: LoRA's rank.", least=1, most=1024, when=LORA)
    alpha: float | None = option(
        None, "α: LoRA's product is scaled by α/r; null is r.", above=0, when=LORA
    )
    targets: tuple[str, ...] = option(
        (),
        "The layers that get LoRA, by their names' ends; [] is queries and values, else convolutions.",
        when=LORA,
    )
    length: int = option(
        128, "The tokens that are read of a text, unless `data.tokens` is set.", least=2
    )
    revision: str | None = option(
        None, "A branch, tag or commit; null is the latest. Results record the commit."
    )


def targets_of(network: Backbone, given: tuple[str, ...] = ()) -> list[str]:
    def ending(ends: tuple[str, ...]) -> list[str]:
        return [
            name for name in network.layers if f".{name}".endswith(tuple(f".{end}" for end in ends))
        ]

    for end in given:
        if not ending((end,)):
            raise unknown(
                "layer in model.targets", end, {name.rpartition(".")[2] for name in network.layers}
            )
    convolutions = [name for name, layer in network.layers.items() if isinstance(layer, nn.Conv2d)]
    return ending(given or QUERY_AND_VALUE) or convolutions or list(network.layers)


def _zeroed(layer: nn.Module) -> nn.Module:
    for value in layer.parameters():
        nn.init.zeros_(value)
    return layer


def _adapter(layer: Any, rank: int, extra: Extra) -> nn.ModuleDict:
    """A is drawn as peft draws it, and B is zero."""
    if isinstance(layer, nn.Conv2d):
        outputs, window = (
            layer.out_channels,
            {k: getattr(layer, k) for k in ("kernel_size", "stride", "padding")},
        )
        first: Any = partial(nn.Conv2d, layer.in_channels, **window, bias=False)
        second: Any = partial(nn.Conv2d, rank, outputs, 1, bias=False)
    else:
        outputs, inputs = (
            layer.weight.shape if isinstance(layer, nn.Linear) else layer.weight.shape[::-1]
        )
        first, second = (
            partial(nn.Linear, inputs, bias=False),
            partial(nn.Linear, rank, outputs, bias=False),
        )
    parts = {A: first(rank), B: _zeroed(second())}
    with torch.random.fork_rng([]):  # every method starts from the same A and head
        if extra == "residual":
            parts[RESIDUAL] = _zeroed(first(outputs))
        if extra == "personal":
            parts |= {OWN_A: first(rank), OWN_B: _zeroed(second())}
            parts[OWN_A].load_state_dict(parts[A].state_dict())
    return nn.ModuleDict(parts)


def _place(root: nn.Module, path: str, module: nn.Module) -> None:
    *parents, name = path.split(".")
    for part in parents:
        if not hasattr(root, part):
            root.add_module(part, nn.Module())
        root = root.get_submodule(part)
    root.add_module(name, module)


class Frozen(nn.Module):
    """Stands for the base. A copy of it, or a message with it, holds only the base's name."""

    def __init__(self, base: Base, reads: Reads, slot: int | None) -> None:
        super().__init__()
        self.base, self.reads, self.slot = base, reads, slot

    def own(self, x: Tensor) -> Tensor:
        """A row may hold the ids of each of a run's tokenizers, or a user's own ids and their mask."""
        if self.slot == MASKED:
            return (x[:, 0] + 1) * (x[:, 1] > 0)
        return x if self.slot is None else x[:, self.slot]

    def forward(self, x: Tensor, delta: Delta | None = None) -> Tensor:
        return hub.backbone(self.base, self.reads)(self.own(x), delta)


class FullyTrained(Frozen):
    """The base as a client's own weights."""

    def __init__(self, base: Base, reads: Reads, slot: int | None) -> None:
        super().__init__(base, reads, slot)
        self.backbone = Backbone(base, reads)
        self.network = self.backbone.network.requires_grad_().train()

    def forward(self, x: Tensor, delta: Delta | None = None) -> Tensor:
        return self.backbone(self.own(x))


class Adapted(nn.Module):
    def __init__(self, body: Frozen, classes: int, options: Options, extra: Extra) -> None:
        super().__init__()
        network = (
            body.backbone if isinstance(body, FullyTrained) else hub.backbone(body.base, body.reads)
        )
        self.rows_apart = options.adapter != "none"
        """For the engine: no row meets another, nothing is random, and all weights are in plain layers."""
        self.body, self.scale = body, (options.alpha or options.rank) / options.rank
        self.targets = targets_of(network, options.targets) if options.adapter == "lora" else []
        self.head_names, self.activation = list(network.head), network.activation()
        for name in self.targets:
            _place(self, name, _adapter(network.layers[name], options.rank, extra))
        width = next(reversed(network.head.values())).in_features if network.head else 1
        with torch.random.fork_rng([]):
            self.gate = _zeroed(nn.Linear(width, 1)) if extra == "personal" else None
        for name, layer in network.head.items():
            outputs = classes if name == self.head_names[-1] else layer.out_features
            _place(self, name, nn.Linear(layer.in_features, outputs, layer.bias is not None))

    def lengths(self, x: Tensor) -> Tensor:
        """What each row costs, in tokens."""
        return (
            torch.full((len(x),), IMAGE_TOKENS)
            if self.body.reads == "image"
            else hub.lengths(self.body.own(x))
        )

    def _delta(self, share: Tensor | None, name: str, x: Tensor) -> Tensor | None:
        if name not in self.targets:
            return None
        own: Any = self.get_submodule(name)
        change = own[B](own[A](x) * self.scale)
        if RESIDUAL in own:
            change = change + own[RESIDUAL](x) * self.scale
        if share is not None:
            personal = own[OWN_B](own[OWN_A](x) * self.scale)
            change = change + share.view(-1, *[1] * (x.dim() - 1)) * (personal - change)
        return change

    def _features(self, x: Tensor, share: Tensor | None) -> Tensor:
        z = self.body(x, partial(self._delta, share)) if self.targets else self.body(x)
        for name in self.head_names[:-1]:
            z = self.activation(self.get_submodule(name)(z))
        return z

    def _share(self, x: Tensor) -> Tensor | None:
        """The personal adapter's. Out of training, the gate also reads what the shared one makes of the row."""
        if self.gate is None:
            return None
        if self.training or not self.head_names:
            return self.gate(torch.zeros(len(x), self.gate.in_features, device=x.device))  # type: ignore[call-overload]
        return self.gate(F.normalize(self._features(x, None), dim=1)).clamp(0, 1)

    def forward(self, x: Tensor) -> Tensor:
        z = self._features(x, self._share(x))
        if self.head_names:
            return self.get_submodule(self.head_names[-1])(z)
        if self.training:
            return z.mT
        return F.pad(z * (x[:, : z.shape[1], None] > 0), (0, 0, 0, x.shape[1] - z.shape[1])).mT


def pretrained(
    source: str,
    _: Shape,
    classes: int,
    *,
    reads: Reads,
    slot: int | None = None,
    extra: Extra = "plain",
    **given: Any,
) -> nn.Module:
    """The run settles `reads`, `slot` and `extra`. All else is `Options`."""
    options = Options(**given)
    if reads == "next-token" and options.adapter == "head":
        raise InputError(
            "Under next-token a pretrained model gets no new head. Set model.adapter to lora or none."
        )
    kind = FullyTrained if options.adapter == "none" else Frozen
    return Adapted(kind(Base.found(source, options.revision), reads, slot), classes, options, extra)
