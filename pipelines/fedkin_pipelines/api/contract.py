"""The contract that every method keeps, built-in or not. `check_method` holds a method to it."""

import tempfile
import typing
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from fedkin import InputError, load_export
from fedkin.api.method import traits_of
from fedkin.core import trees
from fedkin.storage.checkpoints import Checkpoints
from fedkin.storage.stores import Place
from fedkin_pipelines import backends
from fedkin_pipelines.config import loading, schema
from fedkin_pipelines.planning import components
from fedkin_pipelines.planning.experiment import Experiment
from fedkin_pipelines.results import exporting
from fedkin_pipelines.results.folder import ResultsFolder, Summary
from fedkin_pipelines.results.predictors import Predictors
from fedkin_pipelines.running import command

SMALL = {
    "data.limit": 400,
    "partition": {"kind": "dirichlet", "clients": 5, "alpha": 0.5},
    "model": {"name": "mlp", "widths": [16, 16]},
    "train": {"rounds": 7, "lr": 0.1, "batch": 16, "eval_every": 0},
    "cluster": {"backend": "inprocess", "actors": 2},
    "tracking.enabled": False,
}
LEARNS = {
    "data.limit": None,
    "partition.clients": 10,
    "partition.alpha": 0.3,
    "model": "mlp",
    "split.public": "auto",
}
LEARNS |= {"train.rounds": 20, "train.lr": 0.05, "train.batch": 10, "cluster.actors": 1}
CONDITIONS: dict[str, dict[str, Any]] = {
    "row privacy": {"privacy": {"unit": "row", "noise": 0.5}},
    "client privacy": {"privacy": {"unit": "client", "noise": 0.2, "clip": 0.1}},
    "forged updates": {"faulty": "sign-flip"},
    "robust rules": {"aggregate": "trimmed"},
    "compression": {"compress": "int8"},
    "time and flipped labels": {
        "time": {"invite": 1.3, "select": "power-of-choice"},
        "faulty": "label-flip",
    },
    "asynchrony": {"time": {"mode": "fedbuff", "buffer": 2}},
}
BRIEF = {
    "data.limit": 100,
    "partition.kind": "iid",
    "split.public": "auto",
    "train.rounds": 3,
    "train.per_round": 3,
}
ROUNDING = 2e-3  # float32 sums in another order, carried through seven rounds


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise AssertionError(complaint)


