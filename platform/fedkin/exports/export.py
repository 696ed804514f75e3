"""One client's predictor as safetensors and JSON, and its use in a process that has neither Ray nor the run."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from fedkin import models, tasks
from fedkin.api.predictor import Blend, Predictor
from fedkin.core import usercode
from fedkin.core.errors import InputError
from fedkin.core.rows import decode
from fedkin.core.seeding import seeded
from fedkin.core.weights import Layout, Weights
from fedkin.engine.eager import PREDICT_ROWS
from fedkin.exports.code import Scoped, scope_of
from fedkin.modules.architecture import Factory
from fedkin.modules.handling import clone, load, materialise
from fedkin.modules.outputs import Logits, parts_of
from fedkin.storage import files, formats
from fedkin.tasks.task import Task

if TYPE_CHECKING:
    from fedkin.exports.inputs import Prepared

MANIFEST, WEIGHTS = "export.json", "weights.safetensors"


def serialise(predictor: Predictor | Blend, constants: Mapping[str, Any]) -> tuple[list[dict[str, Any]], bytes]:
    """The manifest's `members`, and the weights. `constants` has each model's frozen tensors."""
    members = predictor.members if isinstance(predictor, Blend) else [predictor]
    tensors = {
        f"{place}/{key}": value.clone(memory_format=torch.contiguous_format)
        for place, weights in enumerate(predictor.models)
        for key, value in (constants.get(weights.layout.model, {}) | dict(weights)).items()
    }
    described = [
        {"share": share, "models": [w.layout.model for w in member.models], "temperature": member.temperature}
        for member, share in zip(members, predictor.shares if isinstance(predictor, Blend) else [1.0])
    ]
    return described, safetensors.torch.save(tensors)


def task_of(about: Mapping[str, Any]) -> Task:
    """From export.json."""
    return tasks.stored(about["labels"], about.get("task"), (about.get("score") or {}).get("metric"))


class Export:
    """Inputs may be a path (a table, an image, a folder of images, `.npz`), a DataFrame or an array."""

    def __init__(self, folder: Path, factory: Factory | None) -> None:
        from fedkin.data.tabular.preprocessing import Preprocessing

        self.about = files.read_versioned(folder / MANIFEST, formats.EXPORT)
        self.labels: list[str] = self.about["labels"]
        """The name of each class, or of each of the model's outputs."""
        self.task = task_of(self.about)
        self._preprocessing = Preprocessing(**self.about["preprocessing"])
        try:
            tensors = safetensors.torch.load((folder / WEIGHTS).read_bytes())
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"Cannot read {folder / WEIGHTS}: {error}") from error
        self._modules: list[nn.Module] = []
        members = []
        for member in self.about["members"]:
            parts = []
            for name in member["models"]:
                prefix = f"{len(self._modules)}/"
                own = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
                recipe = self.about["models"][name]
                self._modules.append(self._module(folder, recipe, factory, own))
                parts.append(Weights(own, Layout(name, (), frozenset())))
            members.append(Predictor(parts[0], parts[1] if parts[1:] else None, member["temperature"]))
        self._predictor = Blend(members, [member["share"] for member in self.about["members"]])

    @property
    def parts(self) -> tuple[list[nn.Module], Blend]:
        """The modules, and what makes probabilities of their logits."""
        return self._modules, self._predictor

    def _module(self, folder: Path, recipe: dict[str, Any], given: Factory | None, own: dict[str, Tensor]) -> nn.Module:
        output, reference = recipe.get("output", ""), usercode.split_reference(recipe["name"] or "")
        if given or not reference:
            return self._build(given or _factory(folder, recipe), own, output)
        scope = scope_of(folder / reference[0])
        with scope.entered():
            return Scoped(self._build(_factory(folder, recipe), own, output), scope).eval()

    def _build(self, factory: Factory, tensors: dict[str, Tensor], output: str) -> nn.Module:
        shape, kind = tuple(self._preprocessing.shape), self._preprocessing.kind
        try:
            with seeded("export"):
                module = factory(shape, len(self.labels))
                # Token 0 is padding, and a model may refuse a row of it.
                logits = parts_of(materialise(module, decode(torch.ones(2, *shape), kind)))[output]
            module = clone(module)  # a factory may give the same module every time
            module.register_forward_hook(Logits(output, output, logits.dim()))
            if missing := dict(module.named_parameters()).keys() - tensors.keys():
                raise KeyError(min(missing))
            load(module, tensors)
            module.eval()
        except (KeyError, RuntimeError) as error:
            raise InputError(f"The model does not fit the exported weights: {error!r}") from error
        return module

    def probabilities(self, inputs: Any, **spelling: Any) -> np.ndarray:
        """[rows, classes], or [rows, classes, height, width] for segmentation.

        `spelling` may have `decimal`, `dates`, `encoding` and `sheet`, for a file that is not saved as training's were.
        """
        if not self.task.has_probabilities:
            raise InputError(f"A model of {self.task.name} gives no probabilities. Use `predict`.")
        return self.apply(inputs, **spelling)[0]

    def predict(self, inputs: Any, **spelling: Any) -> np.ndarray:
        """Each row's likeliest class by name, measurement, relative log risk, 0 or 1 for each outcome, or mask."""
        return self.task.decided(self.apply(inputs, **spelling)[0])

    def apply(self, inputs: Any, **spelling: Any) -> tuple[np.ndarray, list[str] | None]:
        """The probabilities, and for image files the file of each row. Values unlike training's draw a warning."""
        prepared = self.prepare(inputs, **spelling)
        for notice in prepared.notices:
            warnings.warn(notice, stacklevel=2)
        return self.compute(prepared.stored), prepared.beside.get("file")

    def prepare(self, inputs: Any, keep: Sequence[str] = (), **spelling: Any) -> "Prepared":
        from fedkin.exports.inputs import prepare

        return prepare(inputs, self._preprocessing, self.about.get("reading", {}), spelling, keep)

    def compute(self, stored: np.ndarray) -> np.ndarray:
        """The probabilities of prepared rows, or [rows, 1] for a task without them."""
        parts = []
        with seeded("eval"), torch.no_grad():
            for chunk in torch.tensor(stored).split(PREDICT_ROWS):
                x = decode(chunk, self._preprocessing.kind)
                parts.append(self._predictor.probabilities([module(x.clone()) for module in self._modules], self.task))
        found = torch.cat(parts).numpy()
        if len(broken := np.flatnonzero(~np.isfinite(found).reshape(len(found), -1).all(1))):
            raise InputError(
                f"The model gives no finite prediction for {len(broken):,} row(s), such as row {broken[0]} (from 0)."
                " Look there for a value far outside training's range."
            )
        return self.task.in_units(found)


def _factory(folder: Path, recipe: dict[str, Any]) -> Factory:
    if recipe["name"] is None:
        raise InputError(
            "This model, or an option of it, was a live Python object. Load it with load_export(folder, model=factory)."
        )
    reference = usercode.split_reference(recipe["name"])
    function = usercode.load(folder / reference[0], reference[1]) if reference else models.find(recipe["name"])
    return partial(function, **recipe["options"])


def load_export(folder: str | Path, model: Factory | None = None) -> Export:
    """Open a folder that `fedkin export` wrote. If its model came from a file, the copy of that file is run.

    `model` is needed only if the run was given a live factory, which cannot be stored.
    """
    return Export(Path(folder), model)
