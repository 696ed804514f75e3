"""A pretrained network without its new head.

A process holds each one once, frozen, and all clients' adapters act on it through hooks.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fedkin.core.errors import InputError
from fedkin.core.seeding import seeded
from fedkin.hub import base as hub
from fedkin.hub import half_precision
from fedkin.hub.base import PREFIX, Base
from fedkin.hub.half_precision import is_transposed_dense
from fedkin.hub.libraries import require
from fedkin.hub.pixels import pixel_values

Reads = Literal["text", "image", "next-token"]
"""What a network is used for: to classify texts, to classify images, or to continue texts."""
Delta = Callable[[str, Tensor], Tensor | None]
"""Maps a layer's name and input to what an adapter adds to its output, if it has an adapter."""
AUTO_CLASSES = {
    "text": "AutoModelForSequenceClassification",
    "image": "AutoModelForImageClassification",
    "next-token": "AutoModelForCausalLM",
}
UNUSUAL_CLASSES = 37
"""Asking for so many classes makes a checkpoint's own classifier show up as not fitting."""
ACTIVATIONS = (nn.Identity, nn.ReLU, nn.Tanh, nn.GELU)
KEPT_PER_OUTPUT = 3
"""Allows for what no layer gives as its output: attention, adapters, sums and gradients."""
_LOADING = threading.Lock()


class _ForwardPass(NamedTuple):
    """What the hooks of the pass in progress read and write."""

    delta: Delta | None
    head_inputs: list[Tensor]


_CURRENT_PASS: ContextVar[_ForwardPass] = ContextVar("pass")
_LONGEST: ContextVar[int | None] = ContextVar("longest", default=None)


@contextmanager
def knowing_longest(tokens: int) -> Iterator[None]:
    """Tell the passes in a block their longest text's length, so that none waits for a GPU."""
    _always_build_masks_on_gpus()
    token = _LONGEST.set(tokens)
    try:
        yield
    finally:
        _LONGEST.reset(token)


@functools.cache
def _always_build_masks_on_gpus() -> None:
    """Under `knowing_longest`, keep transformers from reading whether a batch has any padding."""
    interface = require("transformers").AttentionMaskInterface
    build_mask = interface()["sdpa"]

    def build_without_reading(*args: Any, **options: Any) -> Any:
        padding = options.get("attention_mask")
        if _LONGEST.get() and padding is not None and not padding.is_cpu:
            options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return build_mask(*args, **options)

    interface.register("sdpa", build_without_reading)


def load_network(base: Base, reads: Reads, classes: int = UNUSUAL_CLASSES) -> tuple[Any, set[str]]:
    """Load a whole network, as transformers builds it for a task.

    Returns:
        The network, and the names of its tensors that the checkpoint did not provide.
    """
    options: dict[str, Any] = {}
    if reads != "next-token":
        options = {"num_labels": classes, "ignore_mismatched_sizes": True}
    timm_arguments = getattr(base.load("AutoConfig"), "model_args", None) or {}
    if "num_classes" in timm_arguments:  # as in a folder that timm has saved
        options["model_args"] = dict(timm_arguments)
        del options["model_args"]["num_classes"]
    with seeded("base"):
        network, report = base.load(
            AUTO_CLASSES[reads],
            use_safetensors=True,
            use_kernels=False,  # On a GPU, it would otherwise fetch code from the hub and run it.
            dtype=torch.float32,
            output_loading_info=True,
            **options,
        )
    if reads != "image" and getattr(network.config, "pad_token_id", None) is None:
        tokenizer = hub.tokenizer(base)
        network.config.pad_token_id = tokenizer.pad_token_id or tokenizer.eos_token_id or 0
    network.config.use_cache = False
    mismatched = [key for key, *_ in report["mismatched_keys"]]
    return network, {*report["missing_keys"], *mismatched}


def _can_adapt(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv2d):
        return layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
    return isinstance(layer, nn.Linear) or is_transposed_dense(layer)


