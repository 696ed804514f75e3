"""`hf:NAME`: a pretrained model with LoRA adapters, with only a new head, or trained whole.

The module holds only what clients train, under peft's names. The frozen base is the `Backbone` that
its process holds once.
"""

from contextlib import AbstractContextManager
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
"""What a method needs beside each LoRA adapter: nothing, a full matrix, or a second adapter."""

# The parts of one layer's adapter. These names are in the keys of stored weights.
A = "lora_A"
B = "lora_B"
RESIDUAL = "residual"
PERSONAL_A = "own_A"
PERSONAL_B = "own_B"

QUERY_AND_VALUE = (
    *("query", "value", "q", "v", "q_lin", "v_lin", "q_proj", "v_proj", "query_proj", "value_proj"),
    *("qkv", "qkv_proj", "Wqkv", "query_key_value", "c_attn"),
)
"""What the common architectures call the projections that LoRA adapts by default."""
MASKED = -1
"""The `slot` for rows [2, length] that hold a user's own ids and their mask."""
IMAGE_TOKENS = 128
"""What an image costs, as if it were a text."""
LORA = {"adapter": ["lora"]}


@dataclass(frozen=True)
class Options:
    """The settings that a config may give an `hf:` model."""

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
        "The layers that get LoRA, by their names' ends;"
        " [] is queries and values, else convolutions.",
        when=LORA,
    )
    length: int = option(
        128, "The tokens that are read of a text, unless `data.tokens` is set.", least=2
    )
    revision: str | None = option(
        None, "A branch, tag or commit; null is the latest. Results record the commit."
    )


def targets_of(network: Backbone, endings: tuple[str, ...] = ()) -> list[str]:
    """Return the names of the layers that get LoRA.

    Args:
        network: The backbone.
        endings: How those names end. By default they are the queries and values. A network without
            any has LoRA on its convolutions, or else on all of its layers.

    Raises:
        InputError: One of the endings matches no layer.
    """

    def ending_in(ends: tuple[str, ...]) -> list[str]:
        suffixes = tuple(f".{end}" for end in ends)
        return [name for name in network.layers if f".{name}".endswith(suffixes)]

    for end in endings:
        if not ending_in((end,)):
            known = {name.rpartition(".")[2] for name in network.layers}
            raise unknown("layer in model.targets", end, known)
    convolutions = [name for name, layer in network.layers.items() if isinstance(layer, nn.Conv2d)]
    return ending_in(endings or QUERY_AND_VALUE) or convolutions or list(network.layers)


