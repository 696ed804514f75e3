"""Readers of the publishers' formats.

Each picks its files by name, from archives or from an unpacked folder, and raises `ValueError` if
they are missing or malformed.
"""

import gzip
import hashlib
import io
import re
import string
import tarfile
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedkin.data.dataset import Dataset, from_arrays
from fedkin.data.images.planes import open_image, to_array
from fedkin.data.settings import Data
from fedkin.data.sources import leaf

CHARACTERS = string.digits + string.ascii_uppercase + string.ascii_lowercase
"""FEMNIST's classes, in the order of LEAF's numbers."""
GZIP_MAGIC = b"\x1f\x8b"

Examples = tuple[np.ndarray, np.ndarray]
"""Images and their labels."""
MatchedFile = tuple[re.Match[str], bytes]
"""The match of a pattern in a file's path, and the file's content."""


@dataclass(frozen=True)
class Bundle:
    """The files of a data set, each of which may be an archive of others."""

    root: Path
    paths: Sequence[Path]

    def matching(self, pattern: str) -> Iterator[MatchedFile]:
        """Yield every file whose path ends in a regular expression, in no fixed order.

        Nothing is unpacked to disk.
        """
        wanted = re.compile(rf"(?:^|/){pattern}$")
        for path in self.paths:
            if path.name.endswith(".zip"):
                yield from _matching_in_zip(path, wanted)
            elif path.name.endswith(".tar.gz"):
                yield from _matching_in_tar(path, wanted)
            else:
                match = wanted.search(f"{self.root.name}/{path.relative_to(self.root).as_posix()}")
                if match:
                    yield match, path.read_bytes()

    def one(self, pattern: str) -> bytes:
        """Return the content of the first file that matches."""
        for _, content in self.matching(pattern):
            return content
        raise ValueError(f"no file is named like {pattern}")


def _matching_in_zip(path: Path, wanted: re.Pattern[str]) -> Iterator[MatchedFile]:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            match = wanted.search(name)
            if match:
                yield match, archive.read(name)


def _matching_in_tar(path: Path, wanted: re.Pattern[str]) -> Iterator[MatchedFile]:
    with tarfile.open(path, "r|gz") as stream:
        for member in stream:
            match = wanted.search(member.name)
            file = stream.extractfile(member) if match else None
            if match and file:
                yield match, file.read()


def _with_test(train: Examples, test: Examples, names: Sequence[str] = ()) -> Dataset:
    """Join the two parts, with the test rows last. `names` has the name of each class's number."""
    train_x, train_y = train
    test_x, test_y = test
    x = np.concatenate([train_x, test_x])
    y = np.concatenate([train_y, test_y])
    dataset = from_arrays(x, y, own_test=len(test_y))
    if not names:
        return dataset
    return replace(dataset, label_names=[names[int(number)] for number in dataset.label_names])


def idx(
    bundle: Bundle, prefixes: tuple[str, str], transposed: bool = False, names: Sequence[str] = ()
) -> Dataset:
    """Read the IDX files of MNIST and its relatives.

    Args:
        bundle: The files.
        prefixes: How the names of the training files and of the test files begin.
        transposed: Whether the images are stored column by column, as EMNIST's are.
        names: The classes' names, if they are not just numbers.
    """

    def part(prefix: str) -> Examples:
        x = _idx_array(bundle.one(rf"{prefix}-images-idx3-ubyte(\.gz)?"))
        y = _idx_array(bundle.one(rf"{prefix}-labels-idx1-ubyte(\.gz)?"))
        if transposed:
            x = x.transpose(0, 2, 1)
        return x, y

    train_prefix, test_prefix = prefixes
    return _with_test(part(train_prefix), part(test_prefix), names)


def _idx_array(content: bytes) -> np.ndarray:
    raw = gzip.decompress(content) if content.startswith(GZIP_MAGIC) else content
    if not raw.startswith(b"\0\0\x08"):
        raise ValueError("it is not an IDX file of bytes")
    axes = raw[3]
    values = np.frombuffer(raw, np.uint8, offset=4 + 4 * axes)
    shape = np.frombuffer(raw, ">u4", count=axes, offset=4)
    return values.reshape(shape)


