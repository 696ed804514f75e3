"""Orders and answers as bytes: a line of JSON, and then perhaps a pack. Both ends check all that they read."""

import functools
import hashlib
import json
from collections.abc import Mapping
from importlib import metadata
from typing import Any, NamedTuple, TypeVar

import pydantic

from fedkin.core import trees
from fedkin.core.errors import RunError
from fedkin.core.numerics import NUMERICS
from fedkin.core.weights import LOOSE, Weights
from fedkin.runtime.setup import RunSetup
from fedkin.storage import formats, packs
from fedkin.user_code.own_code import OwnCode

MOST_BYTES = 256 << 20
Kind = TypeVar("Kind")


class SiteRefusal(RunError):
    """Why a message is not taken. Of all errors only this one's text crosses, so it never quotes a site's data."""


@functools.cache
def release() -> str:
    """Two ends that differ in this could compute different things under one name."""
    versions = f"messages {formats.WIRE.version}, numerics {NUMERICS}"
    if edited := OwnCode().of_files():
        versions += f", code {edited}"
    return f"fedkin {metadata.version('fedkin')} ({versions})"


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(
        kind, config=None if hasattr(kind, "__dataclass_fields__") else {"allow_inf_nan": False}
    )


def typed(kind: type[Kind], value: Any) -> Kind:
    try:
        return _adapter(kind).validate_python(value)  # type: ignore[arg-type]
    except ValueError as error:
        raise SiteRefusal(f"the message holds no valid {kind.__name__}") from error


def _text(value: Any) -> bytes:
    return json.dumps(
        value, default=trees.fields_of, allow_nan=False, separators=(",", ":")
    ).encode()


def name_of(*parts: Any) -> str:
    """A hash of plain values and dataclasses, which is also safe as a file's name."""
    return id_of(_text(parts))


def id_of(message: bytes) -> str:
    return hashlib.sha256(message).hexdigest()[:32]


class Message(NamedTuple):
    head: Mapping[str, Any]
    pack: bytes = b""

    def encode(self) -> bytes:
        data = (
            _text({"format": formats.WIRE.version, "release": release(), **self.head})
            + b"\n"
            + self.pack
        )
        _check_size(data)
        return data


def _check_size(data: bytes) -> None:
    if len(data) > MOST_BYTES:
        raise SiteRefusal(
            f"a message has {len(data) >> 20:,} MiB, and the limit is {MOST_BYTES >> 20}"
        )


def _finite(text: str) -> float:
    if not abs(number := float(text)) < float("inf"):
        raise ValueError(text)
    return number


def decode(data: bytes) -> Message:
    _check_size(data)
    line, _, pack = data.partition(b"\n")
    try:
        head = json.loads(line, parse_constant=_finite, parse_float=_finite)
        theirs = head["release"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise SiteRefusal("the message is damaged, or is not fedkin's") from error
    if theirs != release():
        raise SiteRefusal(
            f"it is from {theirs!s:.80}, and is read by {release()}. Install one release everywhere"
        )
    return Message(head, pack)


def pack(tree: Any) -> bytes:
    try:
        return packs.pack(tree=tree)
    except RunError as error:
        raise SiteRefusal(
            "it sends something other than weights, tensors, numbers and text"
        ) from error


def unpack(data: bytes, setup: RunSetup) -> Any:
    """A tree whose numbers are finite, and whose weights fit the run's models."""

    def fitting(weights: Weights) -> Weights:
        if (model := weights.layout.model) != LOOSE.model:
            known = setup.models[model].initial if model in setup.models else {}
            for key, value in weights.items():
                if key not in known or (value.shape, value.dtype) != (
                    known[key].shape,
                    known[key].dtype,
                ):
                    raise SiteRefusal("the message holds weights that fit no model of the run")
        return weights

    try:
        tree = setup.unpacker()(data)["tree"]
    except Exception as error:  # whatever bytes can do to a parser
        raise SiteRefusal("the message's tensors cannot be read") from error
    trees.map_tensors(lambda tensor: tensor, tree, fitting)
    if not trees.is_finite(tree):
        raise SiteRefusal("the message holds a number that is not finite")
    return tree
