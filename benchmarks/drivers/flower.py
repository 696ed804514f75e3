"""Flower's simulation on Ray, with an actor for each core. Usage: flower.py WORKLOAD"""

import os
import sys
import tempfile
from pathlib import Path

import torch

from workloads import WORKLOADS, Laps, epoch, network, rows_of


def simulate(name: str) -> None:
    from flwr import app, clientapp, serverapp, simulation
    from flwr.serverapp.strategy import FedAvg

    work, clients, server = WORKLOADS[name], clientapp.ClientApp(), serverapp.ServerApp()

    @clients.train()
    def train(message, context):
        model, (x, y) = network(work.model), rows_of(work, int(context.node_config["partition-id"]))
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        epoch(model, work, x, y)
        weights, size = app.ArrayRecord(model.state_dict()), app.MetricRecord({"num-examples": len(y)})
        return app.Message(app.RecordDict({"arrays": weights, "metrics": size}), reply_to=message)

    @server.main()
    def serve(grid, _context):
        torch.manual_seed(0)
        model, laps = network(work.model), Laps()
        strategy = FedAvg(
            fraction_train=work.per_round / work.clients,
            fraction_evaluate=0.0,
            min_train_nodes=work.per_round,
            min_available_nodes=work.clients,
        )
        ended = strategy.start(grid, app.ArrayRecord(model.state_dict()), work.rounds, evaluate_fn=laps.mark)
        model.load_state_dict(ended.arrays.to_torch_state_dict())
        laps.report(work, model)

    one_core = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
    simulation.run_simulation(server, clients, num_supernodes=work.clients, backend_config=one_core)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        # A Ray that finds a launcher's file in its home does not ask the clouds' metadata addresses who it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "RAY_USAGE_STATS_ENABLED": "0"}
        os.environ.update(
            quiet, HOME=home, PYTHONPATH=str(Path(__file__).parent), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
        )
        simulate(*sys.argv[1:])
