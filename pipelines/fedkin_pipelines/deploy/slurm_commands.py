"""Calls Slurm's own programs, and reads what they print."""

import re
import shlex
import subprocess
from typing import NamedTuple

from fedkin.core.errors import InputError, RunError

ENDED_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
RESERVED_OPTIONS = ("output", "error", "chdir", "array", "wrap", "wait", "clusters", "test-only")
"""The options of `sbatch` under which the job or its log could not be followed."""
RESERVED_LETTERS = ("-o", "-e", "-D", "-a", "-W", "-M")
"""Their short forms."""


class SlurmError(RunError):
    """One of Slurm's programs has failed."""


class JobStatus(NamedTuple):
    """A job as Slurm's controller knows it."""

    state: str
    reason: str
    """Why it waits, in Slurm's word."""
    exit_status: int
    """The exit status of its script, once that has ended."""
    description: str
    """All that Slurm says of it."""

    @property
    def has_ended(self) -> bool:
        """Whether the job will not run again."""
        return self.state in ENDED_STATES


def call(*command: str) -> str:
    """Run one of Slurm's programs, and return what it prints.

    Raises:
        InputError: Slurm is not installed here.
        SlurmError: The program has failed.
    """
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError as error:
        raise InputError(
            f"There is no `{command[0]}` here. Run this on a login node of the Slurm cluster."
        ) from error
    if done.returncode:
        raise SlurmError(done.stderr.strip() or f"{command[0]} has failed.")
    return done.stdout.strip()


def sbatch_options(text: str) -> list[str]:
    """Split the user's options for `sbatch` into words. No shell ever sees them.

    Raises:
        InputError: The text has something other than options, or an option that fedkin needs.
    """
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"Cannot read --sbatch: {error}.") from error
    may_be_value = False
    for word in words:
        if _is_reserved(word):
            raise InputError(f"--sbatch cannot have {word}: fedkin could not follow such a job.")
        is_option = word.startswith("-")
        if not is_option and not may_be_value:
            raise InputError(f"--sbatch takes options such as --nodes=2, and {word!r} is none.")
        may_be_value = is_option and "=" not in word
    return words


def _is_reserved(word: str) -> bool:
    if not word.startswith("--"):
        return word.startswith(RESERVED_LETTERS)
    name = word.removeprefix("--").partition("=")[0]
    return any(option.startswith(name) for option in RESERVED_OPTIONS)  # Names may be cut short.


def status_of(job_id: str) -> JobStatus | None:
    """Return a job's status, or None if it ended so long ago that Slurm has forgotten it."""
    try:
        description = call("scontrol", "show", "job", job_id)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    state = re.search(r"(?m)^\s+JobState=(\S+) Reason=(\S+)", description)
    exit_code = re.search(r"\sExitCode=(\d+):", description)
    if not state or not exit_code:
        raise SlurmError(f"Cannot read what scontrol says of job {job_id}: {description}")
    return JobStatus(state[1], state[2], int(exit_code[1]), description)


def seconds_left(job_id: str) -> float:
    """Return the time until a running job's limit, which is infinite if it has none."""
    text = call("squeue", "--noheader", f"--jobs={job_id}", "--format=%L")
    time_left = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    if not time_left:
        return float("inf")
    days, hours, minutes, seconds = map(int, time_left.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def cores_by_node(node_list: str, core_list: str) -> dict[str, int]:
    """Return the cores that a job has on each node, from lists such as `n[1-3]` and `8(x2),4`."""
    nodes = call("scontrol", "show", "hostnames", node_list).split()
    cores = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", core_list):
        cores += [int(count)] * int(repeats or 1)
    return dict(zip(nodes, cores, strict=True))


def host_of(node: str) -> str:
    """Return the name or the address under which Slurm itself reaches a node."""
    address = re.search(r"NodeAddr=(\S+)", call("scontrol", "show", "node", node))
    return address[1] if address else node
