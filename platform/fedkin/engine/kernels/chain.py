"""Whole steps of a small network in one call, with one model at a time in the cache. Its twin is the stack."""

import functools
from collections.abc import Container, Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedkin.core.rows import Inputs, decode
from fedkin.engine.kernels import native
from fedkin.engine.kernels.conv_pool import Geometry
from fedkin.engine.refusals import UnverifiedStack

Kind = IntEnum("Kind", "DENSE POOLED FLATTEN", start=0)
MOST_ROWS = 256  # in a step; BLAS is faster on more
INPUT_FLOATS = 1 << 16  # that torch decodes for one call, which fit beside the weights in the cache
PREDICTED_ROWS = 40


class ChainLayer(NamedTuple):
    kind: Kind
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    tensors: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The key and shape of its weight, and of its bias if it has one."""
    relu: bool = False
    geometry: Geometry | None = None


class Chain:
    """The tables that `chain.c` reads. Make one with `Chain.of`."""

    def __init__(
        self,
        links: Sequence[ChainLayer],
        trained: Container[str],
        kernel: native.Kernel,
        table: Tensor,
    ) -> None:
        self.links, self._kernel, self._table = links, kernel, table
        self._places = {
            key: 2 * i + j
            for i, link in enumerate(links)
            for j, (key, _) in enumerate(link.tensors)
        }
        self._shapes = {key: shape for link in links for key, shape in link.tensors}
        self.trained = [key for key in self._shapes if key in trained]

    @classmethod
    def of(cls, links: Sequence[ChainLayer], trained: Container[str] = ()) -> "Chain | None":
        """None where a kernel is missing."""
        rows = []
        for link in links:
            passes = (
                [link.geometry.forward(), *([link.geometry.backward()] if trained else [])]
                if link.geometry
                else []
            )
            if not all(passes):
                return None
            pairs = (
                [prod(shape) for _, shape in link.tensors],
                [key in trained for key, _ in link.tensors],
                [kernel.address for kernel in passes if kernel],
            )
            head = link.kind, prod(link.inputs), prod(link.outputs), link.inputs[0], link.relu
            rows.append([*head, *(value for pair in pairs for value in [*pair, 0, 0][:2])])
        kernel = native.kernel("chain", []) if links else None
        return (
            cls(links, trained, kernel, torch.from_numpy(np.array(rows, np.int64)))
            if kernel
            else None
        )

    def predict(
        self, models: Sequence[Mapping[str, Tensor]], inputs: Inputs, rows: Sequence[np.ndarray]
    ) -> Tensor:
        """Each model's outputs for its rows, end to end."""
        tensors, held = (
            np.zeros((len(models), 2 * len(self.links), 3), np.int64),
            dict[int, tuple[int, Tensor]](),
        )
        for key, place in self._places.items():
            tensors[:, place, 0] = self._addresses(key, models, held)
        steps = [
            (model, min(PREDICTED_ROWS, len(own) - start), 0, 0)
            for model, own in enumerate(rows)
            for start in range(0, len(own), PREDICTED_ROWS)
        ]
        out = torch.empty(sum(map(len, rows)), *self.links[-1].outputs)
        for given, part in self._calls(tensors, np.array(steps), inputs, np.concatenate(rows)):
            self._kernel(*given, None, None, out[part], None)
        return out

    def train(
        self,
        starts: Sequence[Mapping[str, Tensor]],
        anchors: Sequence[Mapping[str, Tensor]],
        rates: tuple[float, float, float],
        inputs: Inputs,
        rows: np.ndarray,
        labels: np.ndarray,
        lengths: Sequence[Sequence[int]],
        divisors: np.ndarray,
    ) -> tuple[dict[str, Tensor], np.ndarray, np.ndarray]:
        """The trained tensors [models, ...], each row's loss, and which models are finite.

        The rows of all models' batches lie end to end. A step adds rates · (gradient, −weight, anchor − weight).
        The gradient is that of the sum of the batch's losses, over the step's entry of `divisors`.
        """
        count, ends = len(starts), {}
        tensors, held = (
            np.zeros((count, 2 * len(self.links), 3), np.int64),
            dict[int, tuple[int, Tensor]](),
        )
        for key, place in self._places.items():
            tensors[:, place, 0] = self._addresses(key, starts, held)
            if key in self.trained:
                first, *rest = self._shapes[key]
                end = torch.empty(count, first, *rest[1:], *rest[:1])
                tensors[:, place, 1] = end.data_ptr() + np.arange(count) * (end.nbytes // count)
                tensors[:, place, 2] = (
                    self._addresses(key, anchors, held) if anchors and key in anchors[0] else 0
                )
                ends[key] = end.movedim(-1, 2) if rest[1:] else end
        steps, last = (
            np.zeros((sum(map(len, lengths)), 4), np.int64),
            np.cumsum(list(map(len, lengths))) - 1,
        )
        steps[:, 0], steps[:, 1] = (
            np.repeat(range(count), list(map(len, lengths))),
            np.concatenate(lengths),
        )
        steps[last, 2] = True
        steps[:, 3] = divisors
        targets, factors = torch.from_numpy(labels), torch.tensor(rates)
        losses, checks = torch.empty(len(rows)), torch.zeros(count)
        for given, part in self._calls(tensors, steps, inputs, rows):
            self._kernel(*given, native.Indices(targets[part]), factors, losses[part], checks)
        return ends, losses.numpy(), checks.numpy() == 0

    def _addresses(
        self, key: str, models: Sequence[Mapping[str, Tensor]], held: dict[int, tuple[int, Tensor]]
    ) -> list[int]:
        """`held` keeps alive the copies that lie as the kernels want them."""
        values, shape = [model[key] for model in models], self._shapes[key]
        for value in {id(value): value for value in values}.values():
            if value.shape != shape or not value.is_cpu:
                raise UnverifiedStack(
                    f"it is given {key} with shape {tuple(value.shape)} on {value.device}"
                )
            if id(value) not in held:
                laid = (value.movedim(1, -1) if len(shape) > 2 else value).contiguous()
                held[id(value)] = native.address_of(laid), laid
        return [held[id(value)][0] for value in values]

    def _calls(
        self, tensors: np.ndarray, steps: np.ndarray, inputs: Inputs, rows: np.ndarray
    ) -> Iterator[tuple[tuple[native.Argument, ...], slice]]:
        """The kernel's first arguments and the places of their rows: of all, where it can read them as they lie."""
        first, stored, bounds = (
            self.links[0],
            inputs.stored,
            np.concatenate([[0], steps[:, 1].cumsum()]),
        )
        if (
            prod(stored.shape[1:]) != prod(first.inputs)
            or not 0 <= rows.min() <= rows.max() < stored.shape[0]
        ):
            raise UnverifiedStack("it is given rows that the inputs lack")
        model = (
            native.Indices(self._table),
            len(self.links),
            native.Indices(torch.from_numpy(tensors)),
        )
        index, table = torch.from_numpy(rows.astype(np.int64, copy=False)), torch.from_numpy(steps)
        plain = (
            isinstance(stored, Tensor)
            and stored.is_cpu
            and stored.is_contiguous()
            and inputs.turns is None
        )
        if plain and isinstance(stored, Tensor) and stored.dtype in (torch.uint8, torch.float32):
            given = (
                stored.data_ptr(),
                _decoded(inputs.kind) if stored.dtype == torch.uint8 else None,
            )
            yield (
                (*model, native.Indices(table), len(steps), *given, native.Indices(index)),
                slice(None),
            )
            return
        groups = bounds[:-1] // max(1, INPUT_FLOATS // prod(first.inputs))
        for start, end in pairwise(
            [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(steps)]
        ):
            x = inputs.take(index[part := slice(int(bounds[start]), int(bounds[end]))]).contiguous()
            yield (
                (
                    *model,
                    native.Indices(table[start:end]),
                    end - start,
                    x,
                    None,
                    native.Indices(torch.arange(len(x))),
                ),
                part,
            )


@functools.cache
def _decoded(kind: Any) -> Tensor:
    """What each byte stands for."""
    return decode(torch.arange(256).byte(), kind)
