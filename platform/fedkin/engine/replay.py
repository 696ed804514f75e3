"""Repeats a step as one CUDA graph. A small step takes Python several times as long to issue as a GPU to run."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fedkin.engine.stacks import Stacked

FEWEST_STEPS = 6  # below this, recording costs more than it saves
Carry = tuple[Stacked, ...]
Step = Callable[..., tuple[Carry, Sequence[Tensor]]]
"""From what it carries and some tensors, to what it carries next and the terms of the loss."""


def is_stateless(function: Any) -> bool:
    """A replay runs no Python, so a closure or an object that might count its calls is never recorded."""
    owner = getattr(function, "__self__", None)
    return function is None or getattr(getattr(owner, "__dataclass_params__", None), "frozen", False)


class Watch(TorchDispatchMode):
    """Finds out whether work stays on the device: a replay would repeat the same draws and the same host values."""

    self_contained = True

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        tags = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        tensors = (x for x in pytree.tree_leaves((args, kwargs, result)) if isinstance(x, Tensor))
        if not tags.isdisjoint(operation.tags) or any(x.is_cpu for x in tensors):
            self.self_contained = False
        return result


class _Recorder:
    """Graphs hand their memory on, which lasts as long as the latest of them."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.graph: torch.cuda.CUDAGraph | None = None

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self.graph.pool() if self.graph else None, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        self.graph = graph
        return graph.replay, result


_recorder = functools.cache(_Recorder)


class Repeater:
    """Takes the steps of one stack."""

    def __init__(self, step: Step, carry: Carry, may_record: bool) -> None:
        self.step, self.carry, self._may_record, self._watched = step, carry, may_record, False

    def repeat(self, inputs: Iterator[Sequence[Tensor]], count: int) -> Iterator[Sequence[Tensor]]:
        """Take `count` steps that differ only in the values of their inputs. Each one's terms last until the next."""
        if self._may_record and count >= FEWEST_STEPS:
            given = next(inputs)
            yield self._take(given) if self._watched else self._watch(given)  # which also warms the libraries up
            if self._may_record:
                yield from self._replay([x.clone() for x in given], inputs)
        yield from map(self._take, inputs)

    def _take(self, given: Sequence[Tensor]) -> Sequence[Tensor]:
        self.carry, terms = self.step(self.carry, *given)
        return terms

    def _watch(self, given: Sequence[Tensor]) -> Sequence[Tensor]:
        watch = Watch()
        with watch:
            terms = self._take(given)
        self._watched, self._may_record = True, watch.self_contained
        return terms

    def _replay(self, held: list[Tensor], inputs: Iterator[Sequence[Tensor]]) -> Iterator[Sequence[Tensor]]:
        def in_place() -> Sequence[Tensor]:
            after, terms = self.step(self.carry, *held)
            pairs = itertools.chain(*(a.changes(b) for a, b in zip(self.carry, after, strict=True)))
            for old, new in [(old, new.clone()) for old, new in pairs]:  # a step may swap what it carries
                old.copy_(new)
            return terms

        self.carry = tuple(part.clone() for part in self.carry)
        replay, terms = _recorder(held[0].device).record(in_place)
        for given in inputs:
            for place, value in zip(held, given):
                place.copy_(value)
            replay()
            yield terms
