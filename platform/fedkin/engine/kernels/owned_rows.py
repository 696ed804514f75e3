"""Rows of several clients in one batch without padding, each with its own client's weights."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedkin.core.devices import move

MOST_PADDING = 4
"""How many times the real rows a padded batch may have, before a loop over clients is better."""
FEW_ROWS = 4096
"""Up to this many rows, padding costs too little to matter."""


class OwnedRows:
    """Which client each row of a batch belongs to. Nothing here waits for the device.

    Args:
        owners: The slot of each row's client, [rows], in any order.
        width: The number of clients. Some may have no row.
        device: The device of the batch.

    Attributes:
        owners: The same slots, on the device.
    """

    def __init__(self, owners: np.ndarray, width: int, device: torch.device) -> None:
        counts = np.bincount(owners, minlength=width)
        by_client = np.argsort(owners, kind="stable")
        ranks = np.empty_like(by_client)
        ranks[by_client] = np.arange(len(owners)) - np.repeat(counts.cumsum() - counts, counts)

        self.width = width
        self._counts = counts.tolist()
        self._size = max(self._counts)
        indices = np.stack([owners, owners * self._size + ranks, by_client])
        self.owners, self._places, self._by_client = move(torch.from_numpy(indices), device)

    def __len__(self) -> int:
        return len(self.owners)

    def for_each_row(self, stacked: Tensor) -> Tensor:
        """Return each row's own copy [rows, ...] of a tensor [clients, ...]."""
        # An embedding's gradient is added up in a fixed order, which `index_select`'s is not.
        copies = F.embedding(self.owners, stacked.reshape(self.width, -1))
        return copies.view(-1, *stacked.shape[1:])

    def padded(self, x: Tensor) -> Tensor:
        """Sort x [rows, ..., features] into [clients, vectors, features], with zeros as padding."""
        padded = x.new_zeros(self.width * self._size, *x.shape[1:]).index_copy_(0, self._places, x)
        return padded.view(self.width, -1, x.shape[-1])

    def multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return x [rows, ..., in] times the transpose of its owner's matrix, [out, in]."""
        if self.width * self._size <= max(FEW_ROWS, MOST_PADDING * len(x)):
            y = torch.bmm(self.padded(x), weight.mT)
            return y.view(-1, *x.shape[1:-1], y.shape[-1]).index_select(0, self._places)
        parts = x.index_select(0, self._by_client).split(self._counts)
        y = torch.cat([F.linear(part, matrix) for part, matrix in zip(parts, weight)])
        return torch.empty_like(y).index_copy_(0, self._by_client, y)
