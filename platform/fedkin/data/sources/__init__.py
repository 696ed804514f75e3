"""The built-in sources: one table of published data sets, and three that need no download of their own."""

import ast
import functools
import importlib.util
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
from fedkin.data.dataset import Dataset, from_arrays
from fedkin.data.settings import Data
from fedkin.data.sources import download, leaf, readers
from fedkin.data.sources.checksums import CHECKSUMS
from fedkin.data.sources.texts import from_texts
from fedkin.storage import caches, packs
from fedkin.storage.files import cache_folder
from fedkin.user_code.own_code import OwnCode


@dataclass(frozen=True)
class Source:
    mirrors: tuple[str, ...]
    """Addresses in the order of trying, with `{}` for a file's name."""
    files: tuple[str, ...]
    read: Callable[[readers.Bundle], Dataset]
    unpacked: tuple[str, ...]
    """Patterns, one of which matches in a folder that holds the files unpacked."""
    slow: bool = False
    """Whether decoding takes long enough for its result to be cached."""
    pickled: tuple[str, ...] = ()
    """Patterns of the publisher's other form, which is not read."""


IDX = tuple(
    f"{part}-{what}-ubyte.gz"
    for part in ("train", "t10k")
    for what in ("images-idx3", "labels-idx1")
)
GARMENTS = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
TORONTO = "https://www.cs.toronto.edu/~kriz/{}"
MINDSPORE = "https://mindspore-website.obs.cn-north-4.myhuaweicloud.com/notebook/datasets/{}"
CINIC = "bitstreams/e8e186cc-2688-48f1-aa5a-3fda1a43f8b6"
SYSTEM = Path("/usr/share/datasets")
DECODING = 2
"""Raised when a slow reader gives another result, so that its cached one is not used."""


def _mnist_like(*mirrors: str, names: tuple[str, ...] = ()) -> Source:
    return Source(
        mirrors,
        IDX,
        partial(readers.idx, prefixes=("train", "t10k"), names=names),
        ("train-images-*-ubyte",),
    )


def _emnist(split: str) -> Source:
    read = partial(
        readers.idx, prefixes=(f"emnist-{split}-train", f"emnist-{split}-test"), transposed=True
    )
    return Source(
        ("https://biometrics.nist.gov/cs_links/EMNIST/{}",),
        ("gzip.zip",),
        read,
        (f"emnist-{split}-train-*",),
    )


PUBLISHED = {
    "fashion-mnist": _mnist_like(
        "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/{}",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/{}",
        names=GARMENTS,
    ),
    "mnist": _mnist_like(
        "https://ossci-datasets.s3.amazonaws.com/mnist/{}",
        "https://storage.googleapis.com/cvdf-datasets/mnist/{}",
    ),
    "emnist": _emnist("balanced"),
    **{f"emnist-{split}": _emnist(split) for split in ("byclass", "bymerge", "letters", "digits")},
    "femnist": Source(
        ("https://s3.amazonaws.com/nist-srd/SD19/{}",),
        ("by_class.zip", "by_write.zip"),
        readers.femnist,
        ("*.json", "data/*/*.json", "by_write"),
        slow=True,
    ),
    "cifar-10": Source(
        (TORONTO, "https://storage.googleapis.com/s4tf-hosted-binaries/datasets/CIFAR10/{}"),
        ("cifar-10-binary.tar.gz",),
        partial(
            readers.cifar,
            train=r"data_batch_\d.bin",
            test="test_batch.bin",
            names="batches.meta.txt",
            label_bytes=1,
        ),
        ("test_batch.bin",),
        pickled=("cifar-10-python.tar.gz", "data_batch_1"),
    ),
    "cifar-100": Source(
        (TORONTO, MINDSPORE),
        ("cifar-100-binary.tar.gz",),
        partial(
            readers.cifar,
            train="train.bin",
            test="test.bin",
            names="fine_label_names.txt",
            label_bytes=2,
        ),
        ("train.bin",),
        pickled=("cifar-100-python*", "meta"),
    ),
    "cinic-10": Source(
        (
            f"https://datashare.ed.ac.uk/{CINIC}/download",
            f"https://datashare.ed.ac.uk/server/api/core/{CINIC}/content",
        ),
        ("CINIC-10.tar.gz",),
        readers.cinic,
        ("train",),
        slow=True,
    ),
    "svhn": Source(
        ("http://ufldl.stanford.edu/housenumbers/{}",),
        ("train_32x32.mat", "test_32x32.mat"),
        readers.svhn,
        (),
    ),
    "tiny-imagenet": Source(
        ("https://cs231n.stanford.edu/{}", "http://cs231n.stanford.edu/{}"),
        ("tiny-imagenet-200.zip",),
        readers.tiny_imagenet,
        ("val",),
        slow=True,
    ),
}


def _holds(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(depth + pattern)) for pattern in patterns for depth in ("", "*/"))


def _bundle_in(folder: Path, source: Source) -> readers.Bundle | None:
    if all((folder / name).is_file() for name in source.files):
        return readers.Bundle(folder, [folder / name for name in source.files])
    if _holds(folder, source.unpacked):
        return readers.Bundle(folder, sorted(path for path in folder.rglob("*") if path.is_file()))
    return None


