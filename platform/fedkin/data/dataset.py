"""Labelled rows before they are dealt to clients."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fedkin.core.errors import InputError
from fedkin.core.row_file import RowFile
from fedkin.core.rows import Kind
from fedkin.data import labels, sentinels
from fedkin.data.tabular.columns import Column
from fedkin.data.tabular.leaks import Leak, find_leaks
from fedkin.data.tabular.preprocessing import Preprocessing
from fedkin.storage import packs
from fedkin.tasks import TASKS
from fedkin.tasks.task import Task

MAX_CLASSES = 10_000


@dataclass(frozen=True, eq=False)
class Dataset:
    inputs: np.ndarray | RowFile | list[Column]
    """An array [rows, ...], or a table whose preprocessing is yet to be fitted."""
    kind: Kind
    labels: np.ndarray
    """Class numbers [rows], masks [rows, height, width], or what the task that it `learns` takes."""
    label_names: list[str]
    """One for each of a model's outputs."""
    clients: np.ndarray | None = None
    client_names: list[str] = field(default_factory=list)
    own_test: int = 0
    """The last so many rows are the source's own test set."""
    notices: list[str] = field(default_factory=list)
    whole_numbers: bool = False
    """Whether the inputs came as an array of integers, which may be token ids."""
    groups: np.ndarray | None = None
    """A number for each row. Rows with one number, such as a patient's or a volume's, are never split."""
    parts: np.ndarray | None = None
    """Each row's part, as `folders.PARTS` numbers them, if the data says how it is split."""
    split_by: tuple[str | None, str | None] = (None, None)
    """The `split.by` and `split.column` that those two were read from."""
    learns: str | None = None
    """The task, if it is not plain from the labels' shape."""
    positive: int | None = None
    """Of two classes, the outcome."""
    origins: np.ndarray | None = None
    """Each row's number in the source, if some rows were left out."""
    known_digest: str | None = None
    cache: str | None = None
    """Of a large table, the folder in which it is prepared."""
    from_table: bool = False
    """Whether images came with a table's columns."""
    from_files: bool = False
    """Whether images were decoded, and so can be again at another size."""
    sliding: bool = False
    """Whether each text is a window that ends with the one character to predict, as in LEAF's Shakespeare."""
    vocabulary: int = 0
    read_by: Preprocessing | None = None
    """What made the inputs, if that was a tokenizer or a pretrained model's image processor."""

    def __post_init__(self) -> None:
        if self.task.events(self.labels) == 0:
            raise InputError(
                "No row has the outcome, so there is nothing to learn. Check data.label."
            )
        if self.task.has_classes and not 2 <= len(self.label_names) <= MAX_CLASSES:
            count = len(self.label_names)
            raise InputError(
                f"The labels have {count} different value(s); fedkin takes 2 to {MAX_CLASSES:,} classes."
            )

    @cached_property
    def task(self) -> Task:
        kind = TASKS[self.learns or ("segmentation" if self.labels.ndim == 3 else "classification")]
        own: dict[str, Any] = {} if self.positive is None else {"positive": self.positive}
        own |= {"vocabulary": self.vocabulary} if self.vocabulary else {}
        return kind(tuple(self.label_names), **own)

    @cached_property
    def leaks(self) -> list[Leak]:
        """The columns of a table that give the outcome away, if the models get them."""
        if not isinstance(self.inputs, list):
            return []
        return find_leaks(self.inputs, type(self.task), self.labels, self.groups)

    @cached_property
    def digest(self) -> str:
        """Of the content, so that the same table saved in another way is the same data."""
        if self.known_digest:
            return self.known_digest
        inputs: Any = (
            list(map(Column.content, self.inputs)) if isinstance(self.inputs, list) else self.inputs
        )
        inputs = _scanned(inputs) if isinstance(inputs, RowFile) else inputs
        content = [
            inputs,
            self.labels,
            self.label_names,
            self.clients,
            self.client_names,
            self.own_test,
        ]
        return packs.digest([*content, self.groups, self.parts, self.task.name])


def _require_finite(x: np.ndarray, first: int = 0) -> None:
    if not np.isfinite(x).all():
        row, *place = map(int, np.argwhere(~np.isfinite(x))[0])
        raise InputError(
            f"The inputs have a value that is not finite in row {first + row}, at {place}."
        )


def _scanned(file: RowFile) -> packs.Hashed:
    """The one pass over all of a file's rows, which also checks them."""
    content = hashlib.sha256()
    for rows in file.blocks():
        content.update((x := file.converted(raw := file.raw(rows))).data)
        if x.dtype.kind == "f":
            _require_finite(x, int(rows[0]))
        if raw.dtype.kind in "iu" and raw.itemsize > 2 and not (raw.astype(x.dtype) == raw).all():
            raise InputError(
                f"{file.path} has whole numbers too large for {x.dtype}. Save it as floats; for ids, set data.tokens."
            )
    return packs.Hashed(file.dtype, file.shape, content.hexdigest())


