"""A pretrained model by its name and revision. This is all of it that messages and results hold."""

import functools
import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedkin.core.errors import InputError
from fedkin.hub.libraries import require

PREFIX = "hf:"
CONTENT = (".json", ".txt", ".model", ".safetensors")


def is_named(source: object) -> bool:
    return isinstance(source, str) and source.startswith(PREFIX)


@contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each library has errors of its own
        cause = " ".join(str(error).split())[:500]
        raise InputError(
            f"Cannot load {what}. fedkin reads only safetensors, and runs no code from the hub. {cause}"
        ) from error


@functools.lru_cache(256)
def _file_hash(path: Path, *_stamp: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").digest()


def _revision_of(folder: Path) -> str:
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} is no folder of a Hugging Face model: it has no config.json.")
    files = {
        path: path.stat()
        for path in sorted(folder.iterdir())
        if path.suffix in CONTENT and path.is_file()
    }
    if not any(path.suffix == ".safetensors" for path in files):
        raise InputError(
            f"{folder} has no .safetensors file, and fedkin unpickles nothing. Save the model anew."
        )
    hashes = (
        _file_hash(path, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for path, x in files.items()
    )
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:32]


@dataclass(frozen=True)
class Base:
    name: str
    """On the hub, or an absolute path."""
    revision: str
    """The commit, or a hash of the folder's files."""

    @classmethod
    def found(cls, source: str, revision: str | None = None) -> "Base":
        """From `hf:NAME`, at a branch, tag or commit."""
        name = source.removeprefix(PREFIX)
        if Path(name).is_absolute():
            if revision not in (None, found := _revision_of(Path(name))):
                raise InputError(
                    f"{name} has changed: its revision is {found}, and {revision} is wanted."
                )
            return cls(name, found)
        if revision and re.fullmatch("[0-9a-f]{40}", revision):
            return cls(name, revision)
        with reading(f"{source}, which is no folder here, from the hub"):
            config = require("huggingface_hub").hf_hub_download(
                name, "config.json", revision=revision
            )
        return cls(name, Path(config).parent.name)

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()

    def load(self, kind: str, **options: Any) -> Any:
        """With one of transformers' `Auto` classes."""
        transformers = require("transformers")
        transformers.logging.disable_progress_bar()
        if self.is_folder:
            self.found(self.name, self.revision)
        with reading(PREFIX + self.name):
            return getattr(transformers, kind).from_pretrained(
                self.name,
                revision=None if self.is_folder else self.revision,
                trust_remote_code=False,
                **options,
            )


@functools.cache
def tokenizer(base: Base) -> Any:
    found = base.load("AutoTokenizer")
    if len(found) <= len(found.all_special_ids):  # transformers makes an empty one up
        remedy = (
            "Save it there with tokenizer.save_pretrained"
            if base.is_folder
            else "Or it could not be downloaded"
        )
        raise InputError(f"{PREFIX}{base.name} has no tokenizer. {remedy}.")
    return found


@dataclass(frozen=True, eq=False)
class Pictures:
    """A model's own image processor, as its resizing and cropping, which give bytes, and then a scale and a shift."""

    processor: Any
    black: np.ndarray
    """[channels, height, width]"""
    step: np.ndarray

    def __call__(self, image: Any) -> np.ndarray:
        return (
            ((_processed(self.processor, image) - self.black) / self.step)
            .round()
            .clip(0, 255)
            .astype(np.uint8)
        )


def _processed(processor: Any, image: Any) -> np.ndarray:
    return processor(image.convert("RGB"), return_tensors="pt")["pixel_values"][0].numpy()


@functools.cache
def pictures(base: Base) -> Pictures:
    from PIL import Image

    processor = base.load("AutoImageProcessor")
    black, white = (_processed(processor, Image.new("L", (64, 64), shade)) for shade in (0, 255))
    if (
        _processed(processor, Image.new("L", (64, 96))).shape != black.shape
        or np.ptp(white - black, (1, 2)).max() > 1e-4
    ):
        raise InputError(
            f"The image processor of {PREFIX}{base.name} pads images, or leaves them of unequal sizes."
        )
    return Pictures(processor, black, (white - black) / 255)
