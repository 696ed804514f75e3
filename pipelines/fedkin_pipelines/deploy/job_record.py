"""What a results folder remembers of its job, so that `submit` finds the same one again."""

import secrets
from dataclasses import asdict, dataclass

from fedkin.core.names import slug
from fedkin.storage import files, formats
from fedkin.storage.stores import Place

FILE = ".job.json"


@dataclass(frozen=True)
class JobRecord:
    """The latest job of one results folder."""

    name: str
    """The name of its folder on the head. It is random, so no other user or study can have it."""
    job: str | None = None
    """Ray's id of the job."""
    inputs: str | None = None
    """A hash of the job's config and files."""

    @classmethod
    def of(cls, out: Place, study: str) -> "JobRecord":
        """Read a results folder's record, or make a new one."""
        files.require_regular(out / FILE)
        if not (out / FILE).exists():
            return cls(f"{slug(study)}-{secrets.token_hex(16)}")
        stored = files.read_versioned(out / FILE, formats.JOB, "name", "job", "inputs")
        return cls(stored["name"], stored["job"], stored["inputs"])

    def write(self, out: Place) -> None:
        """Store the record in a results folder."""
        files.write_versioned(out / FILE, formats.JOB, asdict(self))
