"""Has one client's passes on a GPU draw the dropout masks that it would draw in a stack."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedkin.engine.device_policy import has_torch_internals
from fedkin.engine.keyed_masks import KeyedMasks, keys_of


class EagerDropout:
    """The dropout of one call of `train`. On a CPU it does nothing, and torch draws the masks."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Without torch's internals there are no stacks to agree with.
        self._is_keyed = device.type != "cpu" and has_torch_internals()
        self._masks: KeyedMasks | None = None
        self._without_dropout: set[Hashable] = set()

    def plain_attention(self) -> AbstractContextManager[None]:
        """Return a context without fused attention, which would draw masks of its own."""
        return sdpa_kernel(SDPBackend.MATH) if self._is_keyed else nullcontext()

    def seed(self, seed: int) -> None:
        """Begin the masks of a step."""
        if self._is_keyed:
            self._masks = KeyedMasks(keys_of([seed], self._device))

    @contextmanager
    def in_pass(self, network: Hashable) -> Iterator[None]:
        """Surround a pass. A network that drew no mask the first time is not slowed down again."""
        masks = self._masks
        if masks is None or network in self._without_dropout:
            yield
            return
        from fedkin.engine.torch_internals import DropoutFrom

        draws_before = masks.draws
        with DropoutFrom(lambda shape, keep: masks.draw(shape, keep)[0]):
            yield
        if masks.draws == draws_before:
            self._without_dropout.add(network)
