"""The small studies of docs/conditions.md, and DP-SGD beside Opacus. Usage: conditions.py [STUDY ...]"""

import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch

import fedkin_pipelines
from common import medians, settings_for
from drivers.workloads import WORKLOADS, fedavg, network, rows_of
from fedkin.core.threads import keep_freed_memory
from fedkin.runtime.host import LocalHosts
from fedkin.runtime.server import Server
from fedkin_pipelines import backends
from fedkin_pipelines.config import loading
from fedkin_pipelines.report import page

BASE = {"model.widths": [64], "sweep.seed": [0, 1, 2], "cluster.backend": "inprocess", "tracking.enabled": False}
BASE["train"] = {"rounds": 30, "lr": 0.2, "batch": 16, "eval_every": 0, "keep_predictors": False}
IID, SKEWED = {"partition": {"kind": "iid", "clients": 20}}, {"partition": {"kind": "dirichlet", "alpha": 0.3}}
RULES = ("mean", "trimmed", "median", "krum", "multi-krum", "geomedian", "clipped")


def runs(*settings: dict) -> list[dict]:
    config = {}
    for key, value in (item for part in (BASE, *settings) for item in part.items()):
        config[key] = config.get(key, {}) | value if key == "train" else value
    with tempfile.TemporaryDirectory() as out, mock.patch.object(page, "write"):
        return fedkin_pipelines.run(config, out, quiet=True).runs


def mean(found: list[dict], key: str = "accuracy", scale: float = 100, form: str = ".1f") -> str:
    missing = sum(run.get(key) is None for run in found)
    return f"none in {missing}" if missing else format(scale * statistics.fmean(run[key] for run in found), form)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def privacy() -> None:
    row("ε", 1, 3, 10, "no privacy")
    silos = {"partition": {"kind": "iid", "clients": 4}, "train": {"rounds": 10, "batch": 64, "lr": 0.5}}
    fleet = {"partition": {"kind": "iid", "clients": 400}, "train": {"rounds": 20, "per_round": 100, "lr": 0.5}}
    for unit, own, clip in (("row", silos, 1.0), ("client", fleet, 0.5)):
        asked = [{"unit": unit, "epsilon": epsilon, "clip": clip} for epsilon in (1, 3, 10)]
        row(unit, *(mean(runs(own, {"privacy": section})) for section in (*asked, None)))


def faults() -> None:
    row("", *RULES)
    row("iid, no fault", *(mean(runs(IID, {"aggregate": rule})) for rule in RULES[:2]))
    for kind in ("label-flip", "sign-flip", "noise", "ipm", "alie"):
        row(f"iid, {kind}", *(mean(runs(IID, {"faulty": kind, "aggregate": rule})) for rule in RULES[:2]))
    for before in ("nnm", "none"):
        sections = [{"rule": rule} | ({"before": before} if rule != "mean" else {}) for rule in RULES]
        row(f"skewed, before: {before}", *(mean(runs(SKEWED, {"aggregate": section})) for section in sections))


def compression() -> None:
    row("", "accuracy", "MB up")
    for section in (None, "float16", "int8", "qsgd", {"kind": "topk", "fraction": 0.1}, "topk"):
        found = runs(SKEWED, {"compress": section})
        row(section, mean(found), mean(found, "bytes_up", 1e-6, ".2f"))


def clock() -> None:
    row("", "accuracy", "s to 80%", "s in all", "wasted", "slowest tenth")
    own = {"partition": {"kind": "dirichlet", "alpha": 0.3, "clients": 50}, "split.validation": 0.15}
    ways = [{}, {"invite": 1.3}, {"deadline": 0.4}, {"select": "oort"}, {"select": "power-of-choice"}]
    for way, rounds in (
        *((way, 60) for way in ways),
        ({"mode": "fedbuff", "buffer": 5}, 120),
        ({"mode": "fedasync"}, 600),
    ):
        train = {"rounds": rounds, "per_round": 10, "eval_every": rounds // 30}
        found = runs(own, {"train": train, "time": {"target": 0.8} | way})
        seconds = (mean(found, key, 1) for key in ("seconds_to_target", "simulated_seconds"))
        row(way, mean(found), *seconds, mean(found, "wasted_share", form=".0f"), mean(found, "slowest_score"))


def _opacus_round(model: torch.nn.Module, work, mode: str) -> Callable[[], object]:
    """Return a function that runs one round, with the rows in memory and Poisson batches."""
    import opacus

    kinds = {"hooks": (opacus.GradSampleModule, opacus.optimizers.DPOptimizer)}
    kinds["ghost"] = opacus.GradSampleModuleFastGradientClipping, opacus.optimizers.DPOptimizerFastGradientClipping
    wrapped = kinds[mode][0](model)
    options = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "expected_batch_size": work.batch}
    optimizer, loss = (
        kinds[mode][1](torch.optim.SGD(model.parameters(), work.lr), **options),
        torch.nn.CrossEntropyLoss(),
    )
    if mode == "ghost":
        loss = opacus.utils.fast_gradient_clipping_utils.DPLossFastGradientClipping(wrapped, optimizer, loss)

    def train(client: int) -> None:
        x, y = rows_of(work, client)
        for _ in range(len(y) // work.batch):
            if (taken := torch.rand(len(y)) < work.batch / len(y)).any():
                optimizer.zero_grad()
                loss(wrapped(x[taken]), y[taken]).backward()
                optimizer.step()

    return partial(fedavg, model, work._replace(rounds=1), train)


def _fedkin_round(work) -> Callable[[], object]:
    """Return a function that runs the next round in this process."""
    settings = settings_for(work._replace(rounds=1000)) | {"method": "fedavg", "privacy": {"unit": "row", "noise": 1.0}}
    setup = backends.plan(loading.read({}, list(settings.items()))).specs[0].setup
    server = Server(setup, LocalHosts(setup))
    server.begin()
    return lambda: server.advance(server.fed.round + 1, 0)


def _processor_seconds(rounds: list[Callable[[], object]]) -> list[float]:
    seconds = []
    for one_round in rounds:
        began = time.process_time()
        one_round()
        seconds.append(time.process_time() - began)
    return seconds


def speed() -> None:
    """All take turns on one core, and each first round is left out."""
    row("model", "Opacus, s a round", "Opacus with ghost clipping", "fedkin", "against the faster")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    keep_freed_memory()
    for work in (WORKLOADS[name]._replace(per_round=20) for name in ("device-mlp", "device-lenet")):
        rounds = [*(_opacus_round(network(work.model), work, mode) for mode in ("hooks", "ghost")), _fedkin_round(work)]
        _processor_seconds(rounds)
        *theirs, ours = medians(partial(_processor_seconds, rounds))
        row(f"`{work.model}`", *(f"{x:.2f}" for x in (*theirs, ours)), f"{min(theirs) / ours:.1f}×")


if __name__ == "__main__":
    studies = {study.__name__: study for study in (privacy, faults, compression, clock, speed)}
    for name in sys.argv[1:] or studies:
        studies[name]()
        print()
