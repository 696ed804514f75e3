"""What the sites agree on before training, and what each says towards it. The same types check both ends."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import pydantic

from fedkin.data.settings import Data, Split
from fedkin.data.tabular.columns import Field
from fedkin.sites.protocol.masked_sums import MaskedValues
from fedkin.tasks.task import Task

Count = Annotated[int, pydantic.Field(ge=0, le=100_000_000)]
Sizes = tuple[Count, Count, Count]
"""Of training, validation and test."""


@dataclass(frozen=True)
class Member:
    name: str
    digest: str
    """Of its file, under the sites' secret."""
    people: Sizes
    """As its file splits them. A person is a row, unless `split.by` groups them."""


@dataclass(frozen=True)
class Agreement:
    """It is filled in step by step, from the top."""

    data: Data
    split: Split
    seed: int = 0
    members: list[Member] = field(default_factory=list)
    pool: str | None = None
    """The digest of the public file."""
    fields: list[Field] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    positive: int | None = None
    sizes: list[Sizes] = field(default_factory=list)
    """Each member's rows."""
    events: list[int | None] = field(default_factory=list)
    """Each member's rows with the outcome, unless those or the others are few."""
    columns: list[dict[str, Any]] = field(default_factory=list)
    """What `Preprocessing` has fitted for each of the `fields`."""
    scale: tuple[float, float] | None = None
    """The mean and deviation of a measured label."""
    balance: list[Count] | None = None
    """Under `class_weights: balanced`, the training rows of each class; or of each outcome's no, and then yes."""

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members]

    @property
    def task(self) -> type[Task]:
        """The class of the task, for its declarations."""
        return self.data.task_type


@dataclass(frozen=True)
class Survey:
    """A site's file, as the config reads it."""

    member: Member
    fields: list[Field]
    empty: list[str]
    """The columns without a value."""
    known: list[str]
    """Those of the columns that the config names which it has."""
    classes: list[str]
    """Those of enough people."""
    pool: str | None
    unlabelled: bool = False
    """Whether rows were left out for want of a label."""
    noted: bool = False
    """Whether the site's own console has notices of the file."""


@dataclass(frozen=True)
class Outline:
    """A site's rows under one split."""

    sizes: Sizes
    events: int | None
    categories: list[list[str]]
    """For each field, those of enough people."""
    gaps: list[bool]
    enough: list[bool]
    """Whether enough people have a value."""


@dataclass(frozen=True)
class MaskedSumsReply:
    hidden: MaskedValues
