"""A model's module, its initial weights, the order of its layers, and what a first look shows of its habits."""

import copy
import uuid
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedkin.core.errors import InputError
from fedkin.core.layout import Layout
from fedkin.core.seeding import seeded
from fedkin.core.weights import Weights
from fedkin.inspection import head_split, outputs
from fedkin.inspection.front import Recalled
from fedkin.inspection.handling import (
    BatchNorm,
    clone,
    is_frozen,
    materialise,
    set_mode,
    tensors_of,
)
from fedkin.inspection.head_split import HeadSplit, View, Viewed
from fedkin.inspection.layering import Flow, head_of, layers_of, modules_of
from fedkin.user_code import tracebacks
from fedkin.user_code.snapshot import SHARED_GENERATORS, Snapshot, equal

Factory = Callable[[tuple[int, ...], int], nn.Module]


class ModelFails(InputError):
    """A model raises an error on the run's inputs."""


class ModelProbe(NamedTuple):
    """What two passes in one mode show."""

    outputs: dict[str, Tensor]
    sources: dict[str, frozenset[str]]
    """For each output, the module's tensors that it comes from."""
    order: list[str]
    written: set[str]
    """The module's tensors that a pass changes."""
    kept: list[str]
    """What else in the module a pass changes, and the next may read."""
    outside: list[str]
    """What a pass changes beyond the module."""
    random: bool
    opaque: list[str]
    """What the module reaches whose changes cannot be seen."""
    joins: bool


class Architecture:
    """One model of a run. Parameters that the factory froze are constants: they are in no client's `Weights`."""

    def __init__(
        self,
        name: str,
        factory: Factory,
        example: Tensor,
        classes: int,
        seed: object,
        label_shape: tuple[int, ...] = (),
    ) -> None:
        """`example` is a batch of two or more inputs."""
        self.name, self.factory, self.classes, self.seed = name, factory, classes, seed
        self.example = example
        self.identity = uuid.uuid4().hex
        """Models with one identity differ at most in their `initial` weights, and share the engine's plans."""
        self.notices: list[str] = []
        self._views: dict[View, Architecture] = {}
        self._viewed: tuple[Architecture, View] | None = None
        self.recalled: Recalled | None = None
        try:
            self.module = self._build(0)
            """In training mode, and never run: `copy` gives one that may be."""
            scored, trained = (
                _habits(self.module, example, False),
                _habits(self.module, example, True),
            )
        except InputError:
            raise
        except Exception as error:
            shape = tuple(example.shape[1:])
            raise ModelFails(
                f"The model {name} fails on inputs of shape {shape}: {tracebacks.describe(error)}"
            ) from error
        in_eval = self._logits_among(scored, label_shape, None)
        in_training = self._logits_among(trained, label_shape, scored.sources[in_eval])
        self.output_shape = tuple(scored.outputs[in_eval].shape[1:]) or (1,)
        self.logits = outputs.Logits(in_eval, in_training, scored.outputs[in_eval].dim())
        aside = set().union(*scored.sources.values()) - scored.sources[in_eval]
        self.layout = self._layout(
            [key for key in scored.order if key not in aside], scored.written | trained.written
        )
        self.initial = self._weights(self.module)
        self.batch_norm = any(
            isinstance(part, BatchNorm) and not is_frozen(part) for part in self.module.modules()
        )
        self.nbytes = sum(tensor.nbytes for tensor in self.initial.values())

        kept = [
            [*h.kept, *(f"`{key}`" for key in sorted(h.written) if key not in self.initial)]
            for h in (scored, trained)
        ]
        switches = ["itself when it goes into eval mode"] * _changes_with_its_mode(self.module)
        self.changes = {False: kept[0] + scored.outside + switches, True: kept[1] + trained.outside}
        """For each mode, what a pass changes that is no client's weight."""
        self.written = {False: scored.written, True: trained.written}
        """For each mode, the weights that a pass changes."""
        self.opaque, self.joins = scored.opaque, scored.joins
        self.reusable = not (any(kept) or switches or self.opaque)
        """Whether loading weights is all that a copy needs between two uses."""
        if any(kept):
            self.notices.append(
                f"The model {name} changes {(kept[0] + kept[1])[0]} as it runs. That is no part of a client's weights,"
                " so it starts afresh in each training and prediction. A buffer would be kept."
            )
        if scored.random:
            self.notices.append(
                f"The model {name} draws random numbers in eval mode, as F.dropout does without training=self.training."
                " Its scores and predictions are of one seeded draw."
            )
        if any(
            map(outputs.are_probabilities, (scored.outputs[in_eval], trained.outputs[in_training]))
        ):
            self.notices.append(
                f"The model {name} gives probabilities, which fedkin takes for logits. Remove its last softmax."
            )

    def draw(self, number: int) -> Weights:
        """Initial weights: θ_0 for draw 0, and an independent initialisation for each other number."""
        return self.initial if number == 0 else self._weights(self._build(number))

    def copy(self) -> nn.Module:
        """A module of its own, which gives the logits alone."""
        if self._viewed:
            whole, view = self._viewed
            return Viewed(module := whole.copy(), whole.function(view, module))
        module = clone(self.module)
        module.register_forward_hook(self.logits)
        if self.recalled:
            self.recalled.install(module)
        return module

    def recalling(self, recalled: Recalled | None) -> "Architecture":
        """The same model, whose copies recall what its frozen front gave for these rows."""
        if recalled is None:
            return self
        (twin := copy.copy(self)).recalled = recalled
        return twin

    @property
    def rows_apart(self) -> bool:
        return getattr(self.module, "rows_apart", False)

    @cached_property
    def split(self) -> HeadSplit:
        last = self.layout.layers[-1]
        try:
            return head_split.find(self.copy, head_of(last), self.example)
        except Exception as error:
            raise InputError(
                f"The model {self.name} cannot be cut before its last layer, {last.name}: {error}."
            ) from error

    def function(self, view: View, module: nn.Module) -> Callable[[Tensor], Tensor]:
        """A view of one of its copies."""
        return module if view == "whole" else self.split.function(view, module, self.example)

    def view(self, view: View) -> "Architecture":
        """The features or the head as a model, for tracing."""
        if view != "whole" and view not in self._views:
            twin, cut = copy.copy(self), self.split
            twin.identity, twin._viewed = f"{self.identity}/{view}", (self, view)  # noqa: SLF001
            if view == "features":
                twin.output_shape = (cut.width,)
            else:
                with seeded("split"):
                    twin.example = torch.randn(len(self.example), cut.width)
                twin.initial, twin.batch_norm = self.initial.head(), False
                twin.written = {
                    mode: keys & twin.initial.keys() for mode, keys in self.written.items()
                }
            self._views[view] = twin
        return self._views.get(view, self)

    def _build(self, draw: int) -> nn.Module:
        with seeded(self.seed, "initial", draw):
            module = self.factory(tuple(self.example.shape[1:]), self.classes)
            materialise(module, self.example.clone())
        return module

    def _weights(self, module: nn.Module) -> Weights:
        tensors = tensors_of(module)
        keys = [key for layer in self.layout.layers for key in layer.keys]
        return Weights({key: tensors[key].detach() for key in keys}, self.layout)

    def _logits_among(
        self, habits: ModelProbe, label_shape: tuple[int, ...], scored: frozenset[str] | None
    ) -> str:
        if "" in habits.outputs:
            return ""
        wanted = (self.classes, *label_shape)
        fitting = [
            k
            for k, x in habits.outputs.items()
            if x.is_floating_point() and x.shape == (len(self.example), *wanted)
        ]
        if not fitting:
            given = (
                ", ".join(f"{path} of shape {tuple(x.shape)}" for path, x in habits.outputs.items())
                or "no tensor"
            )
            raise InputError(
                f"The model {self.name} must give logits of shape {wanted} for each row: alone, in a tuple or a dict,"
                f" or as `.logits`. For {len(self.example)} rows it gives {given}."
            )
        fitting = [
            path for path in fitting if not outputs.are_probabilities(habits.outputs[path])
        ] or fitting
        path = outputs.choose({path: habits.sources[path] for path in fitting}, scored)
        if len(fitting) > 1 and not self.notices:
            self.notices.append(
                f"The model {self.name} gives {len(fitting)} outputs shaped like logits. Only output{path} is trained"
                " and scored: an auxiliary head gets no loss."
            )
        return path

    def _layout(self, used: list[str], written: set[str]) -> Layout:
        module = self.module
        trained = {key for key, parameter in module.named_parameters() if parameter.requires_grad}
        if not trained:
            raise InputError(f"The model {self.name} has no parameter to train.")
        stored = module.state_dict().keys()
        buffers = {
            key: value
            for key, value in module.named_buffers()
            if key in written
            or (key in stored and not is_frozen(module.get_submodule(key.rpartition(".")[0])))
        }
        layers = layers_of(
            module, [key for key in tensors_of(module) if key in trained or key in buffers], used
        )
        unbounded = frozenset(key for key, value in buffers.items() if not value.isfinite().all())
        return Layout(self.name, layers, frozenset(buffers), unbounded, modules_of(module, layers))


