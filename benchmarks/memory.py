"""The peak memory of all of a command's processes on a workload of peers.py, counted in two ways. It needs Linux.

Usage: memory.py [WORKLOAD ...]
Ray's workers are forked from one process, and share its pages until they write to them. The timed benchmarks count
those pages once for each process, because telling them apart would slow what is timed. The proportional set size counts
every page once, and so is the memory that the machine must have.
"""

import contextlib
import sys

import psutil

from common import fedkin, resident_memory, settings_for
from drivers.workloads import WORKLOADS


def proportional_memory(process: psutil.Process) -> int:
    """Return the sum of the proportional set sizes of a process and all its descendants."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total


def main() -> None:
    print("| workload | as in the timed benchmarks | each page once |\n|---|---|---|")
    for name in sys.argv[1:] or WORKLOADS:
        settings = settings_for(WORKLOADS[name]) | {"cluster.gpus_per_actor": 0}
        peaks = [max(fedkin(settings, meter)[1]) for meter in (resident_memory, proportional_memory)]
        print(f"| `{name}` |", *(f"{peak / 1e9:.2f} GB |" for peak in peaks), flush=True)


if __name__ == "__main__":
    main()
