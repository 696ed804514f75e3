"""Finds a model's frozen, deterministic front part, so that each row has to pass it only once.

What the front gave for a row is then recalled by the row's content. A row that was not seen before,
such as an augmented one, is computed. So a model gives the same with this cache as without it.
"""

import math
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from fedkin.core.seeding import seeded
from fedkin.core.threads import threads
from fedkin.inspection.module_tools import set_mode, tensors_of
from fedkin.inspection.nesting import leaves_of

WORTH_FLOPS = 1e6
"""A front that costs less for a row is faster inside a stack than cached."""
ROW_TOKENS = 32
"""What a row counts as, for a module that does not tell its rows' lengths."""


class PassSize(NamedTuple):
    """How many rows pass a model together. The defaults suit a CPU's cache."""

    most_tokens: int = 1024
    """The most tokens in one pass, padding included."""
    few_tokens: int = 256
    """Up to this size, a pass takes rows of any length."""
    similar_length: float = 0.85
    """A larger pass takes only rows that have this share of its longest row's length."""


def lengths_of(module: Any, x: Tensor) -> Tensor:
    """Return what each row costs in tokens, as a module tells through its method `lengths(x)`."""
    return module.lengths(x) if hasattr(module, "lengths") else torch.full((len(x),), ROW_TOKENS)


def knowing_longest(module: Any, tokens: int) -> AbstractContextManager[None]:
    """Return a context for passes whose longest row has so many tokens, or an unknown 0.

    A module that has `knowing_longest` then need not wait for a GPU to learn that.
    """
    if tokens and hasattr(module, "knowing_longest"):
        return module.knowing_longest(tokens)
    return nullcontext()


def groups_by_length(unsorted: Tensor, size: PassSize) -> Iterator[Tensor]:
    """Yield the positions of rows with these lengths, in a group of similar ones for each pass."""
    descending, positions = unsorted.sort(descending=True, stable=True)
    lengths = descending.tolist()
    start = 0
    for end in range(1, len(lengths) + 1):
        tokens_with_next = (end + 1 - start) * lengths[start]
        if (
            end == len(lengths)
            or tokens_with_next > size.most_tokens
            or (
                tokens_with_next > size.few_tokens
                and lengths[end] < size.similar_length * lengths[start]
            )
        ):
            yield positions[start:end]
            start = end


def keys_of(x: Tensor) -> list[bytes]:
    """Return a hash of each row's content."""
    import xxhash  # training alone needs only torch

    return [xxhash.xxh3_128_digest(row.data) for row in x.detach().cpu().contiguous().numpy()]


class _MixedModuleTracer(fx.Tracer):
    """A tracer that looks only into modules that have both frozen and trained tensors."""

    def __init__(self, trained: Collection[str]) -> None:
        super().__init__()
        self.trained = trained
        self.proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        """Say whether a module is recorded as one step."""
        is_trained = [f"{module_qualified_name}.{key}" in self.trained for key in tensors_of(m)]
        is_mixed = any(is_trained) and not all(is_trained)
        return not is_mixed or super().is_leaf_module(m, module_qualified_name)


def trace(module: nn.Module, trained: Collection[str]) -> list[fx.Node]:
    """Return the steps of a pass. The first is the input, and the last is the output."""
    with seeded("tracing"):
        return list(_MixedModuleTracer(trained).trace(module).nodes)