class Contract:
    """Each public method is one clause. It raises `AssertionError` if the method breaks it."""

    def __init__(
        self,
        method: Any,
        folder: Path,
        variations: Mapping[str, Mapping[str, Any]] | None = None,
        model: Any = None,
    ) -> None:
        self.method, self.folder, self.variations = method, folder, variations or {}
        self._model = {"model": model} if model else {}
        self._count = 0

    def _experiment(self, changes: Mapping[str, Any]) -> Experiment:
        return backends.plan(
            loading.read(SMALL, [("method", self.method), *changes.items(), *self._model.items()])
        )

    def _run(self, changes: Mapping[str, Any], out: Place | None = None) -> tuple[Summary, Place]:
        self._count += 1
        results = command.execute(
            self._experiment(changes),
            out or self.folder / str(self._count),
            quiet=True,
            report=False,
        )
        _require(results.ok, f"With {changes}, the run fails: {results.runs[0]['error']}")
        return results.runs[0], results.folder

    @cached_property
    def _plain(self) -> tuple[Summary, Place]:
        return self._run({})

    @staticmethod
    def _weights(run: Summary, out: Place) -> torch.Tensor:
        stored = Predictors(out / "runs" / run["id"])
        parts = [
            (member.models, member.context)
            for client in sorted(stored)
            for member in stored[client].members
        ]
        return torch.cat([torch.as_tensor(x).flatten().double() for x in trees.leaves(parts)])

    def learns(self) -> None:
        accuracy = self._run(LEARNS)[0]["accuracy"]
        _require(accuracy > 0.7, f"On digits its accuracy is only {accuracy:.3f}.")

    def stacked_equals_eager(self) -> None:
        stacked, eager = self._plain, self._run({"train.engine": "eager"})
        _require(stacked[0]["engine"] == "stacked", "It does not run on the stacked engine.")
        gap = float((self._weights(*stacked) - self._weights(*eager)).abs().max())
        _require(gap < ROUNDING, f"Its weights differ by {gap:.2g} between the engines.")
        _require(
            stacked[0]["bytes_up"] == eager[0]["bytes_up"],
            "Its traffic differs between the engines.",
        )

    def ray_equals_in_process(self) -> None:
        exact = {"train.engine": "eager"}
        here, there = (
            self._run(exact | {"cluster.actors": 1})[0],
            self._run(exact | {"cluster.backend": "ray"})[0],
        )
        _require(
            here["digest"] == there["digest"],
            "Its state differs on Ray. Does it keep any outside `state`?",
        )
        _require(here["accuracy"] == there["accuracy"], "Its score differs on Ray.")

    def resumes(self) -> None:
        sampled = {"train.per_round": 3, "train.eval_every": 2, "train.momentum": 0.5}
        short, out = self._run(sampled | {"train.rounds": 4})
        _require(
            Checkpoints(out / "runs" / short["id"] / "checkpoint").newest(),
            "It leaves no checkpoint.",
        )
        (resumed, _), (straight, other) = self._run(sampled, out), self._run(sampled)
        _require(resumed["digest"] == straight["digest"], "A resumed run ends in another state.")
        histories = [
            ResultsFolder(folder).rounds().select(["round", "accuracy", "bytes_up"])
            for folder in (out, other)
        ]
        _require(histories[0] == histories[1], "A resumed run has another history.")

    def survives_sampling_and_tiny_clients(self) -> None:
        rng, owners = np.random.default_rng(0), np.repeat(np.arange(6), [1, 2, 3, 9, 40, 45])
        data = (rng.uniform(-1, 1, (100, 1, 8, 8)), rng.integers(0, 3, 100), owners)
        tiny = {
            "data.source": data,
            "partition.kind": "natural",
            "train.per_round": 2,
            "train.dropout": 0.4,
        }
        run, out = self._run(
            tiny | {"split.newcomers": 1, "split.newcomer_rounds": 2, "train.eval_every": 1}
        )
        clients = ResultsFolder(out).clients().to_pydict()
        _require(
            run["accuracy"] is not None and len(clients["client"]) == 6,
            "Some clients are not reported.",
        )
        _require(clients["accuracy"][0] is None, "A client without test rows has a score.")

    def export_predicts_what_was_scored(self) -> None:
        (run, out), population = self._plain, self._experiment({}).specs[0].setup.population
        scored = ResultsFolder(out).clients()["accuracy"].to_pylist()
        for client, folder in enumerate(
            exporting.export(out, run["id"], None, self.folder / "exports").values()
        ):
            rows = population.rows(client, "test")
            model = load_export(
                folder, method=None if isinstance(self.method, str | dict) else self.method
            )
            guesses = model.probabilities(np.asarray(population.inputs.stored[rows.index])).argmax(
                1
            )
            accuracy = (guesses == rows.labels.numpy()).mean()
            _require(
                accuracy == scored[client],
                f"Client {client}'s export scores {accuracy}, not {scored[client]}.",
            )

    def shares_training(self) -> None:
        """Runs that differ only in an option of `after_training` end as they would alone."""
        options = components.method_options(self.method)
        for name in traits_of(self._experiment({}).specs[0].setup.method).after_training:
            (given, changed), key = self._changes(name, options[name]), f"method.{name}"
            given["train.eval_every"] = 3
            both = self._experiment(given | {f"sweep.{key}": [options[name].default, changed]})
            shared = command.execute(both, self.folder / f"shared-{name}", quiet=True, report=False)
            alone, out = self._run(given | {key: changed})
            histories = shared.rounds(alone["id"]), ResultsFolder(out).rounds()
            columns = ["round", "loss", "bytes_up"]
            same = histories[0].select(columns) == histories[1].select(columns)
            _require(same, f"{name} is in after_training, and yet it changes the training.")

    def takes_conditions(self) -> list[str]:
        """Under each condition it either runs or is refused by name before training. Returns those that it takes."""
        taken = []
        for name, settings in CONDITIONS.items():
            try:
                self._run(BRIEF | settings)
                taken.append(name)
            except InputError as error:
                _require(" cannot take " in str(error), f"Under {name}: {error}")
        return taken

    def _changes(self, name: str, setting: schema.Setting) -> tuple[dict[str, Any], Any]:
        """The options under which this one has an effect, and another value of it."""
        given = {f"method.{key}": value for key, value in self.variations.get(name, {}).items()}
        changed = given.pop(f"method.{name}", None)
        return given, _another(name, setting) if changed is None else changed

    def every_option_matters(self) -> None:
        for name, setting in components.method_options(self.method).items():
            given, changed = self._changes(name, setting)
            before, after = (
                self._run(given) if given else self._plain,
                self._run(given | {f"method.{name}": changed}),
            )
            same = all(before[0][key] == after[0][key] for key in ("digest", "loss"))
            _require(not same, f"Changing {name} to {changed!r} changes nothing.")


def _another(name: str, setting: schema.Setting) -> Any:
    default = setting.default
    if typing.get_origin(setting.kind) is Literal:
        return next(choice for choice in typing.get_args(setting.kind) if choice != default)
    if isinstance(default, bool | int):
        return not default if isinstance(default, bool) else default + 1
    _require(
        isinstance(default, float),
        f"Say how to vary {name}: variations={{{name!r}: {{{name!r}: value}}}}.",
    )
    return default / 2 or 0.1


CLAUSES = tuple(
    name for name, value in vars(Contract).items() if isinstance(value, Callable) and name[0] != "_"
)  # type: ignore[arg-type]


def check_method(
    method: Any,
    variations: Mapping[str, Mapping[str, Any]] | None = None,
    skip: Iterable[str] = (),
    model: Any = None,
) -> None:
    """Raise `AssertionError` unless a method (a class, a name or "file.py:Class") keeps every clause not in `skip`.

    Each option must change the result. `variations` says, for an option, which options to set to show that:
    its own new value, and any others without which it has no effect. `model` takes the place of a small MLP on
    digits, for a method that needs a pretrained one.
    """
    with tempfile.TemporaryDirectory() as scratch:
        contract = Contract(method, Path(scratch), variations, model)
        for clause in CLAUSES:
            if clause not in skip:
                getattr(contract, clause)()
