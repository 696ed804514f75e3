"""A command that would find everything cached is answered without planning it, and so without torch.

A finished command leaves a receipt in the user's cache: what it printed, and a stamp of each file read or written.
The same command line repeats that answer only while all stamps hold. Anything else takes the usual way.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedkin.core.errors import InputError
from fedkin.core.names import OUR_PACKAGES
from fedkin.storage import caches, files, formats

SETTINGS = re.compile(r"(FEDKIN|MLFLOW)_.*|RAY_ADDRESS|HOME|PYTHONPATH|.*_DIR")
Stamps = dict[str, str]


def _below(path: str, seen: set[tuple[int, int]]) -> Iterator[Any]:
    try:
        found = os.stat(path)
        if not os.path.isdir(path):
            yield path, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino
        elif (found.st_dev, found.st_ino) not in seen:
            seen.add((found.st_dev, found.st_ino))
            yield path
            for name in sorted(set(os.listdir(path)) - {"__pycache__", ".lock"}):
                yield from _below(os.path.join(path, name), seen)
    except OSError as error:
        yield path, error.errno


def stamps(paths: Iterable[str | Path]) -> Stamps:
    """Of files, or of all that is in folders. That a path is absent counts too."""
    return {
        os.path.abspath(x): files.digest(ascii(list(_below(os.path.abspath(x), set()))).encode())
        for x in paths
    }


class CommandCache:
    def __init__(self, arguments: Sequence[str], out: str | None, *more: object) -> None:
        """Made before the command reads anything."""
        settings = sorted(
            (name, value) for name, value in os.environ.items() if SETTINGS.fullmatch(name)
        )
        line = [list(arguments), out, more, os.getcwd(), settings, sys.executable, sys.version]
        self._cache = caches.receipts()
        self._path = self._cache.folder / f"{files.digest(ascii(line).encode())[:32]}.json"
        packages = [next(iter(__import__(name).__path__)) for name in OUR_PACKAGES]
        installed = [
            os.stat(folder).st_mtime_ns
            for folder in sys.path
            if folder.endswith("-packages") and os.path.isdir(folder)
        ]
        self._start = [stamps([*packages, *filter(os.path.isfile, arguments)]), installed]

    def repeat(self) -> bool:
        """Answer as the command would, if that is known."""
        if not self._cache.is_intact(self._path):
            return False
        try:
            kept = files.read_versioned(
                self._path, formats.RECEIPT, "start", "read", "written", "out", "notes", "printed"
            )
            if kept["start"] != self._start or any(
                stamps(kept[key]) != kept[key] for key in ("read", "written")
            ):
                return False
            with files.lock(Path(kept["out"], ".lock")).acquire(timeout=0):
                summary = files.read_versioned(
                    path := Path(kept["out"], "summary.json"), formats.RESULTS, "runs"
                )
                if not all(run["cached"] for run in summary["runs"]):
                    summary["runs"] = [run | {"cached": True} for run in summary["runs"]]
                    files.write_versioned(path, formats.RESULTS, summary)
                    self.keep(
                        kept["read"], kept["written"], kept["out"], kept["notes"], kept["printed"]
                    )
        except (InputError, OSError):
            return False
        print(*(f"Note: {note}\n" for note in kept["notes"]), sep="", end="", file=sys.stderr)
        print(kept["printed"], end="")
        return True

    def keep(
        self,
        read: Stamps,
        written: Iterable[str | Path],
        out: str | Path,
        notes: list[str],
        printed: str,
    ) -> None:
        content = {
            "start": self._start,
            "read": read,
            "written": stamps(written),
            "out": os.path.abspath(out),
        }
        with suppress(Exception):  # without a receipt, the next command is only slower
            receipt = {
                "format": formats.RECEIPT.version,
                **content,
                "notes": notes,
                "printed": printed,
            }
            self._cache.write(self._path, json.dumps(receipt).encode())