def _evaluate(module: nn.Module, node: Any, values: dict[fx.Node, Any]) -> Any:
    """Compute one step, from the values of the steps before it."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op in ("output", "placeholder"):
        return args[0]
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    if node.op == "call_function":
        return node.target(*args, **kwargs)
    attribute = attrgetter(node.target)(module)
    return attribute if node.op == "get_attr" else attribute(*args, **kwargs)


class FrontOutput(NamedTuple):
    """A value that the front computes and the rest of the model reads."""

    step: int
    shape: tuple[int, ...]
    """Its shape in one row."""
    dtype: torch.dtype


class FrontCut(NamedTuple):
    """The pass in one mode, divided in two. Steps are given by their positions in the trace."""

    front: list[int]
    rest: list[int]
    outputs: list[FrontOutput]

    @property
    def width(self) -> int:
        """How many numbers the front gives for one row."""
        return sum(math.prod(output.shape) for output in self.outputs)

    def features(self, module: nn.Module, nodes: list[fx.Node], x: Tensor) -> Tensor:
        """Run the front on inputs [rows, ...], and return its outputs as one [rows, width]."""
        values = {nodes[0]: x.clone()}
        for step in self.front[1:]:
            values[nodes[step]] = _evaluate(module, nodes[step], values)
        parts = [values[nodes[output.step]].reshape(len(x), -1).float() for output in self.outputs]
        return torch.cat(parts, 1)

    def finish(self, module: nn.Module, nodes: list[fx.Node], z: Tensor) -> Any:
        """Run the rest on the front's outputs [rows, width], and return the model's output."""
        parts = z.split([math.prod(output.shape) for output in self.outputs], 1)
        values = {
            nodes[output.step]: part.reshape(-1, *output.shape).to(output.dtype, copy=True)
            for output, part in zip(self.outputs, parts)
        }
        for step in self.rest:
            values[nodes[step]] = _evaluate(module, nodes[step], values)
        return values[nodes[-1]]


def _uses_trained(node: fx.Node, trained: Collection[str]) -> bool:
    if node.op not in ("call_module", "get_attr"):
        return False
    path = str(node.target)
    return any(key == path or key.startswith(f"{path}.") for key in trained)


def _cut(module: nn.Module, nodes: list[fx.Node], trained: Collection[str], x: Tensor) -> FrontCut:
    """Put in the front every step that depends on nothing trained and nothing random."""
    values = {nodes[0]: x.clone()}
    rest = {nodes[-1]}
    from_rows = {nodes[0]}
    for node in nodes[1:-1]:
        generator_state = torch.get_rng_state()
        values[node] = _evaluate(module, node, values)
        is_random = not torch.get_rng_state().equal(generator_state)
        if is_random or _uses_trained(node, trained) or rest.intersection(node.all_input_nodes):
            rest.add(node)
        if from_rows.intersection(node.all_input_nodes):
            from_rows.add(node)

    front = [step for step, node in enumerate(nodes) if node not in rest]
    outputs = []
    for step in reversed(front):
        node = nodes[step]
        if not rest.intersection(node.users):
            continue
        value = values[node]
        if node in from_rows and isinstance(value, Tensor) and value.shape[:1] == x.shape[:1]:
            outputs.append(FrontOutput(step, tuple(value.shape[1:]), value.dtype))
        else:  # a constant or a size, which the rest computes again
            rest.add(node)
    return FrontCut(front, [step for step, node in enumerate(nodes) if node in rest], outputs)


@dataclass(frozen=True, eq=False)
class Recalled:
    """What a front gave for some rows."""

    cuts: dict[bool, FrontCut]
    """The cut in training (True) and in eval mode (False)."""
    trained: frozenset[str]
    """The names of the model's tensors that clients hold."""
    keys: np.ndarray
    """Each row's hash from `keys_of`, as uint8 [rows, 16]."""
    features: Tensor
    """The front's outputs [rows, width]."""

    @cached_property
    def positions(self) -> dict[bytes, int]:
        """Each row's position, by its hash."""
        return {key.tobytes(): position for position, key in enumerate(self.keys)}

    def install(self, module: nn.Module) -> None:
        """Make a copy of the model skip its front for every batch whose rows are all known."""
        module.forward = partial(self._forward, module, {})

    def _forward(self, module: nn.Module, traces: dict[bool, list[fx.Node]], x: Tensor) -> Any:
        positions = [self.positions.get(key, -1) for key in keys_of(x)]
        if -1 in positions or x.requires_grad:
            return type(module).forward(module, x)
        mode = module.training
        if mode not in traces:
            traces[mode] = trace(module, self.trained)
        return self.cuts[mode].finish(module, traces[mode], self.features[positions].to(x.device))


