"""The head's side of `fedkin submit`. Results stay in ~/fedkin-results there, so a job that is sent again resumes."""

import sys

from fedkin.storage.stores import is_uri
from fedkin_pipelines import cli
from fedkin_pipelines.deploy import archive


def run(name: str) -> None:
    """`name` may also be a store's URI."""
    if not is_uri(name):
        (archive.folder_of(name) / "summary.json").unlink(missing_ok=True)  # an earlier job's is not this one's
    cli.main(["run", "config.yaml", "--out", name if is_uri(name) else str(archive.folder_of(name)), "--no-table"])


if __name__ == "__main__":
    run(*sys.argv[2:]) if sys.argv[1] == "run" else archive.send(*sys.argv[2:])
