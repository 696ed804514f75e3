"""Seconds a round of some methods, stacked against eager, on 100 Dirichlet clients with `lenet`."""

import sys

from common import fedkin

METHODS = ["ditto", "fedprism", "pfedme", "cosmos", "fedproto", "moon", "fedrod", "scaffold", "gpfl"]
SETTINGS = {
    "data": {"source": "fashion-mnist", "limit": 20_000},
    "partition": {"kind": "dirichlet", "clients": 100, "alpha": 0.5},
    "split.public": 500,
    "model": "lenet",
    "train": {"rounds": 4, "eval_every": 0},
    "sweep": {"method": sys.argv[1:] or METHODS, "train.engine": ["eager", "stacked"]},
}

if __name__ == "__main__":
    runs, _ = fedkin(SETTINGS)
    print("| method | eager, s | stacked, s | speed-up | accuracy, eager and stacked |\n" + "|---" * 5 + "|")
    for eager, stacked in zip(runs[::2], runs[1::2]):
        slow, fast = eager["seconds_per_round"], stacked["seconds_per_round"]
        scores = f"{eager['accuracy']:.3f}, {stacked['accuracy']:.3f}"
        print(f"| `{eager['method']}` | {slow:.2f} | {fast:.2f} | {slow / fast:.1f}× | {scores} |")