def _changes_with_its_mode(original: nn.Module) -> bool:
    """As a LoRA layer does that merges its matrices in `eval()`."""
    if all(type(part).train is nn.Module.train for part in original.modules()):
        return False
    module = clone(original)
    for value in module.parameters():
        value.data += 1
    state = Snapshot([module])
    module.eval()
    return any(change.name != "`training`" for change in state.changes())


def _habits(original: nn.Module, example: Tensor, training: bool) -> ModelProbe:
    module = clone(original)
    set_mode(module, training)
    before = {key: value.detach().clone() for key, value in tensors_of(module).items()}

    def snapshot(of: nn.Module) -> Snapshot:
        return Snapshot([of], skip=[part._buffers for part in of.modules()] + list(of.parameters()))

    with seeded("habits"), torch.set_grad_enabled(training):
        beyond, within, state = snapshot(original), snapshot(module), torch.get_rng_state()
        x = example.clone()
        with Flow(tensors_of(module).items(), x) as flow:
            found = outputs.parts_of(module(x))
        drew = not torch.get_rng_state().equal(state)
        # A tensor that is only put aside, such as an attention map, is no state unless the next pass reads it.
        changes = [
            change for change in within.changes() if not isinstance(change.now, torch.ScriptMethod)
        ]
        aside = [(change.name, outputs.parts_of(change.now).values()) for change in changes]
        with Flow(
            [(name, value) for name, held in aside for value in held], x := example.clone()
        ) as again:
            module(x)
        outside = [change.name for change in beyond.changes()]
        beyond.restore()
    kept = [
        name for name, held in aside if name not in outside and (not held or name in again.order)
    ]
    written = {
        key
        for key, value in tensors_of(module).items()
        if key not in before or not equal(before[key], value)
    }
    sources = {path: frozenset(flow.sources(value)) for path, value in found.items()}
    drew = drew or any(name in SHARED_GENERATORS for name in outside)
    return ModelProbe(
        {k: v.detach() for k, v in found.items()},
        sources,
        list(flow.order),
        written,
        kept,
        outside,
        drew,
        within.opaque,
        flow.joins,
    )
