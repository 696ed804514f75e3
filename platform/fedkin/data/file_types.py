"""What a file really is, and the text in it."""

import codecs
import zipfile
from pathlib import Path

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
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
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


def read_text(path: Path, encoding: str | None = None) -> str:
    """By its byte-order mark, else as UTF-8, else as Windows-1252 unless it is plainly another script."""
    require(path, "text")
    raw = path.read_bytes()
    encoding = encoding or next((name for mark, name in MARKS.items() if raw.startswith(mark)), None) or _guess(raw)
    try:
        text = raw.decode(encoding)
    except (UnicodeDecodeError, LookupError) as error:
        raise InputError(f"{path} is not text in {encoding} ({error}). Set data.encoding.") from error
    if "\0" in text:
        raise InputError(f"{path} holds binary data, not text.")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")


def _guess(raw: bytes) -> str:
    sample = raw[:65536]
    if sample.count(0) > len(sample) // 4:
        return "utf-16-le" if sample[1::2].count(0) > sample[::2].count(0) else "utf-16-be"
    try:
        raw.decode("utf-8")
    except UnicodeDecodeError:
        # Western text has accents here and there; other scripts have runs of high bytes.
        high = bytes(byte > 127 for byte in sample)
        if high.count(b"\1\1\1") * 6 < high.count(1) or not high.count(1):
            return "cp1252"
        from charset_normalizer import from_bytes

        best = from_bytes(raw[: 1 << 20]).best()
        return best.encoding if best else "cp1252"
    return "utf-8"
