"""How busy a sweep of 16 runs keeps the cores that Ray's autoscaler has granted, from no worker and back."""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from clusters import Cluster, named, wait_for
from helpers import keys, spawn

SWEEP = {
    "data.source": "fashion-mnist",
    "partition": {"kind": "iid", "clients": 100},
    "model": "lenet",
    "train.eval_every": 0,
    "train.keep_predictors": False,
    "sweep.train.lr": [step / 200 for step in range(1, 17)],
    "tracking.enabled": False,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2, help="the most worker nodes, of one core each")
    parser.add_argument("--rounds", type=int, default=20, help="the rounds of each run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Cluster() as cluster:
        os.chdir(folder)
        file = cluster.start_autoscaling({"CPU": 1}, most=arguments.nodes)
        head = cluster.nodes[0]
        settings = SWEEP | {"train.rounds": arguments.rounds, "cluster": {"address": cluster.address, "file": file}}
        command = spawn("run", *keys(settings), "--out", "out", env=cluster.env)

        granted = 0.0
        used = {}
        last = time.monotonic()
        while command.poll() is None:
            time.sleep(0.5)
            workers = len(named(head, "raylet")) - 1
            granted += workers * (time.monotonic() - last)
            last = time.monotonic()
            for actor in named(head, "ray::ClientActor"):
                with contextlib.suppress(psutil.Error):
                    used[actor.pid] = sum(actor.cpu_times()[:2])
        assert command.returncode == 0, Path("log").read_text()
        wait_for(lambda: len(named(head, "raylet")) == 1, "the workers to go")
        busy = sum(used.values())
        print(f"The client actors computed for {busy:.0f} of {granted:.0f} granted core-seconds: {busy / granted:.0%}.")
        print(f"The last worker was gone {time.monotonic() - last:.0f} s after the command.")


if __name__ == "__main__":
    main()