def numbered(values: Any) -> tuple[np.ndarray, list[str]]:
    """Each value's number among the sorted distinct values, and those as text."""
    array = np.asarray(values)
    if array.dtype.kind == "f":
        if not np.isfinite(array).all() or (array != array.round()).any():
            raise InputError(
                "Classes and names must be whole numbers or text. For a measurement, set data.task=regression."
            )
        array = array.astype(np.int64)
    distinct, numbers = renumbered(array.astype(str) if array.dtype.kind in "OS" else array)
    small = np.uint8 if array.ndim > 1 and len(distinct) <= 256 else np.int64
    return numbers.reshape(array.shape).astype(small, copy=False), [
        str(value) for value in distinct
    ]


def renumbered(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct values, and each value's place among them. Small whole numbers need no sort."""
    if (
        values.dtype.kind not in "iu"
        or not values.size
        or not 0 <= values.min() <= values.max() < 4 * values.size
    ):
        return np.unique(values, return_inverse=True)
    present = np.zeros(int(values.max()) + 1, bool)
    present[values] = True
    return np.flatnonzero(present), (present.cumsum() - 1)[values]


def as_inputs(values: Any, tokens: bool = False) -> tuple[np.ndarray, Kind]:
    """An array as fedkin stores it: bytes left as bytes, and other numbers as float32 unless they are token ids."""
    x = np.asarray(values)
    if x.dtype.kind not in "biuf" or x.ndim < 1 or not x.size:
        raise InputError(
            f"Inputs must be a non-empty array of numbers, not {x.dtype} of shape {x.shape}."
        )
    if tokens:
        if x.dtype.kind not in "iu":
            raise InputError(
                "Token ids must be whole numbers [rows, length], or come from a table's text column."
            )
        small = x.min() >= -(2**31) and x.max() < 2**31
        return (x if x.ndim > 1 else x[:, None]).astype(np.int32 if small else np.int64), "tokens"
    if x.dtype != np.uint8:
        with np.errstate(over="ignore"):
            x = x.astype(np.float32, copy=False)
        _require_finite(x)
    if x.ndim == 1 or (x.ndim == 3 and x.dtype == np.uint8):
        x = x[:, None]
    return np.require(x, requirements=["C", "W"]), "image" if x.ndim == 4 else "features"


def _channels_first(x: np.ndarray, channels: str | None, notices: list[str]) -> np.ndarray:
    if x.ndim != 4 or channels == "first" or not (channels or x.shape[3] <= 4 < x.shape[1]):
        return x
    if channels is None:
        notices.append(
            f"Rows of shape {x.shape[1:]} are taken as images with the channels last, so the model gets"
            f" {(x.shape[3], *x.shape[1:3])}. data.channels=first leaves them as they are, and =last confirms it."
        )
    return x.transpose(0, 3, 1, 2)


def from_arrays(
    x: Any,
    y: Any,
    client: Any = None,
    own_test: int = 0,
    tokens: bool = False,
    channels: str | None = None,
    learns: str | None = "classification",
    trusted: bool = True,
) -> Dataset:
    """`learns` is None where nobody has said whether the labels are classes.

    Unless the labels are `trusted`, a code for missing among them is refused.
    """
    y, notices = np.asarray(y), list[str]()
    y = y[:, 0] if y.ndim in (2, 4) and y.shape[1] == 1 else y
    file, given = (x, x.read(np.arange(1))) if isinstance(x, RowFile) else (None, np.asarray(x))
    x = given if tokens else _channels_first(given, channels, notices)
    inputs: np.ndarray | RowFile
    inputs, kind = as_inputs(x[:, None] if y.ndim == x.ndim == 3 else x, tokens)
    if file is not None:  # every row is read as the first was
        shape = (len(file), *inputs.shape[1:])
        inputs = replace(
            file, dtype=np.dtype(inputs.dtype).name, shape=shape, channels_last=x is not given
        )
    whole = x.dtype.kind in "iu" and kind == "features"
    if whole and x.itemsize > 2 and max(int(x.max()), -int(x.min())) > 1 << 24:
        notices.append(
            "The inputs have whole numbers too large for float32 to hold exactly. If they are ids, set data.tokens."
        )
    if learns and TASKS[learns].predicts_tokens:
        raise InputError("next-token needs text: a table with data.text, or LEAF's JSON.")
    if learns and not TASKS[learns].has_classes:
        y, label_names = labels.measured(task := TASKS[learns], y)
        if not task.has_flags and not trusted:
            labels.refuse_sentinel("y", sentinels.among(y[:, 0] if task.has_times else y))
    elif y.ndim == 1 or (y.ndim == 3 and y.shape[1:] == inputs.shape[2:]):
        y, label_names = numbered(y)
        if not trusted:
            labels.refuse_sentinel("y", labels.sentinel_class(label_names))
        notices, learns = (
            notices + ([] if learns else labels.doubts("The label", y, label_names)),
            None,
        )
    else:
        raise InputError(
            f"Labels must be a class for each row, or a mask for each image, not of shape {y.shape}."
            " Others need data.task: multilabel or survival."
        )
    if len(y) != len(inputs) or (client is not None and len(client) != len(y) - own_test):
        named = "" if client is None else f" and {len(client)} client names"
        raise InputError(f"There are {len(inputs)} inputs but {len(y)} labels{named}.")
    clients, names = (None, []) if client is None else numbered(client)
    return Dataset(
        inputs, kind, y, label_names, clients, names, own_test, notices, whole, learns=learns
    )
