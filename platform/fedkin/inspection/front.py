"""A model's frozen, deterministic front part. A row passes it once, and is then recalled by its content.

A row that was not seen before, such as an augmented one, is computed. So a model gives what it gave without this.
"""

import math
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from fedkin.core.seeding import seeded
from fedkin.core.threads import threads
from fedkin.inspection.handling import set_mode, tensors_of

WORTH_FLOPS = 1e6  # for a row; a cheaper front is faster inside a stack
TOKENS_AT_ONCE, FEW_TOKENS, ALIKE, ROWS_AT_ONCE = 1024, 256, 0.85, 32


def alike(module: Any, x: Tensor) -> Iterator[Tensor]:
    """The rows' places in groups of similar length, each a good size for one pass."""
    lengths = (
        module.lengths(x).cpu()
        if hasattr(module, "lengths")
        else torch.full((len(x),), TOKENS_AT_ONCE // ROWS_AT_ONCE)
    )
    ordered, places = lengths.sort(descending=True, stable=True)
    start, sizes = 0, ordered.tolist()
    for end in range(1, len(sizes) + 1):
        padded = (end + 1 - start) * sizes[start]
        if (
            end == len(sizes)
            or padded > TOKENS_AT_ONCE
            or (padded > FEW_TOKENS and sizes[end] < ALIKE * sizes[start])
        ):
            yield places[start:end]
            start = end


def keys_of(x: Tensor) -> list[bytes]:
    import xxhash  # training alone needs only torch

    return [xxhash.xxh3_128_digest(row.data) for row in x.detach().cpu().contiguous().numpy()]


def _owns(path: str, trained: Collection[str]) -> bool:
    return any(key == path or key.startswith(f"{path}.") for key in trained)


class _Tracer(fx.Tracer):
    """It looks only into modules that have both frozen and trained tensors."""

    def __init__(self, trained: Collection[str]) -> None:
        super().__init__()
        self.trained, self.proxy_buffer_attributes = trained, True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        mixed = len({f"{module_qualified_name}.{key}" in self.trained for key in tensors_of(m)}) > 1
        return not mixed or super().is_leaf_module(m, module_qualified_name)


def _traced(module: nn.Module, trained: Collection[str]) -> list[fx.Node]:
    with seeded("tracing"):
        return list(_Tracer(trained).trace(module).nodes)


def _value(module: nn.Module, node: Any, values: dict[fx.Node, Any]) -> Any:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op in ("output", "placeholder"):
        return args[0]
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    target = node.target if node.op == "call_function" else attrgetter(node.target)(module)
    return target if node.op == "get_attr" else target(*args, **kwargs)


class Cut(NamedTuple):
    """Of the pass in one mode, by the places of its steps."""

    front: list[int]
    rest: list[int]
    handed: list[tuple[int, tuple[int, ...], torch.dtype]]
    """What the rest reads of the front: each value's step, and its shape and type in one row."""

    @property
    def width(self) -> int:
        return sum(math.prod(shape) for _, shape, _ in self.handed)

    def features(self, module: nn.Module, nodes: list[fx.Node], x: Tensor) -> Tensor:
        values = {nodes[0]: x.clone()}
        for place in self.front[1:]:
            values[nodes[place]] = _value(module, nodes[place], values)
        return torch.cat(
            [values[nodes[place]].reshape(len(x), -1).float() for place, *_ in self.handed], 1
        )

    def finish(self, module: nn.Module, nodes: list[fx.Node], z: Tensor) -> Any:
        parts = z.split([math.prod(shape) for _, shape, _ in self.handed], 1)
        values = {
            nodes[i]: x.reshape(-1, *shape).to(kind, copy=True)
            for (i, shape, kind), x in zip(self.handed, parts)
        }
        for place in self.rest:
            values[nodes[place]] = _value(module, nodes[place], values)
        return values[nodes[-1]]


def _cut(module: nn.Module, nodes: list[fx.Node], trained: Collection[str], x: Tensor) -> Cut:
    values, later, of_rows = {nodes[0]: x.clone()}, {nodes[-1]}, {nodes[0]}
    for node in nodes[1:-1]:
        state, values[node] = torch.get_rng_state(), _value(module, node, values)
        learns = node.op in ("call_module", "get_attr") and _owns(str(node.target), trained)
        if (
            learns
            or not torch.get_rng_state().equal(state)
            or later.intersection(node.all_input_nodes)
        ):
            later.add(node)
        if of_rows.intersection(node.all_input_nodes):
            of_rows.add(node)
    front, handed = [place for place, node in enumerate(nodes) if node not in later], []
    for place in reversed(front):
        if later.intersection((node := nodes[place]).users):
            if (
                node in of_rows
                and isinstance(value := values[node], Tensor)
                and value.shape[:1] == x.shape[:1]
            ):
                handed.append((place, tuple(value.shape[1:]), value.dtype))
            else:  # a constant or a size, which the rest makes again
                later.add(node)
    return Cut(front, [place for place, node in enumerate(nodes) if node in later], handed)


@dataclass(frozen=True, eq=False)
class Recalled:
    """What a front gave for some rows."""

    cuts: dict[bool, Cut]
    trained: frozenset[str]
    keys: np.ndarray
    features: Tensor

    @cached_property
    def places(self) -> dict[bytes, int]:
        return {key.tobytes(): place for place, key in enumerate(self.keys)}

    def install(self, module: nn.Module) -> None:
        module.forward = partial(self._forward, module, {})

    def _forward(self, module: nn.Module, traces: dict[bool, list[fx.Node]], x: Tensor) -> Any:
        places = [self.places.get(key, -1) for key in keys_of(x)]
        if -1 in places or x.requires_grad:
            return type(module).forward(module, x)
        if module.training not in traces:
            traces[module.training] = _traced(module, self.trained)
        return self.cuts[module.training].finish(
            module, traces[module.training], self.features[places].to(x.device)
        )


@dataclass(frozen=True, eq=False)
class Front:
    cuts: dict[bool, Cut]
    trained: frozenset[str]
    module: nn.Module
    nodes: list[fx.Node]

    def features(self, x: Tensor, singly: bool = False) -> Tensor:
        """Each pass has one thread, so that its bits do not depend on the number of cores.

        With `singly`, each row has a pass of its own, so that no other row can bear on its features.
        """
        found = torch.empty(len(x), self.cuts[False].width)
        groups = list(torch.arange(len(x)).split(1) if singly else alike(self.module, x))

        def of(group: Tensor) -> Tensor:
            with torch.no_grad():
                return self.cuts[False].features(self.module, self.nodes, x[group])

        pool = ThreadPoolExecutor(
            torch.get_num_threads(), initializer=torch.set_num_threads, initargs=(1,)
        )
        with pool, threads(1):
            for group, own in zip(groups, pool.map(of, groups)):
                found[group] = own
        return found


def find(copy: Callable[[], nn.Module], trained: frozenset[str], x: Tensor) -> Front | None:
    """None unless the front is costly, and the model gives through it what it gives whole, in both modes."""
    from torch.utils._pytree import tree_leaves
    from torch.utils.flop_counter import FlopCounterMode

    def same(a: Any, b: Any) -> bool:
        pairs = zip(tree_leaves(a), tree_leaves(b), strict=True)
        return all(
            p.shape == q.shape and (p - q).norm() <= 1e-3 * q.norm()
            for p, q in pairs
            if isinstance(q, Tensor)
        )

    with (
        suppress(Exception),
        seeded("front"),
        torch.no_grad(),
    ):  # a pass that cannot be followed stays as it is
        cuts, seen = {}, []
        for training in (True, False):
            set_mode(module := copy(), training)
            for key, value in module.named_parameters():
                if key in trained:  # a layer that starts at zero would hide what it is given
                    value.add_(0.01 * torch.randn_like(value))
            cuts[training] = cut = _cut(module, nodes := _traced(module, trained), trained, x)
            seen.append(cut.features(module, nodes, x))
            with seeded("either"):
                through = cut.finish(module, nodes, seen[-1])
            with seeded("either"):
                if not same(through, type(module).forward(module, x.clone())):
                    return None
        with FlopCounterMode(display=False) as counter:
            alone = cut.features(module, nodes, x[-1:])
        costly = counter.get_total_flops() >= WORTH_FLOPS or hasattr(module, "lengths")
        if costly and same(*seen) and same(alone, seen[-1][-1:]):
            return Front(cuts, trained, module, nodes)
    return None
