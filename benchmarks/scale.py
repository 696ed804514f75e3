"""Time and memory as clients, rounds and actors grow. Usage: scale.py [clients] [spill] [rounds] [server]"""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from common import fedkin

PROBES = Path(__file__).with_name("probes.py").absolute()
FASHION = {"data.source": "fashion-mnist", "partition.kind": "iid", "train.eval_every": 0}


def clients() -> None:
    """Random 8×8 images, so that every client has 40 rows however many there are."""
    print("| clients | s a round | peak memory |\n|---|---|---|")
    for count in (1_000, 10_000, 100_000):
        rng, rows = np.random.default_rng(0), 40 * count
        with tempfile.TemporaryDirectory() as scratch:
            np.savez(f"{scratch}/rows.npz", x=rng.integers(0, 256, (rows, 8, 8), np.uint8), y=rng.integers(0, 10, rows))
            settings = {"data.source": f"{scratch}/rows.npz", "partition": {"kind": "iid", "clients": count}}
            (run,), memory = fedkin(settings | {"train": {"rounds": 100, "per_round": 100, "eval_every": 0}})
        print(f"| {count:,} | {run['seconds_per_round']:.3f} | {max(memory) / 1e9:.1f} GB |", flush=True)


def spill() -> None:
    (run,), memory = fedkin(FASHION | {"partition.clients": 5000, "model": "cnn", "method": "ditto", "train.rounds": 2})
    print(
        f"Ditto, cnn, 5,000 clients: {max(memory) / 1e9:.1f} GB at the peak, {run['seconds_per_round']:.0f} s a round."
    )


def rounds() -> None:
    settings = {"partition.clients": 100, "data.limit": 6000, "train.per_round": 10, "train.rounds": 500}
    (run,), _ = fedkin(FASHION | settings | {"method": f"{PROBES}:Memory"})
    found = {row["round"]: f"{row['resident'] / 1e9:.2f}" for row in run["history"] if row["resident"]}
    print("The actors' memory in GB, by round:", found)


def server() -> None:
    settings = {"partition.clients": 32, "data": {"limit": 640, "merge_test": True}, "model": "cnn"}
    print("| actors | server's ms a round | MB received a round |\n|---|---|---|")
    for actors in (1, 2, 4, 8, 16):
        (run,), _ = fedkin(FASHION | settings | {"method": f"{PROBES}:ServerCost", "cluster.actors": actors})
        seconds, size = (
            statistics.median(row[k] for row in run["history"]) for k in ("server_seconds", "server_bytes")
        )
        print(f"| {actors} | {seconds * 1e3:.1f} | {size / 1e6:.1f} |", flush=True)


if __name__ == "__main__":
    studies = {study.__name__: study for study in (clients, spill, rounds, server)}
    for name in sys.argv[1:] or studies:
        studies[name]()
