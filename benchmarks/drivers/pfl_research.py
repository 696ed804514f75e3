"""Apple's pfl-research, in one process on all cores. Usage: pfl_research.py WORKLOAD"""

import sys

import torch
from pfl import algorithm, data, hyperparam
from pfl.aggregate.simulate import SimulatedBackend
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel

from workloads import WORKLOADS, Laps, network, rows_of


class Scored(torch.nn.Sequential):
    """pfl asks a module for its loss and its metrics. It is given no metrics to pay for."""

    def loss(self, x, y, eval=False):
        return torch.nn.functional.cross_entropy(self(x), y)

    def metrics(self, x, y, eval=True):
        return {}


class Timed(Laps, TrainingProcessCallback):
    def after_central_iteration(self, *_, **__):
        self.mark()
        return False, Metrics()


def main(name: str) -> None:
    torch.manual_seed(0)
    work, laps = WORKLOADS[name], Timed()
    model = Scored(*network(work.model))
    sampler = data.get_user_sampler("minimize_reuse", list(range(work.clients)))
    clients = data.FederatedDataset(lambda client: Dataset(rows_of(work, client), user_id=str(client)), sampler)
    rounds = algorithm.NNAlgorithmParams(
        central_num_iterations=work.rounds,
        evaluation_frequency=work.rounds + 1,
        train_cohort_size=work.per_round,
        val_cohort_size=0,
    )
    algorithm.FederatedAveraging().run(
        algorithm_params=rounds,
        backend=SimulatedBackend(clients, None),
        model=PyTorchModel(model, torch.optim.SGD, central_optimizer=torch.optim.SGD(model.parameters(), 1.0)),
        model_train_params=hyperparam.NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=work.lr, local_batch_size=work.batch
        ),
        model_eval_params=hyperparam.NNEvalHyperParams(local_batch_size=None),
        callbacks=[laps],
        send_metrics_to_platform=False,
    )
    laps.report(work, model)


if __name__ == "__main__":
    main(*sys.argv[1:])
