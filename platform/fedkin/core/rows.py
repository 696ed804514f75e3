"""Input rows: one array or file for the whole federation, and views of it by index."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedkin.core import devices
from fedkin.core.row_file import RowFile

Kind = Literal["image", "features", "tokens"]
CPU = torch.device("cpu")
VOCABULARY = 4096  # the ids that words are hashed to
MAX_SHIFT_PIXELS, MAX_TURN_DEGREES, FEATURE_NOISE, TOKEN_DROP = 2.0, 10.0, 0.1, 0.1


def decode(stored: Tensor, kind: Kind) -> Tensor:
    """What a model sees of stored rows: byte pixels become [-1, 1], tokens int64 and all else float32."""
    if kind == "tokens":
        return stored.long()
    if kind == "image" and stored.dtype == torch.uint8:
        return stored.float().div_(127.5).sub_(1)
    return stored.float()


@dataclass(frozen=True, eq=False)
class Inputs:
    """Every input of a federation, without labels."""

    stored: Tensor | RowFile
    kind: Kind
    turns: Tensor | None = None
    """Quarter turns of each image, applied as it is read."""
    spread: Tensor | None = None
    """Each feature's standard deviation in the pool, which scales augmentation."""
    device: torch.device = CPU
    """Where batches are wanted."""

    @property
    def home(self) -> torch.device:
        """Where the rows are, and so where their numbers are wanted."""
        return self.stored.device if isinstance(self.stored, Tensor) else CPU

    @property
    def spatial_axes(self) -> tuple[int, ...]:
        """The axes of a batch along which its pixels lie. Only images have any."""
        return (2, 3) if self.kind == "image" else ()

    @property
    def is_flat(self) -> bool:
        """Whether each row is a plain vector of features, as a table's rows are."""
        return self.kind == "features" and len(self.stored.shape) == 2

    def are_masks(self, targets: Tensor) -> bool:
        """Return whether the targets hold a class for each pixel, and so move with the images."""
        return bool(self.spatial_axes) and targets.dim() == 1 + len(self.spatial_axes)

    def to(self, device: torch.device) -> Inputs:
        """Rows that would crowd the device stay where they are, and cross batch by batch."""
        stored, device = self.stored, torch.empty(0, device=device).device
        if isinstance(stored, Tensor) and stored.nbytes <= devices.room(device) // 4:
            stored = stored.to(device)
        home = replace(self, stored=stored).home
        turns, spread = (
            None if x is None else x.to(place)
            for x, place in ((self.turns, home), (self.spread, device))
        )
        return Inputs(stored, self.kind, turns, spread, device)

    def take(self, index: Tensor | np.ndarray) -> Tensor:
        index, stored = torch.as_tensor(index, device=self.home), self.stored
        x = (
            stored.index_select(0, index)
            if isinstance(stored, Tensor)
            else torch.from_numpy(stored.read(index.numpy()))
        )
        if self.turns is not None:
            x = turn(x, self.turns[index])
        return decode(x.to(self.device, non_blocking=True), self.kind)

    def noise(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """The randomness that `augment` needs for `count` rows."""
        if self.kind == "image":
            return rng.uniform(-1, 1, (count, 3)).astype(np.float32)
        draw = rng.random if self.kind == "tokens" else rng.standard_normal
        return draw((count, *self.stored.shape[1:]), dtype=np.float32)

    def augment(self, x: Tensor, noise: np.ndarray, mode: str = "bilinear") -> Tensor:
        """Images are shifted and turned, features get Gaussian noise, and some tokens become padding."""
        u = torch.from_numpy(noise).to(x.device, non_blocking=True)
        if self.kind == "tokens":
            return x * (u >= TOKEN_DROP)
        if self.kind == "features":
            return x + FEATURE_NOISE * u * (1.0 if self.spread is None else self.spread)
        height, width = x.shape[-2:]
        angle = u[:, 0] * math.radians(MAX_TURN_DEGREES)
        cos, sin, shift = angle.cos(), angle.sin(), 2 * MAX_SHIFT_PIXELS * u[:, 1:]
        affine = [
            cos,
            -sin * height / width,
            shift[:, 0] / width,
            sin * width / height,
            cos,
            shift[:, 1] / height,
        ]
        grid = F.affine_grid(
            torch.stack(affine, 1).view(-1, 2, 3), list(x.shape), align_corners=False
        )
        return F.grid_sample(x, grid, mode=mode, padding_mode="border", align_corners=False)

    def augment_pair(self, x: Tensor, y: Tensor, noise: np.ndarray) -> tuple[Tensor, Tensor]:
        """Augment labelled rows. Masks move with their images."""
        if self.are_masks(y):
            y = self.augment(y[:, None].float(), noise, "nearest")[:, 0].long()
        return self.augment(x, noise), y


def turn(images: Tensor, turns: Tensor) -> Tensor:
    """Turn each square image or mask by its own number of quarter turns."""
    turns = turns.view(-1, *[1] * (images.dim() - 1))
    turned = images
    for count in (1, 2, 3):
        turned = torch.where(turns == count, images.rot90(count, (-2, -1)), turned)
    return turned


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of the federation's inputs, with a target for each if they are labelled."""

    index: np.ndarray
    targets: Tensor | None = None

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, positions: np.ndarray | slice) -> Rows:
        return Rows(
            self.index[positions], None if self.targets is None else self.targets[positions]
        )

    def __add__(self, other: Rows) -> Rows:
        return Rows(
            np.concatenate([self.index, other.index]), torch.cat([self.labels, other.labels])
        )

    @property
    def labels(self) -> Tensor:
        if self.targets is None:
            raise ValueError("These rows have no labels; give them targets with `labelled`.")
        return self.targets

    def labelled(self, targets: Tensor) -> Rows:
        """The same rows with other targets: class numbers [rows], or probabilities [rows, classes]."""
        if len(targets) != len(self):
            raise ValueError(f"{len(targets)} targets were given for {len(self)} rows.")
        return replace(self, targets=targets)
