"""The head's side of `fedkin submit`. Results stay in ~/fedkin-results there, so a job that is sent again resumes."""

import sys

from fedkin_pipelines import cli
from fedkin_pipelines.deploy import archive


def run(name: str) -> None:
    folder = archive.folder_of(name)
    (folder / "summary.json").unlink(missing_ok=True)  # so that an earlier job's is never taken for this one's
    cli.main(["run", "config.yaml", "--out", str(folder), "--no-table"])


if __name__ == "__main__":
    run(*sys.argv[2:]) if sys.argv[1] == "run" else archive.send(*sys.argv[2:])
