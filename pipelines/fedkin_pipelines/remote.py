"""The head's side of `fedkin submit`, which starts this module as a Ray job.

`run NAME [fresh]` runs the job's config.yaml, and `send NAME OFFSET` prints a piece of its results.
They stay in ~/fedkin-results on the head, so a job that is submitted again resumes.
"""

import shutil
import sys
from pathlib import Path

from fedkin.storage.stores import is_uri
from fedkin_pipelines import cli
from fedkin_pipelines.deploy import archive
from fedkin_pipelines.running import command


def run(name: str, fresh: bool = False) -> None:
    """Run config.yaml in the working folder, and exit with the command's status.

    Args:
        name: The name of the results folder on the head, or a store's URI.
        fresh: Whether to discard the runs that the folder has from earlier jobs.
    """
    out = name
    if not is_uri(name):
        folder = archive.make_folder(name)
        _prepare_folder(folder, fresh)
        out = str(folder)
    cli.main(["run", "config.yaml", "--out", out, "--no-table"])


def _prepare_folder(folder: Path, fresh: bool) -> None:
    with command.locked(folder):
        # An earlier job's summary must not be taken for this one's.
        (folder / "summary.json").unlink(missing_ok=True)
        if fresh:
            shutil.rmtree(folder / "runs", ignore_errors=True)
            shutil.rmtree(folder / "stages", ignore_errors=True)


def main(action: str, name: str, *arguments: str) -> None:
    """Carry out one of the two command lines above."""
    if action == "run":
        run(name, fresh="fresh" in arguments)
    else:
        archive.send(name, offset=int(arguments[0]))


if __name__ == "__main__":
    main(*sys.argv[1:])
