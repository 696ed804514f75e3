"""The publishers' formats. Each reader picks its files by name, from archives or from an unpacked folder."""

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


@dataclass(frozen=True)
class Bundle:
    root: Path
    paths: Sequence[Path]

    def matching(self, pattern: str) -> Iterator[tuple[re.Match[str], bytes]]:
        """Every file whose path ends in `pattern`, in no fixed order. Nothing is unpacked to disk."""
        wanted = re.compile(rf"(?:^|/){pattern}$")
        for path in self.paths:
            if path.name.endswith(".zip"):
                with zipfile.ZipFile(path) as archive:
                    yield from (
                        (m, archive.read(name))
                        for name in archive.namelist()
                        if (m := wanted.search(name))
                    )
            elif path.name.endswith(".tar.gz"):
                with tarfile.open(path, "r|gz") as stream:
                    for member in stream:
                        if (m := wanted.search(member.name)) and (
                            file := stream.extractfile(member)
                        ):
                            yield m, file.read()
            elif m := wanted.search(f"{self.root.name}/{path.relative_to(self.root).as_posix()}"):
                yield m, path.read_bytes()

    def one(self, pattern: str) -> bytes:
        for _, content in self.matching(pattern):
            return content
        raise ValueError(f"no file is named like {pattern}")


def _with_test(
    train: Sequence[np.ndarray], test: Sequence[np.ndarray], names: Sequence[str] = ()
) -> Dataset:
    x, y = (np.concatenate(parts) for parts in zip(train, test))
    dataset = from_arrays(x, y, own_test=len(test[1]))
    return (
        replace(dataset, label_names=[names[int(n)] for n in dataset.label_names])
        if names
        else dataset
    )


def _idx(content: bytes) -> np.ndarray:
    raw = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
    if raw[:3] != b"\0\0\x08":
        raise ValueError("it is not an IDX file of bytes")
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(
        np.frombuffer(raw, ">u4", raw[3], 4)
    )


def idx(
    bundle: Bundle, prefixes: tuple[str, str], transposed: bool = False, names: Sequence[str] = ()
) -> Dataset:
    def part(prefix: str) -> list[np.ndarray]:
        x, y = (
            _idx(bundle.one(rf"{prefix}-{what}-ubyte(\.gz)?"))
            for what in ("images-idx3", "labels-idx1")
        )
        return [x.transpose(0, 2, 1) if transposed else x, y]

    return _with_test(part(prefixes[0]), part(prefixes[1]), names)


def cifar(bundle: Bundle, train: str, test: str, names: str, label_bytes: int) -> Dataset:
    """Records of label bytes, the finest last, and then 3×32×32 pixels."""
    found = {match[1]: content for match, content in bundle.matching(f"({train}|{test}|{names})")}

    def part(pattern: str) -> list[np.ndarray]:
        raw = b"".join(found[name] for name in sorted(found) if re.fullmatch(pattern, name))
        if not raw:
            raise ValueError(f"no file is named like {pattern}")
        records = np.frombuffer(raw, np.uint8).reshape(-1, label_bytes + 3072)
        return [records[:, label_bytes:].reshape(-1, 3, 32, 32), records[:, label_bytes - 1]]

    return _with_test(part(train), part(test), found.get(names, b"").decode().split())


def svhn(bundle: Bundle) -> Dataset:
    """MATLAB files with X as [32, 32, 3, rows], and 10 as the label of the digit 0."""
    from scipy.io import loadmat

    def part(name: str) -> list[np.ndarray]:
        found = loadmat(io.BytesIO(bundle.one(rf"{name}_32x32\.mat")))
        return [found["X"].transpose(3, 2, 0, 1), found["y"][:, 0] % 10]

    return _with_test(part("train"), part("test"))


def _pictures(bundle: Bundle, pattern: str, side: int) -> list[np.ndarray]:
    """Colour images in the order of their names, and what the pattern's group matched in each name."""
    found = {
        m[0].lstrip("/"): (to_array(open_image(data), (side, side), 3), m[1])
        for m, data in bundle.matching(pattern)
    }
    if not found:
        raise ValueError(f"no file is named like {pattern}")
    return [np.array(column) for column in zip(*(found[name] for name in sorted(found)))]


def cinic(bundle: Bundle) -> Dataset:
    train, test = (
        _pictures(bundle, rf"{part}/([^/]+)/[^/.][^/]*\.png", 32) for part in ("train", "test")
    )
    return _with_test(train, test)


def tiny_imagenet(bundle: Bundle) -> Dataset:
    """Its test images have no published labels, so `val` is the test set."""
    classes = dict(
        line.split("\t")[:2]
        for line in bundle.one(r"val/val_annotations\.txt").decode().splitlines()
    )
    x, files = _pictures(bundle, r"val/images/([^/.][^/]*\.JPEG)", 64)
    train = _pictures(bundle, r"train/([^/]+)/images/[^/.][^/]*\.JPEG", 64)
    return _with_test(train, [x, np.array([classes[name] for name in files])])


def femnist(bundle: Bundle) -> Dataset:
    """LEAF's JSON, or the two NIST archives that LEAF makes it from, whose equal images join class and writer."""
    if found := [
        path for path in bundle.paths if leaf.is_leaf(path) and not path.name.startswith(".")
    ]:
        return _characters(leaf.read(bundle.root, found, Data()))
    rows = []
    by_class = bundle.matching(r"by_class/([0-9a-f]{2})/hsf_\d/[^/]+\.png")
    classes = {
        hashlib.sha1(content).digest(): chr(int(match[1], 16)) for match, content in by_class
    }
    for match, content in bundle.matching(r"by_write/hsf_\d/([^/]+)/[^/]+/[^/]+\.png"):
        if character := classes.get(hashlib.sha1(content).digest()):
            rows.append((match[1], match[0], to_array(open_image(content), (28, 28), 1), character))
    if not rows:
        raise ValueError(
            "there is neither LEAF's JSON nor an image that is in both by_class and by_write"
        )
    writers, _, x, y = zip(*sorted(rows, key=lambda row: row[:2]))
    return from_arrays(np.stack(x), y, writers)


def _characters(dataset: Dataset) -> Dataset:
    x = dataset.inputs
    if not isinstance(x, np.ndarray) or x[0].size != 28 * 28 or x.min() < 0 or x.max() > 1:
        raise ValueError("a row of x is not 784 numbers from 0 to 1")
    x *= 255
    pixels = x.round(out=x).astype(np.uint8).reshape(-1, 1, 28, 28)
    names = [CHARACTERS[int(name)] for name in dataset.label_names]
    return replace(dataset, inputs=pixels, kind="image", label_names=names, whole_numbers=False)
