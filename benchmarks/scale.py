"""Time and memory as clients, data, rounds and actors grow. Usage: scale.py [STUDY ...]"""

import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet
import torch

from common import fedkin, medians
from fedkin import Weights, mix
from fedkin.methods import _neighbours
from fedkin.methods._clusters import mixtures

PROBES = Path(__file__).with_name("probes.py").absolute()
SAMPLED = {"per_round": 100, "eval_every": 0, "eval_clients": 1000}
HEADER = "| | first round, s | s a round | whole command, s | peak memory |\n|---|---|---|---|---|"
FASHION = {"data.source": "fashion-mnist", "partition.kind": "iid", "train.eval_every": 0}


def _arrays(folder: Path, rows: int, shape: tuple[int, ...], each: int | None = None) -> dict[str, object]:
    """Random bytes, in a folder of .npy files. With `each`, rows name their clients."""
    folder.mkdir()
    random, offset = (
        np.random.default_rng(0),
        np.lib.format.open_memmap(folder / "x.npy", "w+", "u1", (rows, *shape)).offset,
    )
    with (folder / "x.npy").open("r+b") as file:
        size, block = file.seek(0, 2), random.bytes(50_000_017)
        for start in range(file.seek(offset), size, len(block)):
            file.write(block[: size - start])
    np.save(folder / "y.npy", random.integers(0, 10, rows))
    if each:
        np.save(folder / "client.npy", np.arange(rows) // each)
    return {"data.source": str(folder)}


def _command(settings: dict[str, object], cold: bool) -> tuple[float, ...]:
    if cold:
        shutil.rmtree(Path(os.environ["FEDKIN_CACHE"], "prepared"), ignore_errors=True)
    (run,), memory = fedkin(settings)
    first, whole = run["history"][0]["timestamp"] - run["began"], run["ended"] - run["began"]
    return first, run["seconds_per_round"], whole, max(memory) / 1e9


def _row(name: str, settings: dict[str, object]) -> None:
    """A first command finds nothing prepared."""
    figures = medians(partial(_command, settings, name.endswith("first")))
    print("| {} | {:.0f} | {:.3f} | {:.0f} | {:.1f} GB |".format(name, *figures), flush=True)


def clients(scratch: Path) -> None:
    """Each client has 20 images of 8×8."""
    print(HEADER)
    for count in (1_000, 1_000_000):
        rows = _arrays(scratch / str(count), 20 * count, (8, 8), each=20)
        _row(f"{count:,} clients", rows | {"train": SAMPLED | {"rounds": 200}})


def large(scratch: Path) -> None:
    """Clients of 80 colour images of 32×32, in both cases."""
    print(HEADER)
    for name, rows, turns in (("0.25 GB, in memory", 80_000, [""]), ("12 GB", 3_920_000, [", first", ", again"])):
        settings = _arrays(scratch / str(rows), rows, (3, 32, 32)) | {
            "partition": {"kind": "iid", "clients": rows // 80}
        }
        for turn in turns:
            _row(name + turn, settings | {"train": SAMPLED | {"rounds": 20}})


def parquet(scratch: Path) -> None:
    """Two million rows of 100 numbers, in 20 files."""
    (scratch / "tables").mkdir()
    for site in range(20):
        values = np.random.default_rng(site).standard_normal((101, 100_000), np.float32)
        table = pa.table({f"x{i}": own for i, own in enumerate(values[1:])} | {"y": values[0] + values[1] > 0})
        pyarrow.parquet.write_table(table, scratch / f"tables/{site}.parquet", use_dictionary=False)
    print(HEADER)
    data = {"data": {"source": str(scratch / "tables"), "label": "y"}, "partition": {"kind": "iid", "clients": 25_000}}
    for turn in ("first", "again"):
        _row(f"Parquet, {turn}", data | {"train": SAMPLED | {"rounds": 20}})


def servers(_: Path) -> None:
    """FedAMP's mixtures beside a loop, and COSMOS's clustering by itself."""
    torch.set_num_threads(1)
    models, shares = [Weights({"w": torch.randn(200_000)}) for _ in range(200)], torch.rand(200, 200)
    began, _ = time.perf_counter(), [mix(models, row) for row in shares.tolist()]
    middle, _ = time.perf_counter(), mixtures(models, torch.stack([model.vector() for model in models]), shares)
    print(f"200 mixtures of 200 models: {(middle - began) / (time.perf_counter() - middle):.0f}× as fast as a loop.")
    del models, _
    centres = 3 * torch.randn(5, 2000, 10)
    messages = [(centres[i % 5] + torch.randn(2000, 10)).softmax(1).half() for i in range(10_000)]
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    d = _neighbours.distances(messages, messages, 10, cosine=True).numpy()
    found = max(_neighbours.greedy_clusters(d, _neighbours.auto_radius(d))) + 1
    more = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    seconds = time.perf_counter() - began
    print(f"10,000 clients in 5 groups: {found} clusters in {seconds:.0f} s, with {more / 1e9:.1f} GB more.")


def spill(_: Path) -> None:
    (run,), memory = fedkin(FASHION | {"partition.clients": 5000, "model": "cnn", "method": "ditto", "train.rounds": 2})
    print(
        f"Ditto, cnn, 5,000 clients: {max(memory) / 1e9:.1f} GB at the peak, {run['seconds_per_round']:.0f} s a round."
    )


def rounds(_: Path) -> None:
    settings = {"partition.clients": 100, "data.limit": 6000, "train.per_round": 10, "train.rounds": 500}
    (run,), _ = fedkin(FASHION | settings | {"method": f"{PROBES}:Memory"})
    found = {row["round"]: f"{row['resident'] / 1e9:.2f}" for row in run["history"] if row["resident"]}
    print("The actors' memory in GB, by round:", found)


def _server_cost(actors: int) -> list[float]:
    settings = {"partition.clients": 32, "data": {"limit": 640, "merge_test": True}, "model": "cnn"}
    (run,), _ = fedkin(FASHION | settings | {"method": f"{PROBES}:ServerCost", "cluster.actors": actors})
    return [statistics.median(row[key] for row in run["history"]) for key in ("server_seconds", "server_bytes")]


def server(_: Path) -> None:
    print("| actors | server's ms a round | MB received a round |\n|---|---|---|")
    for actors in (1, 2, 4, 8, 16):
        seconds, size = medians(partial(_server_cost, actors))
        print(f"| {actors} | {seconds * 1e3:.1f} | {size / 1e6:.1f} |", flush=True)


if __name__ == "__main__":
    studies = {study.__name__: study for study in (servers, clients, large, parquet, spill, rounds, server)}
    for name in sys.argv[1:] or studies:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["FEDKIN_CACHE"] = f"{scratch}/cache"
            studies[name](Path(scratch))
