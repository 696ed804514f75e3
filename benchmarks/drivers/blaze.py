"""BlazeFL's FedAvg, with a thread for each core. It needs Python 3.14, and tqdm beside it. Usage: blaze.py WORKLOAD"""

import os
import sys
import threading

import torch
from blazefl.contrib import FedAvgBaseServerHandler, FedAvgThreadPoolClientTrainer

from workloads import WORKLOADS, Laps, Workload, network, rows_of


class Models(threading.local):
    """Each thread builds its model once."""

    def select_model(self, name: str) -> torch.nn.Module:
        if not hasattr(self, "model"):
            self.model = network(name)
        return self.model


class Batches(list):
    """In place of a DataLoader, which no peer pays for."""

    dataset: torch.Tensor


class Shards:
    def __init__(self, work: Workload) -> None:
        self.work = work

    def get_dataloader(self, type_, cid, batch_size, generator):
        x, y = rows_of(self.work, cid)
        batches = Batches((x[own], y[own]) for own in torch.randperm(len(y), generator=generator).split(batch_size))
        batches.dataset = y
        return batches


class Quiet(FedAvgThreadPoolClientTrainer):
    def progress_fn(self, it):
        return it


def main(name: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    work, laps = WORKLOADS[name], Laps()
    common = {"model_selector": Models(), "model_name": work.model, "dataset": Shards(work), "device": "cpu"}
    common |= {"num_clients": work.clients, "batch_size": work.batch, "seed": 0}
    server = FedAvgBaseServerHandler(global_round=work.rounds, sample_ratio=work.per_round / work.clients, **common)
    clients = Quiet(epochs=1, lr=work.lr, num_parallels=os.cpu_count(), **common)
    while not server.is_stopped():
        clients.local_process(server.downlink_package(), server.sample_clients())
        for package in clients.uplink_package():
            server.load(package)
        laps.mark()
    laps.report(work, server.model)


if __name__ == "__main__":
    main(*sys.argv[1:])
