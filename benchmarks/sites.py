"""What real sites' rules against singling out a person prevent, and what they cost, on the heart hospitals."""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

import consortium
import curious
from helpers import run

HEART = Path(__file__).parents[2] / "shared/data/heart_disease_uci.csv"
STUDY = consortium.HEART, {"data.recode": {"num": {"2": 1, "3": 1, "4": 1}}, "train.eval_every": 0, "metric": "auroc"}
WIDE = {"model.widths": [4000]}
CRAFTED = {
    "the defaults": {},
    "4,000 units, momentum 0.95": WIDE | {"train.lr": 0.3, "train.momentum": 0.95},
    "4,000 units, dropout 0.5": WIDE | {"train.lr": 0.5, "model.dropout": 0.5},
    "4,000 units, one step at a rate of 5": WIDE | {"train.lr": 5.0, "train.batch": 999},
    "4,000 units, focal loss at a rate of 2": WIDE | {"train.lr": 2.0, "train.focal": 5},
}


async def unchanged(start, trained, *_):
    return trained


def rows_found() -> None:
    sites = consortium.Consortium(pytest.MonkeyPatch(), consortium.hospitals(HEART))
    print("| study | rows found without the rule on units | with it |\n|---|---|---|")
    for number, (name, settings) in enumerate(CRAFTED.items()):
        counts = []
        for guard in (mock.patch("fedkin.privacy.telling_units.put_back", unchanged), contextlib.nullcontext()):
            sites.traffic.clear()
            with guard:
                assert run(*STUDY, {"train.rounds": 4}, settings, sites.keys, out=f"{number}-{len(counts)}").ok
            counts.append("{} of {}".format(*curious.people_found(sites)))
        print(f"| {name} | {' | '.join(counts)} |", flush=True)


def cost(seeds: int) -> None:
    print("\n| model | AUROC of FedAvg in a plain simulation | with split.blocks |\n|---|---|---|")
    for model in ("linear", "mlp"):
        cells = []
        for blocks in (False, True):
            settings = {"data.source": str(HEART), "model": model, "split.blocks": blocks, "sweep.seed": range(seeds)}
            scores = [each["auroc"] for each in run(*STUDY, settings, out=f"{model}-{blocks}").runs]
            cells.append(f"{statistics.mean(scores):.3f} ± {statistics.stdev(scores) / seeds**0.5:.3f}")
        print(f"| `{model}` | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=30)
    seeds = parser.parse_args().seeds
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        rows_found()
        cost(seeds)


if __name__ == "__main__":
    main()