def published(name: str, settings: Data) -> Dataset:
    """From `data.folder` or `<NAME>_DIR`, else from Debian's data sets, else from the cache, downloading if need be."""
    source = PUBLISHED[name]
    home = next(
        other
        for other, x in PUBLISHED.items()
        if (x.mirrors, x.files) == (source.mirrors, source.files)
    )
    cache = cache_folder() / home
    given = settings.folder or os.environ.get(f"{home.upper().replace('-', '_')}_DIR")
    bundle = _bundle_in(Path(given), source) if given else None
    if settings.folder and not bundle and _holds(Path(settings.folder), source.pickled):
        raise InputError(
            f"data.folder {given} holds the Python form of {name}, as torchvision keeps it. That form is pickled, and"
            f" fedkin unpickles nothing. Put {source.files[0]} there, or leave data.folder out to download it."
        )
    if settings.folder and not bundle:
        raise InputError(
            f"data.folder {given} does not hold {' and '.join(source.files)}, packed or unpacked."
        )
    bundle = bundle or (None if settings.mirror else _bundle_in(SYSTEM / name, source))
    unchecked = []
    if bundle is None:
        for file in source.files:
            checksum = CHECKSUMS.get(f"{home}/{file}")
            urls = (
                [f"{settings.mirror.rstrip('/')}/{file}"]
                if settings.mirror
                else [url.format(file) for url in source.mirrors]
            )
            download.download(urls, cache / file, checksum)
            unchecked += [] if checksum else [cache / file]
        bundle = readers.Bundle(cache, [cache / file for file in source.files])
    try:
        return _decoded(name, source, bundle) if source.slow else source.read(bundle)
    except (
        ValueError,
        OSError,
        EOFError,
        KeyError,
        IndexError,
        TarError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        for path in unchecked:
            path.unlink()
        removed = " The download was removed; run again to fetch it anew." if unchecked else ""
        cause = str(error).removesuffix(".")
        raise InputError(
            f"The files of {name} in {bundle.root} cannot be read: {cause}.{removed}"
        ) from error


def places(name: str) -> list[Path]:
    """Where a source's files may be, besides `data.folder`."""
    names = {name, name.partition("-")[0], *["fashion-mnist"] * (name == "fashion-masks")}
    given = (os.environ.get(f"{own.upper().replace('-', '_')}_DIR") for own in names)
    return [
        *map(Path, filter(None, given)),
        *(home / own for own in names for home in (cache_folder(), SYSTEM)),
    ]


def _decoded(name: str, source: Source, bundle: readers.Bundle) -> Dataset:
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in bundle.paths]
    stamp = packs.digest([DECODING, OwnCode().of_folder("data"), *stamps])
    cache = caches.data()
    path = cache.folder / "decoded" / f"{name}-{stamp[:16]}.safetensors"
    if content := cache.read(path):
        return Dataset(**packs.Unpacker({})(content))
    dataset = source.read(bundle)
    cache.write(path, packs.pack(**trees.fields_of(dataset)))
    return dataset


def digits(_: Data) -> Dataset:
    """scikit-learn's copy of the UCI optical digits: 1,797 images of 8×8."""
    found = _digits()
    return from_arrays(found[:, :-1].reshape(-1, 1, 8, 8) / 8 - 1, found[:, -1])


@functools.cache
def _digits() -> Any:
    """From its file, since importing scikit-learn takes longer than a run."""
    found = importlib.util.find_spec("sklearn")
    return np.loadtxt(
        Path(str(found and found.origin)).parent / "datasets/data/digits.csv.gz", delimiter=","
    )


def fashion_masks(settings: Data) -> Dataset:
    """Find the garment in a noisy Fashion-MNIST image. The masks are thresholds of the clean image, not drawn."""
    clean = published("fashion-mnist", settings)
    assert isinstance(clean.inputs, np.ndarray)
    noise = seeding.rng("fashion-masks").integers(0, 128, clean.inputs.shape, np.uint8)
    masks = (clean.inputs[:, 0] > 24).astype(np.uint8)
    return replace(
        clean, inputs=clean.inputs // 2 + noise, labels=masks, label_names=["background", "garment"]
    )


def python_docs(settings: Data) -> Dataset:
    """Which package of the running Python's standard library a sentence of a docstring comes from."""
    sentences: dict[str, str] = {}
    for package in ("asyncio", "email", "http", "importlib", "logging", "unittest"):
        for path in sorted((Path(sysconfig.get_path("stdlib")) / package).glob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(
                    node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
                ):
                    for sentence in re.split(
                        r"(?<=\.)\s", " ".join((ast.get_docstring(node) or "").split())
                    ):
                        if sentence.count(" ") >= 5:
                            sentences.setdefault(sentence.casefold(), package)
    return from_texts("sentence", list(sentences), list(sentences.values()), settings)


def shakespeare(settings: Data) -> Dataset:
    """LEAF's scripts make it from the plays, and publish no file of it."""
    folder = settings.folder or os.environ.get("SHAKESPEARE_DIR")
    if not folder or not Path(folder).is_dir():
        raise InputError(
            "Set data.folder to LEAF's data/shakespeare/data, after running its preprocess.sh."
        )
    return leaf.load(Path(folder), replace(settings, task=settings.task or "next-token"))


SOURCES: dict[str, Callable[[Data], Dataset]] = {
    "digits": digits,
    **{name: partial(published, name) for name in PUBLISHED},
    "fashion-masks": fashion_masks,
    "shakespeare": shakespeare,
    "python-docs": python_docs,
}
