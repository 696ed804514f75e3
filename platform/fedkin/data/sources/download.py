"""Fetches a file whole and right or not at all, from the first of its addresses that serves it."""

import http.client
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from filelock import FileLock
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from fedkin.core.errors import InputError
from fedkin.storage import caches

WAITS = (0, 1, 4)
"""Seconds before each round of tries. A round that gets further than any before is not counted."""


def download(urls: Sequence[str], target: Path, checksum: str | None) -> None:
    """A file that is there already is checked too. `checksum` is like `md5:...`."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            failures = _cached(urls, target, checksum)
    except OSError as error:
        raise InputError(
            f"Cannot download to {target}: {error}. FEDKIN_CACHE moves the cache."
        ) from error
    if failures:
        causes = "".join(f"\n  {url}: {cause}" for url, cause in failures.items())
        raise InputError(
            f"Cannot download {target.name}.{causes}\nTry again, set data.mirror, or fetch it yourself and set"
            " data.folder to its folder."
        )


def _cached(urls: Sequence[str], target: Path, checksum: str | None) -> dict[str, str]:
    """Do as `_failures`, with the cache's care for what is downloaded. A file that the user put there stays theirs."""
    cache = caches.data()
    cache.hold(target)
    if not checksum and cache.is_sealed(target) and not cache.is_intact(target):
        target.unlink(missing_ok=True)
    was_there = cache.is_intact(target) or (target.exists() and not cache.is_sealed(target))
    failures = _failures(urls, target, checksum)
    if not failures and not was_there:
        cache.seal(target)
    return failures


def _failures(urls: Sequence[str], target: Path, checksum: str | None) -> dict[str, str]:
    """Nothing once the file is there; else the last cause for each address."""
    import pooch

    pooch.get_logger().setLevel("WARNING")
    part = target.with_name(f".{target.name}.part")
    failures, hopeful, rounds, furthest = {}, list(urls), 0, 0
    while hopeful and rounds < len(WAITS):
        time.sleep(WAITS[rounds])
        rounds += 1
        for url in list(hopeful):
            start = (
                _size(part) if checksum else 0
            )  # only a checksum shows that the pieces belong together
            try:
                pooch.retrieve(
                    url,
                    checksum,
                    target.name,
                    target.parent,
                    downloader=partial(_fetch, part, start),
                )
                return {}
            except (OSError, http.client.HTTPException) as error:
                failures[url] = str(error)
                lasting = isinstance(error, urllib.error.HTTPError) and error.code in (
                    401,
                    403,
                    404,
                    410,
                )
            except ValueError as error:
                failures[url] = (
                    f"wrong checksum. {error}" if "known hash" in str(error) else str(error)
                )
                lasting = not start
                target.unlink(missing_ok=True)
            if lasting:
                hopeful.remove(url)
            if checksum and _size(part) > furthest:
                rounds, furthest = 0, _size(part)
    if not checksum:
        part.unlink(missing_ok=True)
    return failures


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fetch(part: Path, start: int, url: str, output: str, _: object) -> None:
    """A downloader for pooch that, unlike its own, goes on where the last try was cut off."""
    request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"} if start else {})
    try:
        response = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            part.unlink(missing_ok=True)
        raise
    start = start if response.status == http.HTTPStatus.PARTIAL_CONTENT else 0
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with (
        response,
        part.open("ab" if start else "wb") as file,
        Progress(*columns, console=Console(stderr=True)) as bar,
    ):
        length = response.headers.get("Content-Length")
        size = start + int(length) if length else None
        task = bar.add_task(part.stem[1:], total=size, completed=start)
        while chunk := response.read(1 << 16):
            bar.advance(task, file.write(chunk))
        if size is not None and file.tell() != size:
            raise OSError(f"it was cut off after {file.tell():,} of {size:,} bytes")
    part.replace(output)
