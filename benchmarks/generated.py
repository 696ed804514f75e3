"""Holds the default engine to the eager one on random models, methods, optimisers and ragged clients."""

import argparse
import multiprocessing
import re
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))


def run(seed: int):
    from fedkin.core.threads import threads
    from trials import trial

    with threads(1):
        return seed, trial(seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    engines, reasons, wrong = Counter(), Counter(), 0
    with multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
        for seed, found in pool.imap_unordered(run, range(arguments.first, arguments.first + arguments.models)):
            engines[found.engine] += 1
            reasons.update({re.sub(r"[\d.]*\d[\w.]*", "N", notice)[:200] for notice in found.notices})
            if found.disagreement or any("plain PyTorch" in notice for notice in found.notices):
                wrong += bool(found.disagreement)
                print(f"seed {seed}: {found}", file=sys.stderr, flush=True)
    print(*(f"{count:5}  {reason}" for reason, count in reasons.most_common()), sep="\n", file=sys.stderr)
    print(
        f"{arguments.models} models, {wrong} disagreements;",
        ", ".join(f"{n} {kind}" for kind, n in engines.most_common()),
    )
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
