"""What a file really is, and the text in it."""

import zipfile
from pathlib import Path

from bs4.dammit import UnicodeDammit

from fedkin.core.errors import InputError

MAX_FILE_BYTES = 2 << 30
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
        raise InputError(f"{path} has {size:,} bytes; the limit for one file is {MAX_FILE_BYTES:,}.")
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
        return "an .npz file" if all(member.filename.endswith(".npy") for member in members) else "a zip archive"
    return next((name for key, name in SIGNATURES.items() if start.lower().startswith(key.lower())), "text")


def require(path: Path, expected: str) -> None:
    if (found := identify(path)) != expected:
        raise InputError(f"{path} is {found}, not {expected} as its name says.")


def read_text(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """The text and its encoding: that of its byte-order mark, else UTF-8, else `encoding`, else Windows-1252."""
    require(path, "text")
    order = [encoding] if encoding and "a".encode(encoding) != b"a" else ["utf-8", encoding or "cp1252"]
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=order)
    text, found = decoded.unicode_markup or "", decoded.original_encoding or ""
    if "\0" in text or decoded.contains_replacement_characters or not (found in order or found.startswith("utf")):
        raise InputError(
            f"{path} holds binary data, or is not text in {' or '.join(order)}. Save it as UTF-8, or set data.encoding."
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    return text.replace("\ufeff", "").rstrip("\x1a"), found
