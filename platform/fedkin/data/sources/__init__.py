"""The built-in sources of data: the published data sets, and four with no download of their own.

`SOURCES` maps each name that `data.source` accepts to the function that loads it.
"""

import ast
import functools
import importlib.util
import os
import re
import sysconfig
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tarfile import TarError

import numpy as np

from fedkin.core import seeding, trees
from fedkin.core.errors import InputError
from fedkin.data.dataset import Dataset, from_arrays
from fedkin.data.settings import Data
from fedkin.data.sources import download, leaf, readers
from fedkin.data.sources.catalogue import PUBLISHED, Source
from fedkin.data.sources.checksums import CHECKSUMS
from fedkin.data.sources.texts import from_texts
from fedkin.storage import caches, packs
from fedkin.storage.files import cache_folder
from fedkin.user_code.library_code import LibraryCode

SYSTEM = Path("/usr/share/datasets")
"""Debian's packages of data sets install them here."""
DECODING = 2
"""Raise this when a slow reader gives another result, so that its cached one is not used."""
READ_ERRORS = (
    ValueError,
    OSError,
    EOFError,
    KeyError,
    IndexError,
    TarError,
    zipfile.BadZipFile,
    zlib.error,
)
"""What the readers raise on damaged files."""
DOCUMENTED_PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "unittest")
"""The classes of `python-docs`."""


def published(name: str, settings: Data) -> Dataset:
    """Load a published data set.

    Its files come from `data.folder` or `<NAME>_DIR`, else from Debian's data sets, else from the
    cache, into which they are downloaded if need be.

    Args:
        name: A key of `PUBLISHED`, such as `fashion-mnist`.
        settings: The config's `data`, of which `folder` and `mirror` are read.

    Raises:
        InputError: If the files cannot be found, downloaded or read.
    """
    source = PUBLISHED[name]
    bundle = _local_bundle(name, settings)
    unchecked = []
    if bundle is None:
        bundle = _downloaded_bundle(name, settings)
        unchecked = [path for path in bundle.paths if not _checksum(name, path.name)]
    try:
        return _read_through_cache(name, bundle) if source.slow else source.read(bundle)
    except READ_ERRORS as error:
        # Without a checksum, a damaged download would otherwise stay in the cache for good.
        for path in unchecked:
            path.unlink()
        removed = " The download was removed; run again to fetch it anew." if unchecked else ""
        cause = str(error).removesuffix(".")
        raise InputError(
            f"The files of {name} in {bundle.root} cannot be read: {cause}.{removed}"
        ) from error


def places(name: str) -> list[Path]:
    """Return the folders in which a source's files may be, besides `data.folder`."""
    names = {name, name.partition("-")[0]}
    if name == "fashion-masks":
        names.add("fashion-mnist")
    variables = [_folder_from_environment(each) for each in names]
    folders = [Path(folder) for folder in variables if folder]
    return folders + [root / each for each in names for root in (cache_folder(), SYSTEM)]


def _home(name: str) -> str:
    """Return the first data set with the same files, whose folder they share, as EMNIST's do."""
    source = PUBLISHED[name]
    return next(
        other_name
        for other_name, other in PUBLISHED.items()
        if other.mirrors == source.mirrors and other.files == source.files
    )


def _checksum(name: str, file: str) -> str | None:
    return CHECKSUMS.get(f"{_home(name)}/{file}")


def _folder_from_environment(name: str) -> str | None:
    return os.environ.get(f"{name.upper().replace('-', '_')}_DIR")


def _local_bundle(name: str, settings: Data) -> readers.Bundle | None:
    """Return the files that the user or the system provides, if there are any."""
    source = PUBLISHED[name]
    folder = settings.folder or _folder_from_environment(_home(name))
    bundle = _bundle_in(Path(folder), source) if folder else None
    if bundle:
        return bundle
    if not settings.folder:
        return None if settings.mirror else _bundle_in(SYSTEM / name, source)
    if _holds(Path(settings.folder), source.pickled):
        raise InputError(
            f"data.folder {folder} holds the Python form of {name}, as torchvision keeps it. That"
            f" form is pickled, and fedkin unpickles nothing. Put {source.files[0]} there, or leave"
            " data.folder out to download it."
        )
    raise InputError(
        f"data.folder {folder} does not hold {' and '.join(source.files)}, packed or unpacked."
    )