def _zeroed(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _adapter(layer: Any, rank: int, extra: Extra) -> nn.ModuleDict:
    """Return the adapter of one layer. A is drawn as peft draws it, and B is zero."""
    from_inputs: Any  # makes a layer from the adapted layer's inputs to so many outputs
    to_outputs: Any  # makes a layer from `rank` values to the adapted layer's outputs
    if isinstance(layer, nn.Conv2d):
        outputs = layer.out_channels
        window = {name: getattr(layer, name) for name in ("kernel_size", "stride", "padding")}
        from_inputs = partial(nn.Conv2d, layer.in_channels, **window, bias=False)
        to_outputs = partial(nn.Conv2d, rank, outputs, 1, bias=False)
    else:
        weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
        outputs, inputs = weight.shape
        from_inputs = partial(nn.Linear, inputs, bias=False)
        to_outputs = partial(nn.Linear, rank, outputs, bias=False)
    parts = {A: from_inputs(rank), B: _zeroed(to_outputs())}
    with torch.random.fork_rng([]):  # so that every method starts from the same A and head
        if extra == "residual":
            parts[RESIDUAL] = _zeroed(from_inputs(outputs))
        if extra == "personal":
            parts[PERSONAL_A] = from_inputs(rank)
            parts[PERSONAL_B] = _zeroed(to_outputs())
            parts[PERSONAL_A].load_state_dict(parts[A].state_dict())
    return nn.ModuleDict(parts)


def _add_at(root: nn.Module, path: str, module: nn.Module) -> None:
    """Add a module under a dotted path, with empty modules for any parents that are missing."""
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(root, parent):
            root.add_module(parent, nn.Module())
        root = root.get_submodule(parent)
    root.add_module(name, module)


class SharedBody(nn.Module):
    """Stands for the frozen base. A copy or a message holds only the base's name."""

    def __init__(self, base: Base, reads: Reads, slot: int | None) -> None:
        super().__init__()
        self.base = base
        self.reads = reads
        self.slot = slot

    def select(self, x: Tensor) -> Tensor:
        """Return the part of each row that this base reads, in the form that `Backbone` takes."""
        if self.slot is None:
            return x
        if self.slot == MASKED:
            return (x[:, 0] + 1) * (x[:, 1] > 0)
        return x[:, self.slot]

    def forward(self, x: Tensor, delta: Delta | None = None) -> Tensor:
        """Pass a batch through the process's backbone, with one client's adapters."""
        return hub.backbone(self.base, self.reads)(self.select(x), delta)


class FullyTrained(SharedBody):
    """The base as part of a client's own weights."""

    def __init__(self, base: Base, reads: Reads, slot: int | None) -> None:
        super().__init__(base, reads, slot)
        self.backbone = Backbone(base, reads)
        self.network = self.backbone.network.requires_grad_().train()

    def forward(self, x: Tensor, delta: Delta | None = None) -> Tensor:
        """Pass a batch through this module's own backbone, which has no adapters."""
        return self.backbone(self.select(x))


class Adapted(nn.Module):
    """A base with adapters and a new head.

    Attributes:
        rows_apart: Tells the engine that no row meets another, that nothing is random, and that all
            weights are in plain layers.
        token_bytes: Tells the engine what each token of `lengths` takes in a pass.
        scale: LoRA's α/r.
        targets: The names of the base's layers that have an adapter.
        head_names: The names of the head's dense layers, in order.
        gate: The layer that gives the personal adapters' share, if there are any.
    """

    def __init__(self, body: SharedBody, classes: int, options: Options, extra: Extra) -> None:
        super().__init__()
        if isinstance(body, FullyTrained):
            network = body.backbone
        else:
            network = hub.backbone(body.base, body.reads)
        self.rows_apart = options.adapter != "none"
        self.token_bytes = max(
            1, network.token_bytes // (IMAGE_TOKENS if body.reads == "image" else 1)
        )
        self.body = body
        self.scale = (options.alpha or options.rank) / options.rank
        self.targets = targets_of(network, options.targets) if options.adapter == "lora" else []
        self.head_names = list(network.head)
        self.activation = network.activation()
        for name in self.targets:
            _add_at(self, name, _adapter(network.layers[name], options.rank, extra))
        width = network.head[self.head_names[-1]].in_features if network.head else 1
        with torch.random.fork_rng([]):
            self.gate: Any = _zeroed(nn.Linear(width, 1)) if extra == "personal" else None
        for name, layer in network.head.items():
            outputs = classes if name == self.head_names[-1] else layer.out_features
            _add_at(self, name, nn.Linear(layer.in_features, outputs, layer.bias is not None))

    def lengths(self, x: Tensor) -> Tensor:
        """Return what each row costs, in tokens."""
        if self.body.reads == "image":
            return torch.full((len(x),), IMAGE_TOKENS)
        return hub.lengths(self.body.select(x))

    def knowing_longest(self, tokens: int) -> AbstractContextManager[None]:
        """Return a context for passes in which the largest of `lengths` is known already."""
        return hub.knowing_longest(tokens)

    def forward(self, x: Tensor) -> Tensor:
        """Map a batch to logits [rows, classes], or to [rows, vocabulary, length] without a head.

        In training, the length ends with the batch's longest text. Otherwise it is that of `x`,
        with zeros where a row has padding.
        """
        z = self._features(x, self._personal_share(x))
        if self.head_names:
            return self.get_submodule(self.head_names[-1])(z)
        if self.training:
            return z.mT
        longest = z.shape[1]
        is_real = x[:, :longest, None] > 0
        return F.pad(z * is_real, (0, 0, 0, x.shape[1] - longest)).mT

    def _delta(self, personal_share: Tensor | None, name: str, x: Tensor) -> Tensor | None:
        """Return what the adapter of a layer adds to its output, given the layer's input."""
        if name not in self.targets:
            return None
        adapter: Any = self.get_submodule(name)
        change = adapter[B](adapter[A](x) * self.scale)
        if RESIDUAL in adapter:
            change = change + adapter[RESIDUAL](x) * self.scale
        if personal_share is not None:
            personal = adapter[PERSONAL_B](adapter[PERSONAL_A](x) * self.scale)
            share = personal_share.view(-1, *[1] * (x.dim() - 1))
            change = change + share * (personal - change)
        return change

    def _features(self, x: Tensor, personal_share: Tensor | None) -> Tensor:
        z = self.body(x, partial(self._delta, personal_share)) if self.targets else self.body(x)
        for name in self.head_names[:-1]:
            z = self.activation(self.get_submodule(name)(z))
        return z

    def _personal_share(self, x: Tensor) -> Tensor | None:
        """Return the personal adapters' share [rows, 1], if there are any.

        In training it is the gate's bias. Otherwise the gate also reads the features that the
        shared adapters make of each row.
        """
        if self.gate is None:
            return None
        if self.training or not self.head_names:
            return self.gate(torch.zeros(len(x), self.gate.in_features, device=x.device))
        return self.gate(F.normalize(self._features(x, None), dim=1)).clamp(0, 1)


def pretrained(
    source: str,
    _: Shape,
    classes: int,
    *,
    reads: Reads,
    slot: int | None = None,
    extra: Extra = "plain",
    **settings: Any,
) -> nn.Module:
    """Build an `hf:` model. Planning settles `reads`, `slot` and `extra`.

    Args:
        source: `hf:NAME` or `hf:FOLDER`.
        _: The shape of one row, which a pretrained model does not need.
        classes: The number of outputs of the new head.
        reads: What the base is used for.
        slot: If a row holds the ids of several tokenizers, the position of this base's; or
            `MASKED`. None if the whole row is this base's input.
        extra: What the method needs beside each adapter.
        **settings: The fields of `Options`.
    """
    options = Options(**settings)
    if reads == "next-token" and options.adapter == "head":
        raise InputError(
            "Under next-token a pretrained model gets no new head."
            " Set model.adapter to lora or none."
        )
    body_type = FullyTrained if options.adapter == "none" else SharedBody
    body = body_type(Base.resolve(source, options.revision), reads, slot)
    return Adapted(body, classes, options, extra)
