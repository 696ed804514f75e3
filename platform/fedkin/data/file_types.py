"""Finds out what a file really is, whatever its name says, and decodes the text in it."""

import bz2
import gzip
import lzma
import math
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import charset_normalizer

from fedkin.core.errors import InputError

MAX_FILE_BYTES = 2 << 30
BLOCK_BYTES = 1 << 24
DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
ZIP_SIGNATURE = b"PK\x03\x04"
SIGNATURES = {
    b"PAR1": "a Parquet file",
    b"\x1f\x8b": "a gzip archive",
    b"%PDF": "a PDF document",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel file (save it as plain .xlsx)",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"SQLite format": "an SQLite database",
    b"\x93NUMPY": "a NumPy array",
    b"\x89HDF": "an HDF5 file",
    b"7z\xbc\xaf": "a 7z archive",
    b"{\\rtf": "an RTF document",
    b"<!doctype html": "a web page",
    b"<html": "a web page",
    b"<?xml": "an XML document",
    b"version https://git-lfs": "a Git LFS pointer (run git lfs pull)",
}
"""What a file is, in words for the user, by the bytes with which it starts."""


def identify(path: Path) -> str:
    """Return what a file's first bytes say that it is, or "text" if they say nothing.

    Raises:
        InputError: If the file cannot be read, is empty or is too large.
    """
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} has {size:,} bytes; the limit for one file is {MAX_FILE_BYTES:,}."
        )
    if not size:
        raise InputError(f"{path} is empty.")
    if start.startswith(ZIP_SIGNATURE):
        return _identify_zip(path)
    for signature, kind in SIGNATURES.items():
        if start.lower().startswith(signature.lower()):
            return kind
    return "text"


def _identify_zip(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except zipfile.BadZipFile:
        return "a damaged zip archive"
    if sum(member.file_size for member in members) > 8 * MAX_FILE_BYTES:
        raise InputError(f"{path} unpacks to more than {8 * MAX_FILE_BYTES:,} bytes.")
    if any(member.filename == "xl/workbook.xml" for member in members):
        return "an Excel workbook"
    if all(member.filename.endswith(".npy") for member in members):
        return "an .npz file"
    return "a zip archive"


def require(path: Path, expected: str) -> None:
    """Raise an `InputError` unless `identify` gives the expected words for a file."""
    kind = identify(path)
    if kind != expected:
        raise InputError(f"{path} is {kind}, not {expected} as its name says.")


def is_compressed(path: PurePath) -> bool:
    """Return whether a file's name ends like that of a compressed file."""
    return path.suffix.lower() in DECOMPRESSORS


def read_text(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """Read a text file, which may be compressed.

    Args:
        path: The file.
        encoding: The encoding to use if the file has no byte-order mark and is not UTF-8. The
            default is Windows-1252.

    Returns:
        The text, with plain line ends, and the encoding that it was in.

    Raises:
        InputError: If the file is not text in any of those encodings.
    """
    fallback = encoding or "cp1252"
    extends_ascii = "a".encode(fallback) == b"a"
    candidates = ["utf_8", "utf_16", "utf_32", fallback] if extends_ascii else [fallback]
    # A sample of one character turns off the guessing by language, which would take some UTF-8
    # tables for mojibake.
    decoded = charset_normalizer.from_bytes(
        _content(path),
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=candidates,
        preemptive_behaviour=False,
    ).best()
    if decoded is None or "\0" in str(decoded):
        raise InputError(
            f"{path} holds binary data, or is not text in utf-8 or {fallback}."
            " Save it as UTF-8, or set data.encoding."
        )
    text = str(decoded)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Joined files have byte-order marks inside them, and DOS ended a file with Ctrl-Z.
    return text.replace("\ufeff", "").rstrip("\x1a"), decoded.encoding


def _content(path: Path) -> bytes:
    if is_compressed(path):
        return _decompressed(path)
    require(path, "text")
    return path.read_bytes()


def _decompressed(path: Path) -> bytes:
    """Unpack a file a block at a time, so that one which is too large is stopped early."""
    blocks = []
    size = 0
    try:
        with DECOMPRESSORS[path.suffix.lower()](path) as stream:
            while block := stream.read(BLOCK_BYTES):
                blocks.append(block)
                size += len(block)
                if size > MAX_FILE_BYTES:
                    raise InputError(
                        f"{path} unpacks to more than {MAX_FILE_BYTES:,} bytes, the limit for one"
                        " file."
                    )
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"Cannot unpack {path}: {error}.") from error
    return b"".join(blocks)