def cifar(bundle: Bundle, train: str, test: str, names: str, label_bytes: int) -> Dataset:
    """Read CIFAR's binary records, each of some label bytes and then 3×32×32 pixels.

    Args:
        bundle: The files.
        train: A regular expression for the names of the training files.
        test: The same for the test file.
        names: The name of the file that lists the classes.
        label_bytes: The number of labels in a record. The last, which is the finest, is taken.
    """
    files = {match[1]: content for match, content in bundle.matching(f"({train}|{test}|{names})")}

    def part(pattern: str) -> Examples:
        raw = b"".join(files[name] for name in sorted(files) if re.fullmatch(pattern, name))
        if not raw:
            raise ValueError(f"no file is named like {pattern}")
        records = np.frombuffer(raw, np.uint8).reshape(-1, label_bytes + 3 * 32 * 32)
        return records[:, label_bytes:].reshape(-1, 3, 32, 32), records[:, label_bytes - 1]

    return _with_test(part(train), part(test), files.get(names, b"").decode().split())


def svhn(bundle: Bundle) -> Dataset:
    """Read SVHN's MATLAB files, with X as [32, 32, 3, rows], and 10 as the label of the digit 0."""
    from scipy.io import loadmat

    def part(name: str) -> Examples:
        arrays = loadmat(io.BytesIO(bundle.one(rf"{name}_32x32\.mat")))
        return arrays["X"].transpose(3, 2, 0, 1), arrays["y"][:, 0] % 10

    return _with_test(part("train"), part("test"))


def _pictures(bundle: Bundle, pattern: str, side: int) -> Examples:
    """Return colour images in the order of their paths, and what the pattern's group matched."""
    pixels = {}
    labels = {}
    for match, content in bundle.matching(pattern):
        path = match[0].lstrip("/")
        pixels[path] = to_array(open_image(content), (side, side), 3)
        labels[path] = match[1]
    if not pixels:
        raise ValueError(f"no file is named like {pattern}")
    paths = sorted(pixels)
    return np.array([pixels[path] for path in paths]), np.array([labels[path] for path in paths])


def cinic(bundle: Bundle) -> Dataset:
    """Read CINIC-10's folders `train` and `test`, which have a folder for each class."""
    train = _pictures(bundle, r"train/([^/]+)/[^/.][^/]*\.png", 32)
    test = _pictures(bundle, r"test/([^/]+)/[^/.][^/]*\.png", 32)
    return _with_test(train, test)


def tiny_imagenet(bundle: Bundle) -> Dataset:
    """Read Tiny ImageNet. Its test images have no published labels, so `val` is the test set."""
    annotations = bundle.one(r"val/val_annotations\.txt").decode().splitlines()
    class_of_file = dict(line.split("\t")[:2] for line in annotations)
    test_x, test_files = _pictures(bundle, r"val/images/([^/.][^/]*\.JPEG)", 64)
    train = _pictures(bundle, r"train/([^/]+)/images/[^/.][^/]*\.JPEG", 64)
    test_y = np.array([class_of_file[name] for name in test_files])
    return _with_test(train, (test_x, test_y))


def femnist(bundle: Bundle) -> Dataset:
    """Read FEMNIST from LEAF's JSON, or from the two NIST archives that LEAF makes it from."""
    files = [path for path in bundle.paths if leaf.is_leaf(path) and not path.name.startswith(".")]
    if files:
        return _as_character_images(leaf.read(bundle.root, files, Data()))
    return _femnist_from_nist(bundle)


def _femnist_from_nist(bundle: Bundle) -> Dataset:
    """Join the archive by class with the one by writer, which hold the same images."""
    character_of = {}
    for match, content in bundle.matching(r"by_class/([0-9a-f]{2})/hsf_\d/[^/]+\.png"):
        character_of[hashlib.sha1(content).digest()] = chr(int(match[1], 16))
    rows = []
    for match, content in bundle.matching(r"by_write/hsf_\d/([^/]+)/[^/]+/[^/]+\.png"):
        character = character_of.get(hashlib.sha1(content).digest())
        if character:
            writer = match[1]
            path = match[0]
            rows.append((writer, path, to_array(open_image(content), (28, 28), 1), character))
    if not rows:
        raise ValueError(
            "there is neither LEAF's JSON nor an image that is in both by_class and by_write"
        )
    rows.sort(key=lambda row: row[:2])
    writers, _, x, y = zip(*rows)
    return from_arrays(np.stack(x), y, writers)


def _as_character_images(dataset: Dataset) -> Dataset:
    """Turn LEAF's rows of 784 numbers into images of bytes, and its class numbers into names."""
    x = dataset.inputs
    if not isinstance(x, np.ndarray) or x[0].size != 28 * 28 or x.min() < 0 or x.max() > 1:
        raise ValueError("a row of x is not 784 numbers from 0 to 1")
    x *= 255
    pixels = x.round(out=x).astype(np.uint8).reshape(-1, 1, 28, 28)
    names = [CHARACTERS[int(name)] for name in dataset.label_names]
    return replace(dataset, inputs=pixels, kind="image", label_names=names, whole_numbers=False)
