"""The workloads of peers.py on one GPU: fedkin through Ray, beside the plain loop on that GPU."""

import argparse
import importlib
import json
import sys
from pathlib import Path

import torch

from common import DRIVERS_FOLDER, fedkin, measured, settings_for

PLAIN_ON_GPU = """
import functools, runpy, torch, workloads
torch.backends.cudnn.allow_tf32 = False
torch.set_default_device("cuda")
load, train = workloads.load, workloads.train
workloads.load = functools.cache(lambda split: tuple(part.cuda() for part in load(split)))
workloads.train = lambda *given: (train(*given), torch.cuda.synchronize())[0]
runpy.run_path("plain.py")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drivers", type=Path, default=DRIVERS_FOLDER, help="the peers' drivers")
    drivers = parser.parse_args().drivers
    if not torch.cuda.is_available() or not (drivers / "workloads.py").exists():
        sys.exit(f"Skipped: this needs a CUDA device, and the peers' drivers in {drivers}.")
    sys.path.insert(0, str(drivers))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| workload | plain loop, s | fedkin, s | speed-up | accuracy, plain and fedkin |\n" + "|---" * 5 + "|")
    for name, work in importlib.import_module("workloads").WORKLOADS.items():
        plain = json.loads(measured([sys.executable, "-B", "-c", PLAIN_ON_GPU, name], drivers)[0])
        (run,), _ = fedkin(settings_for(work) | {"tracking.enabled": False})
        slow, fast = plain["s_per_round"], run["seconds_per_round"]
        scores = f"{plain['accuracy']:.3f}, {run['global_accuracy']:.3f}"
        print(f"| `{name}` | {slow:.3f} | {fast:.3f} | {slow / fast:.1f}× | {scores} |", flush=True)


if __name__ == "__main__":
    main()
