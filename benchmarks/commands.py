"""What a user waits for: whole commands, through Ray and with MLflow and the report. python benchmarks/commands.py

Each is timed in a new folder, in turn with what it is compared to. The first turn fills the user's cache of kernels,
and is not counted. `heart` needs the UCI Heart Disease table, and runs if `--heart` names it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

from common import DRIVERS, TURNS, medians, settings_for
from drivers.workloads import WORKLOADS

TORCH = ("`import torch`", ["-c", "import torch"])


def run_of(settings: dict[str, object]) -> list[str]:
    return ["-m", "fedkin_pipelines", "run", *(f"{key}={json.dumps(value)}" for key, value in settings.items())]


def rows(heart: str | None) -> dict[str, tuple[list[str], int, tuple[str, list[str]]]]:
    """Each one's command, how often that has run before in its folder, and its peer."""
    table = {"source": heart, "label": "num", "client": "dataset", "drop": ["id"]}
    sweep = {"method": ["local", "fedavg", "fedper", "ditto"], "seed": [0, 1, 2, 3, 4], "train.lr": [0.01, 0.05]}
    plain = ("the plain loop's script", [str(DRIVERS / "plain.py"), "device-mlp"])
    return {
        "device-mlp": (run_of(settings_for(WORKLOADS["device-mlp"])), 0, plain),
        "digits": (run_of({"train.rounds": 1}), 0, TORCH),
        "cached": (run_of({"train.rounds": 1}), 1, TORCH),
    } | ({"heart": (run_of({"data": table, "sweep": sweep}), 0, TORCH)} if heart else {})


def seconds(arguments: list[str], before: int = 0) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(before + 1):
            began = time.perf_counter()
            subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - began


def both(command: list[str], before: int, theirs: list[str]) -> tuple[float, float]:
    return seconds(command, before), seconds(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--repeats", type=int, default=TURNS)
    parser.add_argument("--heart", type=os.path.abspath, metavar="CSV")
    arguments = parser.parse_args()
    known = rows(arguments.heart)
    if unknown := set(arguments.names) - known.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(known)}. heart needs --heart.")
    print("| command | fedkin, s | peer | its s | fedkin over the peer |\n|---|---|---|---|---|")
    for name in arguments.names or known:
        command, before, (peer, theirs) = known[name]
        seconds(command)
        mine, other = medians(partial(both, command, before, theirs), arguments.repeats)
        print(f"| `{name}` | {mine:.2f} | {peer} | {other:.2f} | {mine / other:.2f} |", flush=True)


if __name__ == "__main__":
    main()
