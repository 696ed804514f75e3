"""Fetches a file whole and right or not at all, from the first of its addresses that serves it."""

import http.client
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from fedkin.core.errors import InputError
from fedkin.storage import caches

WAITS = (0, 1, 4)
"""The seconds before each round of tries. One that gets further than any before is not counted."""
LASTING_STATUSES = (401, 403, 404, 410)
"""An address that answers with one of these is not tried again."""
CHUNK_BYTES = 1 << 16


class _FailedTry(NamedTuple):
    cause: str
    is_lasting: bool
    """Whether another try of the same address would be of no use."""


class _MalformedTransfer(Exception):
    """A `ValueError` during the transfer, set apart from pooch's for a wrong checksum."""


def download(urls: Sequence[str], target: Path, checksum: str | None) -> None:
    """Make sure that a file is in the cache. One that is there already is checked too.

    Args:
        urls: The file's addresses, in the order of trying.
        target: Where the file belongs.
        checksum: Its published sum, such as `md5:...`, if it has one.

    Raises:
        InputError: If no address serves the file, or the cache cannot be written.
    """
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            failures = _fetch_into_cache(urls, target, checksum)
    except OSError as error:
        raise InputError(
            f"Cannot download to {target}: {error}. FEDKIN_CACHE moves the cache."
        ) from error
    if failures:
        causes = "".join(f"\n  {url}: {cause}" for url, cause in failures.items())
        raise InputError(
            f"Cannot download {target.name}.{causes}\nTry again, set data.mirror, or fetch it"
            " yourself and set data.folder to its folder."
        )


def _fetch_into_cache(urls: Sequence[str], target: Path, checksum: str | None) -> dict[str, str]:
    """Do as `_fetch_with_retries`, and put what is downloaded in the cache's care.

    A file that the user put there stays theirs.
    """
    cache = caches.data()
    cache.hold(target)
    if not checksum and cache.is_sealed(target) and not cache.is_intact(target):
        target.unlink(missing_ok=True)
    was_there = cache.is_intact(target) or (target.exists() and not cache.is_sealed(target))
    failures = _fetch_with_retries(urls, target, checksum)
    if not failures and not was_there:
        cache.seal(target)
    return failures


def _fetch_with_retries(urls: Sequence[str], target: Path, checksum: str | None) -> dict[str, str]:
    """Try the addresses in rounds. Return each one's last cause of failure, or nothing if done."""
    part = target.with_name(f".{target.name}.part")
    failures = {}
    hopeful = list(urls)
    rounds = 0
    furthest = 0
    while hopeful and rounds < len(WAITS):
        time.sleep(WAITS[rounds])
        rounds += 1
        for url in list(hopeful):
            failure = _try_address(url, target, part, checksum)
            if failure is None:
                return {}
            failures[url] = failure.cause
            if failure.is_lasting:
                hopeful.remove(url)
            if checksum and _size(part) > furthest:
                rounds = 0
                furthest = _size(part)
    if not checksum:
        part.unlink(missing_ok=True)
    return failures


def _try_address(url: str, target: Path, part: Path, checksum: str | None) -> _FailedTry | None:
    """Try one address once, by way of the partial file `part`. Return None if it worked."""
    import pooch

    pooch.get_logger().setLevel("WARNING")
    # Only a checksum shows that the pieces of several tries belong together.
    start = _size(part) if checksum else 0
    try:
        pooch.retrieve(
            url, checksum, target.name, target.parent, downloader=partial(_downloader, part, start)
        )
    except urllib.error.HTTPError as error:
        return _FailedTry(str(error), is_lasting=error.code in LASTING_STATUSES)
    except (OSError, http.client.HTTPException) as error:
        return _FailedTry(str(error), is_lasting=False)
    except (_MalformedTransfer, ValueError) as error:
        target.unlink(missing_ok=True)
        cause = str(error) if isinstance(error, _MalformedTransfer) else f"wrong checksum. {error}"
        return _FailedTry(cause, is_lasting=not start)
    return None


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _downloader(part: Path, start: int, url: str, output: str, _: object) -> None:
    """Download for pooch. Unlike its own downloader, go on where the last try was cut off."""
    try:
        _transfer(url, part, start)
    except (OSError, http.client.HTTPException):  # some of these are a ValueError too
        raise
    except ValueError as error:
        raise _MalformedTransfer(str(error)) from error
    part.replace(output)


def _transfer(url: str, part: Path, start: int) -> None:
    """Fetch a file from the byte `start` on into `part`, with a progress bar."""
    request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"} if start else {})
    try:
        response = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            part.unlink(missing_ok=True)
        raise
    if response.status != http.HTTPStatus.PARTIAL_CONTENT:
        start = 0  # the server sends the whole file
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with (
        response,
        part.open("ab" if start else "wb") as file,
        Progress(*columns, console=Console(stderr=True)) as bar,
    ):
        length = response.headers.get("Content-Length")
        size = start + int(length) if length else None
        task = bar.add_task(part.stem.removeprefix("."), total=size, completed=start)
        while chunk := response.read(CHUNK_BYTES):
            file.write(chunk)
            bar.advance(task, len(chunk))
        if size is not None and file.tell() != size:
            raise OSError(f"it was cut off after {file.tell():,} of {size:,} bytes")
