"""Trees as safetensors with their structure in JSON. Reading one never imports or runs anything."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedkin.core import trees
from fedkin.core.errors import RunError
from fedkin.core.layout import Layout
from fedkin.core.weights import Weights
from fedkin.storage import formats, records

PACK_BYTES = 32 << 20


class Hashed(NamedTuple):
    """In a digest, it stands for an array whose bytes have this SHA-256."""

    dtype: str
    shape: Sequence[int]
    sha256: str

    def __str__(self) -> str:
        return f"torch.{np.dtype(self.dtype).name}{list(self.shape)}{self.sha256}"


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data


def encode(tree: Any, name: Callable[[Tensor], str], homes: bool = True) -> Any:
    """`homes` says where each record's class is from. A digest leaves that out."""
    if isinstance(tree, np.generic):
        tree = tree.item()
    if tree is None or isinstance(tree, bool | int | float | str):
        return tree
    if isinstance(tree, Tensor):
        return {"tensor": name(tree)}
    if isinstance(tree, np.ndarray):
        return {"array": name(torch.from_numpy(np.require(tree, requirements=["C", "W"])))}
    if isinstance(tree, Hashed):
        return {"array": str(tree)}
    if isinstance(tree, Weights):
        return {
            "weights": {key: name(value) for key, value in tree.items()},
            "model": tree.layout.model,
        }
    if isinstance(tree, dict):
        return {
            "dict": [
                [encode(key, name, homes), encode(value, name, homes)]
                for key, value in tree.items()
            ]
        }
    if trees.is_record(tree) or hasattr(tree, "_asdict"):
        fields = trees.fields_of(tree) if trees.is_record(tree) else tree._asdict()
        record = {
            "record": type(tree).__name__,
            "fields": {k: encode(x, name, homes) for k, x in fields.items()},
        }
        return record | {"home": records.home_of(type(tree))} if homes else record
    if isinstance(tree, list | tuple):
        return {
            "list" if isinstance(tree, list) else "tuple": [
                encode(item, name, homes) for item in tree
            ]
        }
    raise RunError(
        f"State cannot hold a {type(tree).__name__}: use Weights, tensors, numbers and strings,"
        " in dataclasses, lists and dicts."
    )


def digest(tree: Any) -> str:
    """SHA-256 of a tree's values and shape."""

    def name(tensor: Tensor) -> str:
        return f"{tensor.dtype}{list(tensor.shape)}{hashlib.sha256(raw_bytes(tensor)).hexdigest()}"

    return hashlib.sha256(
        json.dumps(encode(tree, name, homes=False), sort_keys=True).encode()
    ).hexdigest()


class Packer:
    """Gathers named trees into one pack. A tensor that several of them share is stored once."""

    def __init__(self) -> None:
        self.entries: dict[str, Any] = {}
        self.nbytes = 0
        self._tensors: dict[int, tuple[str, Tensor]] = {}

    def add(self, key: object, tree: Any) -> None:
        self.entries[str(key)] = encode(tree, self._name)

    def _name(self, tensor: Tensor) -> str:
        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = str(len(self._tensors)), tensor
            self.nbytes += tensor.nbytes
        return self._tensors[id(tensor)][0]

    def pack(self) -> bytes:
        import safetensors.torch  # training alone needs only torch

        tensors = {
            k: v.detach().clone(memory_format=torch.contiguous_format)
            for k, v in self._tensors.values()
        }
        # The structure is a tensor because safetensors caps the size of its header.
        structure = json.dumps({"format": formats.PACK.version, "entries": self.entries}).encode()
        tensors["structure"] = torch.frombuffer(bytearray(structure), dtype=torch.uint8)
        return safetensors.torch.save(tensors)


class Shelf:
    """Packs clients' trees as they come, and hands each full pack to `store` with the ids in it."""

    def __init__(self, store: Callable[[bytes, list[int]], None]) -> None:
        self._store, self._packer = store, Packer()

    def add(self, client: int, tree: Any) -> None:
        self._packer.add(client, tree)
        # One tree alone never fills a pack: the next may share all of its tensors.
        if self._packer.nbytes > PACK_BYTES and len(self._packer.entries) > 1:
            self.flush()

    def flush(self) -> None:
        if self._packer.entries:
            self._store(self._packer.pack(), list(map(int, self._packer.entries)))
            self._packer = Packer()


def pack(**entries: Any) -> bytes:
    packer = Packer()
    for key, tree in entries.items():
        packer.add(key, tree)
    return packer.pack()


class Unpacker:
    """Reads packs, given the classes of the records that they may hold. Weights without a layout know no layers."""

    def __init__(self, layouts: Mapping[str, Layout], kinds: Sequence[type] = ()) -> None:
        self.layouts, self.kinds = layouts, kinds

    def __call__(self, data: bytes) -> dict[str, Any]:
        import safetensors.torch

        tensors = safetensors.torch.load(data)
        structure = json.loads(bytes(raw_bytes(tensors["structure"])))
        formats.PACK.check(structure["format"], "This pack of weights")
        return {key: self.decode(node, tensors) for key, node in structure["entries"].items()}

    def decode(self, node: Any, tensors: dict[str, Tensor]) -> Any:
        match node:
            case {"tensor": name}:
                return tensors[name]
            case {"array": name}:
                return tensors[name].numpy()
            case {"weights": names, "model": model}:
                return Weights(
                    {key: tensors[name] for key, name in names.items()},
                    self.layouts.get(model) or Layout(model, (), frozenset()),
                )
            case {"dict": pairs}:
                return {
                    self.decode(key, tensors): self.decode(value, tensors) for key, value in pairs
                }
            case {"list": items}:
                return [self.decode(item, tensors) for item in items]
            case {"tuple": items}:
                return tuple(self.decode(item, tensors) for item in items)
            case {"record": name, "fields": fields}:
                kind = records.find(self.kinds, name, node.get("home"), fields)
                values = {key: self.decode(value, tensors) for key, value in fields.items()}
                return kind(**values) if issubclass(kind, tuple) else trees.record_of(kind, values)
        return node
