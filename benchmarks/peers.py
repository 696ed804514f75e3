"""FedAvg on Fashion-MNIST in fedkin and in its peers, in turn on the same cores. Prints Markdown tables."""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from common import TURNS, fedkin, peer, settings_for
from drivers.workloads import TRAINING_ROWS, WORKLOADS, network
from fedkin.engine.kernels.dense import product

ROOT = Path(__file__).parents[1]
DRIVERS = {"plain": "plain.py", "pfl-research": "pfl_research.py", "flower": "flower.py"}


def ours(work, precision: str) -> tuple[float, float, int]:
    (run,), memory = fedkin(settings_for(work) | {"train.precision": precision, "cluster.gpus_per_actor": 0})
    return run["seconds_per_round"], run["global_accuracy"], max(memory)


def product_rate() -> float:
    """FLOP/s of a large float32 product on all cores, by the faster of torch's two libraries."""
    a, best = torch.randn(2048, 2048), float("inf")
    for multiply in [product, torch.mm] * 8:
        began = time.perf_counter()
        multiply(a, a)
        best = min(best, time.perf_counter() - began)
    return 2 * 2048**3 / best


def flops(work) -> int:
    """Of the products and convolutions in one round, forward and backward."""
    with FlopCounterMode(display=False) as counter:
        network(work.model)(torch.zeros(1, 1, 28, 28)).sum().backward()
    return counter.get_total_flops() * TRAINING_ROWS // work.clients * work.per_round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--peers", nargs="*", default=list(DRIVERS), choices=DRIVERS)
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv-peers", help="where the peers are installed")
    parser.add_argument("--blazefl", metavar="PYTHON", help="also run BlazeFL, with a Python 3.14 that has it")
    parser.add_argument("--repeats", type=int, default=TURNS, help="turns; the median is reported")
    parser.add_argument("--bfloat16", action="store_true", help="also run fedkin in lower precision")
    arguments = parser.parse_args()
    python = str(arguments.venv.absolute() / "bin/python") if set(arguments.peers) - {"plain"} else sys.executable
    if not Path(python).exists():
        sys.exit(f"The peers are not installed in {arguments.venv}. `make bench` installs them.")
    peers = {tool: (python, DRIVERS[tool]) for tool in arguments.peers}
    peers |= {"BlazeFL": (arguments.blazefl, "blaze.py")} if arguments.blazefl else {}
    rate, limits = product_rate(), []
    print("| workload | tool | s a round | against the fastest peer | accuracy | peak memory |\n" + "|---" * 6 + "|")
    for name in arguments.workloads or WORKLOADS:
        work, turns = WORKLOADS[name], {}
        for _ in range(arguments.repeats):
            turns.setdefault("fedkin", []).append(ours(work, "float32"))
            for tool, driver in peers.items():
                turns.setdefault(tool, []).append(peer(*driver, name))
            if arguments.bfloat16:
                turns.setdefault("fedkin, bfloat16", []).append(ours(work, "bfloat16"))
        medians = {tool: list(map(statistics.median, zip(*found))) for tool, found in turns.items()}
        fastest = min((medians[tool][0] for tool in peers), default=float("nan"))
        for tool, (seconds, accuracy, memory) in medians.items():
            cells = [f"`{name}`", tool, f"{seconds:.3f}", f"{fastest / seconds:.2f}×", f"{accuracy:.3f}"]
            print("|", " | ".join(cells), f"| {memory / 1e9:.1f} GB |", flush=True)
        count = flops(work)
        limits.append(
            f"| `{name}` | {count / 1e9:.1f} | {count / rate:.3f} | {count / rate / medians['fedkin'][0]:.0%} |"
        )
    print(f"\nA large product runs at {rate / 1e9:.0f} GFLOP/s here.\n")
    print("| workload | GFLOP a round | limit, s | fedkin's share of the limit |", "|---" * 4 + "|", *limits, sep="\n")


if __name__ == "__main__":
    main()
