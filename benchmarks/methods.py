"""Seconds a round of some methods, stacked against eager, on 40 Dirichlet clients with `lenet`."""

import sys
from functools import partial

from common import fedkin, medians

METHODS = ["ditto", "fedprism", "pfedme", "cosmos", "fedproto", "moon", "fedrod", "scaffold", "gpfl"]
SETTINGS = {
    "data": {"source": "fashion-mnist", "limit": 8_000},
    "partition": {"kind": "dirichlet", "clients": 40, "alpha": 0.5},
    "split.public": 500,
    "model": "lenet",
    "train": {"rounds": 3, "eval_every": 0},
    "sweep": {"train.engine": ["eager", "stacked"]},
}


def turn(method: str) -> list[float]:
    runs, _ = fedkin(SETTINGS | {"method": method})
    return [run[key] for key in ("seconds_per_round", "accuracy") for run in runs]


if __name__ == "__main__":
    print("| method | eager, s | stacked, s | speed-up | accuracy, eager and stacked |\n" + "|---" * 5 + "|")
    for method in sys.argv[1:] or METHODS:
        slow, fast, *scores = medians(partial(turn, method))
        accuracies = ", ".join(f"{score:.3f}" for score in scores)
        print(f"| `{method}` | {slow:.2f} | {fast:.2f} | {slow / fast:.1f}× | {accuracies} |", flush=True)