def _bundle_in(folder: Path, source: Source) -> readers.Bundle | None:
    """Return a source's files in a folder, packed or unpacked, or None if they are not there."""
    if all((folder / name).is_file() for name in source.files):
        return readers.Bundle(folder, [folder / name for name in source.files])
    if _holds(folder, source.unpacked):
        return readers.Bundle(folder, sorted(path for path in folder.rglob("*") if path.is_file()))
    return None


def _holds(folder: Path, patterns: tuple[str, ...]) -> bool:
    """Say whether a pattern matches in a folder, or in one directly below it."""
    return any(any(folder.glob(depth + pattern)) for pattern in patterns for depth in ("", "*/"))


def _downloaded_bundle(name: str, settings: Data) -> readers.Bundle:
    """Return a source's files in the cache, after downloading those that are missing."""
    source = PUBLISHED[name]
    folder = cache_folder() / _home(name)
    for file in source.files:
        if settings.mirror:
            urls = [f"{settings.mirror.rstrip('/')}/{file}"]
        else:
            urls = [url.format(file) for url in source.mirrors]
        download.download(urls, folder / file, _checksum(name, file))
    return readers.Bundle(folder, [folder / file for file in source.files])


def _read_through_cache(name: str, bundle: readers.Bundle) -> Dataset:
    """Decode a data set, unless the same code has decoded the same files before."""
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in bundle.paths]
    stamp = packs.digest([DECODING, LibraryCode().of_folder("data"), *stamps])
    cache = caches.data()
    path = cache.folder / "decoded" / f"{name}-{stamp[:16]}.safetensors"
    if content := cache.read(path):
        return Dataset(**packs.Unpacker({})(content))
    dataset = PUBLISHED[name].read(bundle)
    cache.write(path, packs.pack(**trees.fields_of(dataset)))
    return dataset


def digits(_: Data) -> Dataset:
    """Load scikit-learn's copy of the UCI optical digits: 1,797 images of 8×8."""
    table = _digits_table()
    pixels = table[:, :-1].reshape(-1, 1, 8, 8)
    return from_arrays(pixels / 8 - 1, table[:, -1])


@functools.cache
def _digits_table() -> np.ndarray:
    """Read the digits from their file, since importing scikit-learn takes longer than a run."""
    spec = importlib.util.find_spec("sklearn")
    package = Path(str(spec and spec.origin)).parent
    return np.loadtxt(package / "datasets/data/digits.csv.gz", delimiter=",")


def fashion_masks(settings: Data) -> Dataset:
    """Make a task of finding the garment in a noisy Fashion-MNIST image.

    The masks are thresholds of the clean image. Nobody drew them.
    """
    clean = published("fashion-mnist", settings)
    assert isinstance(clean.inputs, np.ndarray)
    noise = seeding.rng("fashion-masks").integers(0, 128, clean.inputs.shape, np.uint8)
    masks = (clean.inputs[:, 0] > 24).astype(np.uint8)
    return replace(
        clean, inputs=clean.inputs // 2 + noise, labels=masks, label_names=["background", "garment"]
    )


def python_docs(settings: Data) -> Dataset:
    """Make a task of telling which package of Python's own library a sentence documents."""
    stdlib = Path(sysconfig.get_path("stdlib"))
    package_of: dict[str, str] = {}
    for package in DOCUMENTED_PACKAGES:
        for path in sorted((stdlib / package).glob("*.py")):
            for sentence in _docstring_sentences(path):
                package_of.setdefault(sentence.casefold(), package)
    return from_texts("sentence", list(package_of), list(package_of.values()), settings)


def _docstring_sentences(path: Path) -> Iterator[str]:
    """Yield the sentences of six words or more in a module's docstrings."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if not isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        text = " ".join((ast.get_docstring(node) or "").split())
        for sentence in re.split(r"(?<=\.)\s", text):
            if sentence.count(" ") >= 5:
                yield sentence


def shakespeare(settings: Data) -> Dataset:
    """Load what LEAF's scripts make from the plays. LEAF publishes no file of it to download."""
    folder = settings.folder or _folder_from_environment("shakespeare")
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
