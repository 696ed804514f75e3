"""What a file really is, and the text in it."""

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


def identify(path: Path) -> str:
    """ "text", or what else the file's first bytes say it is."""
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
    if start.startswith(b"PK\x03\x04"):
        try:
            with zipfile.ZipFile(path) as archive:
                members = archive.infolist()
        except zipfile.BadZipFile:
            return "a damaged zip archive"
        if sum(member.file_size for member in members) > 8 * MAX_FILE_BYTES:
            raise InputError(f"{path} unpacks to more than {8 * MAX_FILE_BYTES:,} bytes.")
        if any(member.filename == "xl/workbook.xml" for member in members):
            return "an Excel workbook"
        return (
            "an .npz file"
            if all(member.filename.endswith(".npy") for member in members)
            else "a zip archive"
        )
    return next(
        (name for key, name in SIGNATURES.items() if start.lower().startswith(key.lower())), "text"
    )


def require(path: Path, expected: str) -> None:
    if (found := identify(path)) != expected:
        raise InputError(f"{path} is {found}, not {expected} as its name says.")


def is_compressed(path: PurePath) -> bool:
    return path.suffix.lower() in DECOMPRESSORS


def _decompressed(path: Path) -> bytes:
    blocks: list[bytes] = []
    try:
        with DECOMPRESSORS[path.suffix.lower()](path) as stream:
            while block := stream.read(BLOCK_BYTES):
                blocks.append(block)
                if (len(blocks) - 1) * BLOCK_BYTES + len(block) > MAX_FILE_BYTES:
                    raise InputError(
                        f"{path} unpacks to more than {MAX_FILE_BYTES:,} bytes, the limit for one file."
                    )
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"Cannot unpack {path}: {error}.") from error
    return b"".join(blocks)


def _content(path: Path) -> bytes:
    if is_compressed(path):
        return _decompressed(path)
    require(path, "text")
    return path.read_bytes()


def read_text(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """The text and its encoding: that of its byte-order mark, else UTF-8, else `encoding`, else Windows-1252."""
    fallback = encoding or "cp1252"
    candidates = (
        ["utf_8", "utf_16", "utf_32", fallback] if "a".encode(fallback) == b"a" else [fallback]
    )
    # A sample of one character turns off the guessing by language, which would take some UTF-8 tables for mojibake.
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
            f"{path} holds binary data, or is not text in utf-8 or {fallback}. Save it as UTF-8, or set data.encoding."
        )
    text = str(decoded)
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    return text.replace("\ufeff", "").rstrip("\x1a"), decoded.encoding
