"""The report's cost for 100 and for 1,000 runs, with the page, the table and the figures.

Ten real runs are made. A larger sweep is their copies under other rates, or under other seeds.
"""

import copy
import json
import tempfile
import time
from pathlib import Path

import fedkin_pipelines
from fedkin_pipelines.report import command

CONFIG = {"cluster.backend": "inprocess", "tracking.enabled": False, "train.rounds": 5, "split.validation": 0.15}
SWEEP = {"sweep": {"method": ["local", "fedavg", "ditto", "fedper", "fedprox"], "seed": [0, 1]}}


def seconds(folder: Path, real: dict, copies: int, key: str) -> float:
    runs = []
    for place in range(copies):
        for run in copy.deepcopy(real["runs"]):
            name = f"{key}{copies}-{place}-{run['id']}"
            (folder / "runs" / name).symlink_to(run["id"])
            if key == "rates":
                run["config"]["train"]["lr"] = run["swept"]["train.lr"] = (place + 1) / 1000
            else:
                run["seed"], run["partition_digest"] = run["seed"] + 2 * place, f"{run['partition_digest']}{place}"
            runs.append(run | {"id": name})
    (folder / "summary.json").write_text(json.dumps(real | {"runs": runs}))
    began = time.process_time()
    command.report([folder], "latex", [], folder / "paper", print)
    return time.process_time() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = fedkin_pipelines.run(CONFIG | SWEEP, scratch, quiet=True).folder
        real = json.loads((folder / "summary.json").read_text())
        for key in ("rates", "seeds"):
            few, many = (seconds(folder, real, copies, key) for copies in (10, 100))
            print(f"more {key}: {few:.1f} s for 100 runs, {many:.1f} s for 1,000: {many / few:.1f} times")


if __name__ == "__main__":
    main()
