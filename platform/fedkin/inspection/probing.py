"""Runs a copy of a user's module on example rows, to see what it gives and what it changes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedkin.core.seeding import seeded
from fedkin.inspection import outputs
from fedkin.inspection.cloning import clone
from fedkin.inspection.layering import Flow
from fedkin.inspection.module_tools import buffer_registries, set_mode, tensors_of
from fedkin.user_code.snapshot import SHARED_GENERATORS, Snapshot, equal


class ModelProbe(NamedTuple):
    """What two passes of a module show, both in training mode or both in eval mode."""

    outputs: dict[str, Tensor]
    """Each tensor that the module returns, by its path in the output."""
    sources: dict[str, frozenset[str]]
    """For each output, the names of the module's tensors that it comes from."""
    order: list[str]
    """The module's tensors in the order in which they meet the input."""
    written: set[str]
    """The module's tensors that a pass changes."""
    inner_state: list[str]
    """What else in the module a pass changes, and the next pass may read."""
    outer_state: list[str]
    """What a pass changes beyond the module."""
    random: bool
    """Whether a pass draws random numbers."""
    opaque: list[str]
    """What the module reaches whose changes cannot be seen."""
    joins: bool
    """Whether a pass concatenates values that have met weights."""


def probe(original: nn.Module, example: Tensor, training: bool) -> ModelProbe:
    """Run a copy of a module twice. The module, and whatever else it reaches, stay as they were.

    Args:
        original: The module.
        example: A batch of inputs [rows, ...].
        training: Whether the passes are in training mode.
    """
    module = clone(original)
    set_mode(module, training)
    before = {key: value.detach().clone() for key, value in tensors_of(module).items()}

    with seeded("habits"), torch.set_grad_enabled(training):
        outside = _snapshot_without_weights(original)
        inside = _snapshot_without_weights(module)
        generator_state = torch.get_rng_state()
        x = example.clone()
        with Flow(tensors_of(module).items(), x) as flow:
            returned = outputs.parts_of(module(x))
        drew_from_torch = not torch.get_rng_state().equal(generator_state)
        changed_state = _state_of_next_pass(module, inside, example)
        outer_state = [change.name for change in outside.changes()]
        outside.restore()

    return ModelProbe(
        outputs={path: value.detach() for path, value in returned.items()},
        sources={path: frozenset(flow.sources(value)) for path, value in returned.items()},
        order=list(flow.order),
        written={
            key
            for key, value in tensors_of(module).items()
            if key not in before or not equal(before[key], value)
        },
        inner_state=[name for name in changed_state if name not in outer_state],
        outer_state=outer_state,
        random=drew_from_torch or any(name in SHARED_GENERATORS for name in outer_state),
        opaque=inside.opaque,
        joins=flow.joins,
    )


def _snapshot_without_weights(module: nn.Module) -> Snapshot:
    return Snapshot([module], skip=[*buffer_registries(module), *module.parameters()])


def _state_of_next_pass(module: nn.Module, before: Snapshot, example: Tensor) -> list[str]:
    """Make a second pass, and return the names of the first one's changes that count as state.

    A tensor that is only put aside, such as an attention map, counts only if this pass reads it.
    """
    changes = [
        (change.name, outputs.parts_of(change.now).values())
        for change in before.changes()
        if not isinstance(change.now, torch.ScriptMethod)
    ]
    put_aside = [(name, tensor) for name, tensors in changes for tensor in tensors]
    x = example.clone()
    with Flow(put_aside, x) as flow:
        module(x)
    return [name for name, tensors in changes if not tensors or name in flow.order]


def changes_with_its_mode(original: nn.Module) -> bool:
    """Say whether `eval()` changes more than the mode, as in a LoRA layer that merges matrices."""
    if all(type(part).train is nn.Module.train for part in original.modules()):
        return False
    module = clone(original)
    for parameter in module.parameters():
        parameter.data += 1  # so that merging a matrix of zeros shows too
    before = Snapshot([module])
    module.eval()
    return any(change.name != "`training`" for change in before.changes())
