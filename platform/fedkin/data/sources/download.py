"""Fetches a file whole or not at all."""

import http.client
import urllib.request
from pathlib import Path

from filelock import FileLock
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from fedkin.core.errors import InputError


def download(url: str, target: Path) -> None:
    part = target.with_name(f"{target.name}.part")
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            if target.exists():
                return
            with (
                urllib.request.urlopen(url, timeout=60) as response,
                part.open("wb") as file,
                Progress(*columns, console=Console(stderr=True)) as progress,
            ):
                size = int(response.headers.get("Content-Length", 0)) or None
                bar = progress.add_task(target.name, total=size)
                while chunk := response.read(1 << 20):
                    progress.advance(bar, file.write(chunk))
                if size is not None and file.tell() != size:
                    raise OSError(f"it was cut off after {file.tell():,} of {size:,} bytes")
            part.replace(target)
    except (OSError, ValueError, http.client.HTTPException) as error:
        if part.exists():
            part.unlink()
        raise InputError(
            f"Cannot download {url}: {error}. Try again, or fetch it yourself and set data.folder to its folder."
        ) from error
