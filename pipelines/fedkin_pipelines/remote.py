"""The head's side of `fedkin submit`. Results stay in ~/fedkin-results there, so a job that is sent again resumes."""

import shutil
import sys

from fedkin.storage.stores import is_uri
from fedkin_pipelines import cli
from fedkin_pipelines.deploy import archive
from fedkin_pipelines.running import command


def run(name: str, fresh: str = "") -> None:
    """`name` may also be a store's URI."""
    if not is_uri(name):
        with command.locked(folder := archive.folder_of(name)):
            (folder / "summary.json").unlink(missing_ok=True)  # an earlier job's is not this one's
            for kind in ("runs", "stages") if fresh else ():
                shutil.rmtree(folder / kind, ignore_errors=True)
    cli.main(
        [
            "run",
            "config.yaml",
            "--out",
            name if is_uri(name) else str(archive.folder_of(name)),
            "--no-table",
        ]
    )


if __name__ == "__main__":
    run(*sys.argv[2:]) if sys.argv[1] == "run" else archive.send(*sys.argv[2:])
