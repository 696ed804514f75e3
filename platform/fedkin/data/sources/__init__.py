"""The built-in sources: one table of published data sets, and three that need no download of their own."""

import ast
import functools
import os
import re
import sysconfig
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tarfile import TarError
from typing import Any

import numpy as np

from fedkin.core import seeding, trees
from fedkin.core.errors import InputError
from fedkin.data.dataset import Dataset, from_arrays, numbered
from fedkin.data.settings import Data
from fedkin.data.sources import readers
from fedkin.data.sources.download import download
from fedkin.data.tabular.columns import Column, Field
from fedkin.storage import files, packs
from fedkin.storage.files import cache_folder


@dataclass(frozen=True)
class Source:
    url: str
    files: tuple[str, ...]
    read: Callable[[readers.Bundle], Dataset]
    unpacked: tuple[str, ...]
    """Patterns, one of which matches in a folder that holds the files unpacked."""
    slow: bool = False
    """Whether decoding takes long enough for its result to be cached."""


IDX = tuple(f"{part}-{what}-ubyte.gz" for part in ("train", "t10k") for what in ("images-idx3", "labels-idx1"))
GARMENTS = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
TORONTO = "https://www.cs.toronto.edu/~kriz/"


def _mnist_like(url: str, names: tuple[str, ...] = ()) -> Source:
    return Source(url, IDX, partial(readers.idx, prefixes=("train", "t10k"), names=names), ("train-images-*-ubyte",))


def _emnist(split: str) -> Source:
    read = partial(readers.idx, prefixes=(f"emnist-{split}-train", f"emnist-{split}-test"), transposed=True)
    return Source("https://biometrics.nist.gov/cs_links/EMNIST/", ("gzip.zip",), read, (f"emnist-{split}-train-*",))


PUBLISHED = {
    "fashion-mnist": _mnist_like("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/", GARMENTS),
    "mnist": _mnist_like("https://ossci-datasets.s3.amazonaws.com/mnist/"),
    "emnist": _emnist("balanced"),
    **{f"emnist-{split}": _emnist(split) for split in ("byclass", "bymerge", "letters", "digits")},
    "femnist": Source(
        "https://s3.amazonaws.com/nist-srd/SD19/",
        ("by_class.zip", "by_write.zip"),
        readers.femnist,
        ("*.json", "by_write"),
        slow=True,
    ),
    "cifar-10": Source(
        TORONTO,
        ("cifar-10-binary.tar.gz",),
        partial(
            readers.cifar, train=r"data_batch_\d.bin", test="test_batch.bin", names="batches.meta.txt", label_bytes=1
        ),
        ("test_batch.bin",),
    ),
    "cifar-100": Source(
        TORONTO,
        ("cifar-100-binary.tar.gz",),
        partial(readers.cifar, train="train.bin", test="test.bin", names="fine_label_names.txt", label_bytes=2),
        ("train.bin",),
    ),
    "cinic-10": Source(
        "https://datashare.ed.ac.uk/bitstream/handle/10283/3192/", ("CINIC-10.tar.gz",), readers.cinic, ("train",), True
    ),
    "svhn": Source("http://ufldl.stanford.edu/housenumbers/", ("train_32x32.mat", "test_32x32.mat"), readers.svhn, ()),
    "tiny-imagenet": Source(
        "http://cs231n.stanford.edu/", ("tiny-imagenet-200.zip",), readers.tiny_imagenet, ("val",), slow=True
    ),
}


def _bundle_in(folder: Path, source: Source) -> readers.Bundle | None:
    if all((folder / name).is_file() for name in source.files):
        return readers.Bundle(folder, [folder / name for name in source.files])
    if any(any(folder.glob(depth + pattern)) for pattern in source.unpacked for depth in ("", "*/")):
        return readers.Bundle(folder, sorted(path for path in folder.rglob("*") if path.is_file()))
    return None


def published(name: str, settings: Data) -> Dataset:
    """From `data.folder` or `<NAME>_DIR`, else from Debian's data sets, else from the cache, downloading if need be."""
    source = PUBLISHED[name]
    home = next(other for other, x in PUBLISHED.items() if (x.url, x.files) == (source.url, source.files))
    cache = cache_folder() / home
    given = settings.folder or os.environ.get(f"{home.upper().replace('-', '_')}_DIR")
    bundle = _bundle_in(Path(given), source) if given else None
    if settings.folder and not bundle:
        raise InputError(f"data.folder {given} does not hold {' and '.join(source.files)}, packed or unpacked.")
    bundle = bundle or (None if settings.mirror else _bundle_in(Path("/usr/share/datasets") / name, source))
    if bundle is None:
        for file in source.files:
            if not (cache / file).exists():
                download(f"{(settings.mirror or source.url).rstrip('/')}/{file}", cache / file)
        bundle = readers.Bundle(cache, [cache / file for file in source.files])
    try:
        return _decoded(name, source, bundle) if source.slow else source.read(bundle)
    except (ValueError, OSError, EOFError, KeyError, IndexError, TarError, zipfile.BadZipFile, zlib.error) as error:
        for path in bundle.paths if bundle.root == cache else ():
            path.unlink()
        removed = " The download was removed; run again to fetch it anew." if bundle.root == cache else ""
        raise InputError(f"The files of {name} in {bundle.root} cannot be read: {error}.{removed}") from error


def _decoded(name: str, source: Source, bundle: readers.Bundle) -> Dataset:
    stamp = packs.digest([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in bundle.paths])
    path = cache_folder() / "decoded" / f"{name}-{stamp[:16]}.safetensors"
    if path.exists():
        return Dataset(**packs.Unpacker({})(path.read_bytes()))
    dataset = source.read(bundle)
    files.write(path, packs.pack(**trees.fields_of(dataset)))
    return dataset


def digits(_: Data) -> Dataset:
    """scikit-learn's copy of the UCI optical digits: 1,797 images of 8×8."""
    found = _digits()
    return from_arrays(found.images[:, None] / 8 - 1, found.target)


@functools.cache
def _digits() -> Any:
    from sklearn.datasets import load_digits

    return load_digits()


def fashion_masks(settings: Data) -> Dataset:
    """Find the garment in a noisy Fashion-MNIST image. The masks are thresholds of the clean image, not drawn."""
    clean = published("fashion-mnist", settings)
    assert isinstance(clean.inputs, np.ndarray)
    noise = seeding.rng("fashion-masks").integers(0, 128, clean.inputs.shape, np.uint8)
    masks = (clean.inputs[:, 0] > 24).astype(np.uint8)
    return replace(clean, inputs=clean.inputs // 2 + noise, labels=masks, label_names=["background", "garment"])


def python_docs(settings: Data) -> Dataset:
    """Which package of the running Python's standard library a sentence of a docstring comes from."""
    sentences: dict[str, str] = {}
    for package in ("asyncio", "email", "http", "importlib", "logging", "unittest"):
        for path in sorted((Path(sysconfig.get_path("stdlib")) / package).glob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                    for sentence in re.split(r"(?<=\.)\s", " ".join((ast.get_docstring(node) or "").split())):
                        if sentence.count(" ") >= 5:
                            sentences.setdefault(sentence.casefold(), package)
    column = Column.of_texts(Field("sentence", "text"), list(sentences), np.arange(len(sentences)))
    return Dataset([column], "tokens" if settings.tokens else "features", *numbered(list(sentences.values())))


SOURCES: dict[str, Callable[[Data], Dataset]] = {
    "digits": digits,
    **{name: partial(published, name) for name in PUBLISHED},
    "fashion-masks": fashion_masks,
    "python-docs": python_docs,
}
