"""The workloads of peers.py on one GPU: fedkin through Ray, beside the plain loop on that GPU."""

import sys

import torch

from common import fedkin, peer, settings_for
from drivers.workloads import WORKLOADS


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("Skipped: this needs a CUDA device.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| workload | plain loop, s | fedkin, s | speed-up | accuracy, plain and fedkin |\n" + "|---" * 5 + "|")
    for name, work in WORKLOADS.items():
        slow, accuracy, _ = peer(sys.executable, "plain.py", name, "cuda")
        (run,), _ = fedkin(settings_for(work) | {"tracking.enabled": False})
        fast, scores = run["seconds_per_round"], f"{accuracy:.3f}, {run['global_accuracy']:.3f}"
        print(f"| `{name}` | {slow:.3f} | {fast:.3f} | {slow / fast:.1f}× | {scores} |", flush=True)


if __name__ == "__main__":
    main()
