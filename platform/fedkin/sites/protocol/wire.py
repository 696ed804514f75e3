"""Orders and replies as bytes: a line of JSON, and then perhaps a pack of tensors.

Both ends check all that they read.
"""

import functools
import hashlib
import json
import math
from collections.abc import Mapping
from importlib import metadata
from typing import Any, NamedTuple, TypeVar

import pydantic

from fedkin.core import trees
from fedkin.core.errors import InputError, RunError
from fedkin.core.numerics import NUMERICS
from fedkin.core.weights import LOOSE, Weights
from fedkin.runtime.setup import RunSetup
from fedkin.sites.protocol.refusal import SiteRefusal
from fedkin.storage import formats, packs
from fedkin.user_code.library_code import LibraryCode

MOST_BYTES = 256 << 20
Kind = TypeVar("Kind")


class Message(NamedTuple):
    """An order or a reply."""

    head: Mapping[str, Any]
    """Plain values and dataclasses, which travel as JSON."""
    pack: bytes = b""

    def encode(self) -> bytes:
        """Return the message's bytes, which also say which release wrote them."""
        head = {"format": formats.WIRE.version, "release": release(), **self.head}
        data = _json(head) + b"\n" + self.pack
        _check_size(data)
        return data


def decode(data: bytes) -> Message:
    """Read a message, or raise `SiteRefusal` if it is damaged or from another release."""
    _check_size(data)
    line, _, tensors = data.partition(b"\n")
    try:
        head = json.loads(line, parse_constant=_finite_number, parse_float=_finite_number)
        sender = head["release"]
        json.dumps(head, ensure_ascii=False).encode()  # no file could hold half a character
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise SiteRefusal("the message is damaged, or is not fedkin's") from error
    if sender != release():
        raise SiteRefusal(
            f"it is from {sender!s:.80}, and is read by {release()}. Install one release everywhere"
        )
    return Message(head, tensors)


@functools.cache
def release() -> str:
    """Describe this fedkin. Two ends that differ in it could compute different things."""
    versions = f"messages {formats.WIRE.version}, numerics {NUMERICS}"
    edits = LibraryCode().of_files()
    if edits:
        versions += f", code {edits}"
    return f"fedkin {metadata.version('fedkin')} ({versions})"


def typed(kind: type[Kind], value: Any) -> Kind:
    """Return a value from a message's head as a `kind`, or raise `SiteRefusal` if it is none."""
    try:
        return _adapter(kind).validate_python(value)  # type: ignore[arg-type]
    except (ValueError, InputError, RecursionError) as error:
        raise SiteRefusal(f"the message holds no valid {kind.__name__}") from error


def name_of(*parts: Any) -> str:
    """Hash plain values and dataclasses. The result is safe as a file's name."""
    return id_of(_json(parts))


def id_of(message: bytes) -> str:
    """Return a message's id, which is a hash of its bytes."""
    return hashlib.sha256(message).hexdigest()[:32]


def pack(tree: Any) -> bytes:
    """Pack a tree of weights, tensors, numbers and text, or raise `SiteRefusal` for any other."""
    try:
        return packs.pack(tree=tree)
    except RunError as error:
        raise SiteRefusal(
            "it sends something other than weights, tensors, numbers and text"
        ) from error


def unpack(data: bytes, setup: RunSetup) -> Any:
    """Read the tree in a pack.

    Raises:
        SiteRefusal: Unless its numbers are finite, and its weights fit the run's models.
    """
    try:
        tree = setup.unpacker()(data)["tree"]
    except Exception as error:  # whatever bytes can do to a parser
        raise SiteRefusal("the message's tensors cannot be read") from error
    trees.map_tensors(lambda tensor: tensor, tree, functools.partial(checked, setup))
    if not trees.is_finite(tree):
        raise SiteRefusal("the message holds a number that is not finite")
    return tree


def checked(setup: RunSetup, weights: Weights) -> Weights:
    """Return the weights, or raise `SiteRefusal` unless they fit one of the run's models."""
    model = weights.layout.model
    if model == LOOSE.model:
        return weights
    initial = setup.models[model].initial if model in setup.models else {}
    for key, value in weights.items():
        fits = (
            key in initial
            and value.shape == initial[key].shape
            and value.dtype == initial[key].dtype
        )
        if not fits:
            raise SiteRefusal("the message holds weights that fit no model of the run")
    return weights


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    if hasattr(kind, "__dataclass_fields__"):
        return pydantic.TypeAdapter(kind)  # pydantic takes no config for a dataclass
    return pydantic.TypeAdapter(kind, config={"allow_inf_nan": False})


def _json(value: Any) -> bytes:
    text = json.dumps(value, default=trees.fields_of, allow_nan=False, separators=(",", ":"))
    return text.encode()


def _finite_number(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(text)
    return number


def _check_size(data: bytes) -> None:
    if len(data) > MOST_BYTES:
        raise SiteRefusal(
            f"a message has {len(data) >> 20:,} MiB, and the limit is {MOST_BYTES >> 20}"
        )