@dataclass(frozen=True, eq=False)
class Front:
    """A model's front, ready to run. `module` is a copy in eval mode, and `nodes` is its trace."""

    cuts: dict[bool, FrontCut]
    trained: frozenset[str]
    module: nn.Module
    nodes: list[fx.Node]

    def features(self, x: Tensor, singly: bool = False) -> Tensor:
        """Map inputs [rows, ...] to the front's outputs [rows, width].

        Each pass has one thread, so that its bits do not depend on the number of cores.

        Args:
            x: The inputs.
            singly: Whether each row passes alone, so that no other row can bear on its features.
        """
        cut = self.cuts[False]
        features = torch.empty(len(x), cut.width)
        if singly:
            groups = list(torch.arange(len(x)).split(1))
        else:
            groups = list(groups_by_length(lengths_of(self.module, x), PassSize()))

        def compute(group: Tensor) -> Tensor:
            with torch.no_grad():
                return cut.features(self.module, self.nodes, x[group])

        pool = ThreadPoolExecutor(
            torch.get_num_threads(), initializer=torch.set_num_threads, initargs=(1,)
        )
        with pool, threads(1):
            for group, group_features in zip(groups, pool.map(compute, groups)):
                features[group] = group_features
        return features


def find(new_copy: Callable[[], nn.Module], trained: frozenset[str], x: Tensor) -> Front | None:
    """Return a model's front, if it is costly and the model gives the same through it.

    Args:
        new_copy: Makes a copy of the model that may be run.
        trained: The names of the model's tensors that clients hold.
        x: A batch of inputs [rows, ...] on which both modes are checked.
    """
    # A model whose pass cannot be traced simply has no front.
    with suppress(Exception), seeded("front"), torch.no_grad():
        return _checked_front(new_copy, trained, x)
    return None


def _checked_front(
    new_copy: Callable[[], nn.Module], trained: frozenset[str], x: Tensor
) -> Front | None:
    from torch.utils.flop_counter import FlopCounterMode

    cuts = {}
    features = {}
    for training in (True, False):
        module = new_copy()
        set_mode(module, training)
        _perturb(module, trained)
        nodes = trace(module, trained)
        cuts[training] = _cut(module, nodes, trained, x)
        features[training] = cuts[training].features(module, nodes, x)
        with seeded("either"):
            through_cut = cuts[training].finish(module, nodes, features[training])
        with seeded("either"):
            if not _agree(through_cut, type(module).forward(module, x.clone())):
                return None

    # From here on, `module` and `nodes` are those of eval mode.
    with FlopCounterMode(display=False) as counter:
        last_row_alone = cuts[False].features(module, nodes, x[-1:])
    if counter.get_total_flops() < WORTH_FLOPS and not hasattr(module, "lengths"):
        return None
    if _agree(features[True], features[False]) and _agree(last_row_alone, features[False][-1:]):
        return Front(cuts, trained, module, nodes)
    return None


def _perturb(module: nn.Module, trained: Collection[str]) -> None:
    """Add noise to the trained parameters, since a layer that starts at zero hides its input."""
    for key, parameter in module.named_parameters():
        if key in trained:
            parameter.add_(0.01 * torch.randn_like(parameter))


def _agree(output: Any, reference: Any) -> bool:
    """Say whether each tensor of an output is within a thousandth of the reference's."""
    return all(
        actual.shape == expected.shape and (actual - expected).norm() <= 1e-3 * expected.norm()
        for actual, expected in zip(leaves_of(output), leaves_of(reference), strict=True)
        if isinstance(expected, Tensor)
    )
