"""FedAvg on Fashion-MNIST in fedkin and in three peers, in turn on the same cores. Prints Markdown tables."""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from common import DRIVERS_FOLDER, fedkin, measured, settings_for
from fedkin.engine.kernels.dense import product

ROOT = Path(__file__).parents[1]
DRIVERS = {"plain": "plain.py", "pfl-research": "apple_pfl.py", "flower": "flower.py"}


def peers_python(folder: Path) -> str:
    """Flower pins its own Ray, so the peers get an environment of their own."""
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in ([f"torch=={torch.__version__.partition('+')[0]}"], ["pfl", "flwr[simulation]"]):
            subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True)
        (folder / "installed").touch()
    return str(folder / "bin/python")


def ours(work, precision: str) -> tuple[float, float, int]:
    (run,), memory = fedkin(settings_for(work) | {"train.precision": precision, "cluster.gpus_per_actor": 0})
    return run["seconds_per_round"], run["global_accuracy"], max(memory)


def theirs(python: str, driver: Path, workload: str) -> tuple[float, float, int]:
    output, memory = measured([python, "-B", str(driver), workload], driver.parent)
    found = json.loads(next(line for line in output.splitlines() if line.startswith('{"tool"')))
    return found["s_per_round"], found["accuracy"], max(memory)


def product_rate() -> float:
    """FLOP/s of a large float32 product on all cores, by the faster of torch's two libraries."""
    a, best = torch.randn(2048, 2048), float("inf")
    for multiply in [product, torch.mm] * 8:
        began = time.perf_counter()
        multiply(a, a)
        best = min(best, time.perf_counter() - began)
    return 2 * 2048**3 / best


def flops(workloads, work) -> int:
    """Of the products and convolutions in one round, forward and backward."""
    with FlopCounterMode(display=False) as counter:
        workloads.build(work.model)(torch.zeros(1, 1, 28, 28)).sum().backward()
    return counter.get_total_flops() * 60_000 // work.clients * work.per_round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--peers", nargs="*", default=list(DRIVERS), choices=DRIVERS)
    parser.add_argument("--drivers", type=Path, default=DRIVERS_FOLDER, help="the peers' drivers")
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv-peers", help="where the peers are installed")
    parser.add_argument("--repeats", type=int, default=1, help="turns; the median is reported")
    parser.add_argument("--bfloat16", action="store_true", help="also run fedkin in lower precision")
    arguments = parser.parse_args()
    if not (arguments.drivers / "workloads.py").exists():
        sys.exit(f"Skipped: the peers' drivers are not in {arguments.drivers}.")
    sys.path.insert(0, str(arguments.drivers))
    workloads = importlib.import_module("workloads")
    python = peers_python(arguments.venv) if set(arguments.peers) - {"plain"} else sys.executable
    rate, limits = product_rate(), []
    print("| workload | tool | s a round | against the fastest peer | accuracy | peak memory |\n" + "|---" * 6 + "|")
    for name in arguments.workloads or workloads.WORKLOADS:
        work, turns = workloads.WORKLOADS[name], {}
        for _ in range(arguments.repeats):
            turns.setdefault("fedkin", []).append(ours(work, "float32"))
            for peer in arguments.peers:
                turns.setdefault(peer, []).append(theirs(python, arguments.drivers / DRIVERS[peer], name))
            if arguments.bfloat16:
                turns.setdefault("fedkin, bfloat16", []).append(ours(work, "bfloat16"))
        medians = {tool: list(map(statistics.median, zip(*found))) for tool, found in turns.items()}
        fastest = min((medians[peer][0] for peer in arguments.peers), default=float("nan"))
        for tool, (seconds, accuracy, memory) in medians.items():
            cells = [f"`{name}`", tool, f"{seconds:.3f}", f"{fastest / seconds:.2f}×", f"{accuracy:.3f}"]
            print("|", " | ".join(cells), f"| {memory / 1e9:.1f} GB |", flush=True)
        count = flops(workloads, work)
        limits.append(
            f"| `{name}` | {count / 1e9:.1f} | {count / rate:.3f} | {count / rate / medians['fedkin'][0]:.0%} |"
        )
    print(f"\nA large product runs at {rate / 1e9:.0f} GFLOP/s here.\n")
    print("| workload | GFLOP a round | limit, s | fedkin's share of the limit |", "|---" * 4 + "|", *limits, sep="\n")


if __name__ == "__main__":
    main()
