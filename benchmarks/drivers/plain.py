"""The loop that a researcher writes by hand, on all cores. Usage: plain.py WORKLOAD [DEVICE]"""

import sys

import torch

from workloads import WORKLOADS, Laps, epoch, network, rows_of


def main(name: str, device: str = "cpu") -> None:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # as in fedkin
    work, laps = WORKLOADS[name], Laps()
    model = network(work.model).to(device)
    shared = {key: value.clone() for key, value in model.state_dict().items()}
    for _ in range(work.rounds):
        mean = {key: torch.zeros_like(value) for key, value in shared.items()}
        for client in torch.randperm(work.clients)[: work.per_round].tolist():
            model.load_state_dict(shared)
            epoch(model, work, *rows_of(work, client, device))
            for key, value in model.state_dict().items():
                mean[key].add_(value, alpha=1 / work.per_round)  # the shards are equal
        shared = mean
        if device == "cuda":
            torch.cuda.synchronize()
        laps.mark()
    model.load_state_dict(shared)
    laps.report(work, model)


if __name__ == "__main__":
    main(*sys.argv[1:])