def _add_delta(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    delta = _CURRENT_PASS.get().delta
    change = None if delta is None else delta(name, inputs[0])
    return output if change is None else output + change


def _record_head_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    _CURRENT_PASS.get().head_inputs.append(inputs[0])


def _new_dense_layers(layers: dict[str, nn.Module], new_keys: set[str]) -> list[str]:
    """Return the names of the dense layers that transformers has added for the task."""
    untrained = [
        name
        for name, layer in layers.items()
        if type(layer) is nn.Linear and f"{name}.weight" in new_keys
    ]
    classifiers = [
        name
        for name, layer in layers.items()
        if getattr(layer, "out_features", 0) == UNUSUAL_CLASSES
    ]
    return untrained or classifiers[-1:]


class Backbone:
    """A frozen network whose head has been taken out, and whose layers accept adapters.

    Attributes:
        network: The network as transformers has it, with identities in the head's place.
        head: The one or two dense layers that were taken out, by name and in order. A decoder that
            continues texts keeps its own head, and has none here.
        activation: The class of what lies between two such layers.
        layers: The layers that can take an adapter, by name.
        token_bytes: About what one token takes in a pass that keeps its values for the way back.
            For a network of images it is what a whole image takes.
    """

    def __init__(self, base: Base, reads: Reads) -> None:
        self.base = base
        self.reads = reads
        self.network, new_keys = load_network(base, reads)
        self.network.eval().requires_grad_(False)
        layers = dict(self.network.named_modules())
        self.head = self._find_head(layers, new_keys)
        for name in self.head:
            identity = nn.Identity()
            identity.register_forward_pre_hook(_record_head_input)
            self.network.set_submodule(name, identity)
        output_layers = [*self.head.values(), self.network.get_output_embeddings()]
        self.layers = {
            name: layer
            for name, layer in layers.items()
            if _can_adapt(layer) and layer not in output_layers
        }
        for name, layer in self.layers.items():
            layer.register_forward_hook(partial(_add_delta, name))
        self.activation = self._find_activation(self._trial_pass())
        self.token_bytes = self._measure_token_bytes()

    def keep_checkpoint_type(self) -> None:
        """Store the matrices in the half precision of the checkpoint, if it has that.

        A network that reads a matrix outside its layer's own pass stays in float32.
        """
        x = self._made_up_row()
        with torch.no_grad():
            expected = self(x)
            half_precision.narrow(self.network)
            with suppress(RuntimeError):
                actual = self(x)
                if actual.dtype == expected.dtype and torch.allclose(actual, expected, 1e-5, 1e-5):
                    return
        self.network.float()

    def __call__(self, x: Tensor, delta: Delta | None = None) -> Tensor:
        """Pass a batch through the network, with one client's adapters.

        Args:
            x: Images [rows, channels, height, width] from -1 to 1, or texts [rows, length]. A text
                holds each token's id plus one, and 0 where its mask is off.
            delta: The adapters.

        Returns:
            What the head reads, [rows, features]. Without a head it is the logits
            [rows, tokens, vocabulary], up to the end of the batch's longest text.
        """
        output, head_inputs = self._run(x, delta)
        # A decoder picks its last token after the head, so for one layer the output is taken.
        return head_inputs[0] if len(head_inputs) > 1 else output

    def _find_head(self, layers: dict[str, Any], new_keys: set[str]) -> dict[str, Any]:
        needs_head = self.reads != "next-token"
        names = _new_dense_layers(layers, new_keys)[-2:] if needs_head else []
        lacking = sorted(key for key in new_keys if key.rpartition(".")[0] not in names)
        if lacking:
            raise InputError(
                f"{PREFIX}{self.base.name} has no weights for {lacking[0]},"
                f" which {AUTO_CLASSES[self.reads]} needs."
            )
        if needs_head and not names:
            raise InputError(f"The classifier of {PREFIX}{self.base.name} is not a dense layer.")
        return {name: layers[name] for name in names}

    def _made_up_row(self) -> Tensor:
        if self.reads == "image":
            return torch.zeros(1, *hub.image_processor(self.base).black.shape)
        return torch.arange(1, 5)[None]

    def _measure_token_bytes(self) -> int:
        """Estimate `token_bytes` from all that the innermost layers give for a made-up row."""
        sizes = []

        def note_size(_layer: nn.Module, _inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor):
                sizes.append(output.nbytes)

        x = self._made_up_row()
        with ExitStack() as hooks, torch.no_grad():
            for layer in self.network.modules():
                if next(layer.children(), None) is None:
                    hooks.enter_context(layer.register_forward_hook(note_size))
            self(x)
        tokens = 1 if self.reads == "image" else x.shape[1]
        return KEPT_PER_OUTPUT * sum(sizes) // tokens

    def _trial_pass(self) -> list[Tensor]:
        """Return the head's inputs for a made-up row. Refuse a decoder that sees ahead."""
        x = self._made_up_row()
        with torch.no_grad(), hub.reading(PREFIX + self.base.name):
            logits, head_inputs = self._run(x, None)
            if self.reads == "next-token":
                of_first_tokens = self(x[:, :2])
                if not torch.allclose(of_first_tokens, logits[:, :2], rtol=1e-3, atol=1e-3):
                    raise InputError(
                        f"{PREFIX}{self.base.name} is no decoder:"
                        " a token sees those that follow it."
                    )
        return head_inputs

    def _find_activation(self, head_inputs: list[Tensor]) -> type[nn.Module]:
        if len(head_inputs) == len(self.head):
            for kind in ACTIVATIONS:
                if len(head_inputs) < 2 or torch.allclose(kind()(head_inputs[0]), head_inputs[1]):
                    return kind
        raise InputError(
            f"The head of {PREFIX}{self.base.name} is not one or two dense layers in a row."
        )

    def _network_inputs(self, x: Tensor) -> dict[str, Tensor]:
        if self.reads == "image":
            return {"pixel_values": pixel_values(hub.image_processor(self.base), x)}
        x = x[:, : _LONGEST.get() or int(lengths(x).max())]
        mask = x > 0
        ids = (x - 1).where(mask, self.network.config.pad_token_id)
        mask[:, 0] = True  # so that an empty text has something to attend to
        return {"input_ids": ids, "attention_mask": mask.long()}

    def _run(self, x: Tensor, delta: Delta | None) -> tuple[Tensor, list[Tensor]]:
        """Return the network's output, and the input of each of the head's layers."""
        if x.device != self.network.device:
            self.network.to(x.device)
        current = _ForwardPass(delta, [])
        token = _CURRENT_PASS.set(current)
        try:
            return self.network(**self._network_inputs(x)).logits, current.head_inputs
        finally:
            _CURRENT_PASS.reset(token)


def lengths(x: Tensor) -> Tensor:
    """Return the length of each text [rows, length] up to its last real token, and at least 1."""
    positions = torch.arange(1, x.shape[1] + 1, device=x.device)
    return ((x > 0) * positions).amax(1).clamp_min(1)


@functools.cache
def _cached_backbone(base: Base, reads: Reads) -> Backbone:
    frozen = Backbone(base, reads)
    frozen.keep_checkpoint_type()
    return frozen


def backbone(base: Base, reads: Reads) -> Backbone:
    """Return this process's one copy of a backbone, and load it if this is its first use."""
    with _LOADING, torch.inference_mode(False):
        return _cached_backbone(base, reads)
