"""The loop that a researcher writes by hand, on all cores. Usage: plain.py WORKLOAD [DEVICE]"""

import sys

import torch

from workloads import WORKLOADS, epoch, fedavg, network, rows_of


def main(name: str, device: str = "cpu") -> None:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # as in fedkin
    work = WORKLOADS[name]
    model = network(work.model).to(device)
    fedavg(model, work, lambda client: epoch(model, work, *rows_of(work, client, device))).report(work, model)


if __name__ == "__main__":
    main(*sys.argv[1:])
