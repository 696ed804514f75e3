"""One client's predictor as safetensors and JSON, and its use in a process that has neither Ray nor the run."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fedkin import methods, models, tasks
from fedkin.api.method import Sizes
from fedkin.api.predictor import Blend, Predictor
from fedkin.core.errors import InputError
from fedkin.core.rows import decode
from fedkin.core.seeding import seeded
from fedkin.core.weights import Layout, Weights
from fedkin.engine.context import Context
from fedkin.exports.code import Scoped, scope_of
from fedkin.exports.readout import WithReadout
from fedkin.hub.base import PREFIX
from fedkin.inspection.architecture import Factory
from fedkin.inspection.handling import clone, load, materialise
from fedkin.inspection.head_split import HeadSplit, View, Viewed
from fedkin.inspection.outputs import Logits, parts_of
from fedkin.storage import files, formats, mirror, packs
from fedkin.storage.stores import Given, place
from fedkin.tasks.task import Task
from fedkin.user_code import user_files

if TYPE_CHECKING:
    from fedkin.exports.inputs import EncodedInputs

MANIFEST, WEIGHTS, BASES = "export.json", "weights.safetensors", "base"


def serialise(
    predictor: Predictor | Blend, constants: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], bytes]:
    """The manifest's `members`, and the weights. `constants` has each model's frozen tensors."""
    tensors = {
        f"{place}/{key}": value
        for place, weights in enumerate(predictor.models)
        for key, value in (constants.get(weights.layout.model, {}) | dict(weights)).items()
    }

    def name(value: Tensor) -> str:
        tensors[key := f"context/{len(tensors)}"] = value
        return key

    def described(member: Predictor, share: float) -> dict[str, Any]:
        def whole(own: Weights) -> Weights:
            return Weights(
                constants.get(f"{member.method}/{own.layout.model}", {}) | dict(own), own.layout
            )

        found = {
            "share": share,
            "models": [w.layout.model for w in member.models],
            "temperature": member.temperature,
        }
        if member.context is None:
            return found
        context = tree_map_only(Weights, whole, member.context)
        return found | {"readout": member.method, "context": packs.encode(context, name)}

    members = list(map(described, predictor.members, predictor.shares))
    import safetensors.torch  # `import fedkin` needs only torch

    return members, safetensors.torch.save(
        {k: x.clone(memory_format=torch.contiguous_format) for k, x in tensors.items()}
    )


def task_of(about: Mapping[str, Any]) -> Task:
    """From export.json."""
    return tasks.stored(
        about["labels"], about.get("task"), (about.get("score") or {}).get("metric")
    )


class Export:
    """Inputs may be a path (a table, an image, a folder of images, `.npz`), a DataFrame or an array."""

    def __init__(self, folder: Path, factory: Factory | None, method: Any = None) -> None:
        from fedkin.data import tokens
        from fedkin.data.tabular.preprocessing import Preprocessing

        self.about = _with_bases_of(folder, files.read_versioned(folder / MANIFEST, formats.EXPORT))
        self.labels: list[str] = self.about["labels"]
        """The name of each class, or of each of the model's outputs."""
        self.task = task_of(self.about)
        self._preprocessing = Preprocessing(**self.about["preprocessing"])
        if self._preprocessing.ends:
            self.labels = tokens.stored(self._preprocessing.readers[0] or {}).names()
            self.task = replace(self.task, labels=tuple(self.labels))
        import safetensors.torch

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
                own = {
                    key.removeprefix(prefix): value
                    for key, value in tensors.items()
                    if key.startswith(prefix)
                }
                recipe = self.about["models"][name]
                parts.append(Weights(own, Layout(name, (), frozenset())))
                build = partial(self._module, folder, recipe, factory)
                if "readout" in member:
                    context = Context(packs.Unpacker({}).decode(member["context"], tensors))
                    rule = self.about["readouts"][member["readout"]]
                    self._modules.append(
                        self._with_readout(folder, rule, method, parts[0], context, build)
                    )
                else:
                    self._modules.append(build(own))
            members.append(
                Predictor(parts[0], parts[1] if parts[1:] else None, member["temperature"])
            )
        self._predictor = Blend(members, [member["share"] for member in self.about["members"]])

    @property
    def parts(self) -> tuple[list[nn.Module], Blend]:
        """The modules, and what makes probabilities of their logits."""
        return self._modules, self._predictor

    def _module(
        self,
        folder: Path,
        recipe: dict[str, Any],
        given: Factory | None,
        own: dict[str, Tensor],
        view: View = "whole",
    ) -> nn.Module:
        def build() -> nn.Module:
            module = self._build(given or _factory(folder, recipe), own, recipe.get("output", ""))
            return (
                module
                if view == "whole"
                else Viewed(
                    module, HeadSplit(**recipe["split"]).function(view, module, self._example)
                )
            )

        return _scoped(folder, None if given else recipe["name"], build)

    @property
    def _example(self) -> Tensor:
        """Token 0 is padding, and a model may refuse a row of it."""
        return decode(torch.ones(2, *self._preprocessing.shape), self._preprocessing.kind)

    def _with_readout(
        self,
        folder: Path,
        recipe: dict[str, Any],
        given: Any,
        weights: Weights,
        context: Context,
        of_model: Any,
    ) -> nn.Module:
        def make() -> nn.Module:
            method = (
                given(**recipe["options"])
                if isinstance(given, type)
                else given or _factory(folder, recipe, "method")()
            )

            def build(own: Weights, view: View) -> nn.Module:
                if own.layout.model == weights.layout.model:
                    return of_model(dict(weights) | dict(own), view)
                with seeded("export"):
                    load(module := method.modules(Sizes(**recipe["sizes"]))[own.layout.model], own)
                return module.eval()

            with seeded("export"), torch.no_grad():
                (module := WithReadout(method, weights, context, build))(
                    self._example
                )  # builds all that it applies
            return module.eval()

        return _scoped(folder, None if given else recipe["name"], make)

    def _build(self, factory: Factory, tensors: dict[str, Tensor], output: str) -> nn.Module:
        try:
            with seeded("export"):
                module = factory(tuple(self._preprocessing.shape), len(self.labels))
                logits = parts_of(materialise(module, self._example))[output]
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

    def prepare(self, inputs: Any, keep: Sequence[str] = (), **spelling: Any) -> "EncodedInputs":
        from fedkin.exports.inputs import prepare

        return prepare(inputs, self._preprocessing, self.about.get("reading", {}), spelling, keep)

    def compute(self, stored: np.ndarray) -> np.ndarray:
        """The probabilities of prepared rows, or [rows, 1] for a task without them."""
        parts = []
        with seeded("eval"), torch.no_grad():
            for chunk in torch.tensor(stored).split(
                min(self.task.prediction_batch, self.task.rows_at_once(stored.shape[1:]))
            ):
                x = decode(chunk, self._preprocessing.kind)
                linked = self._predictor.probabilities(
                    [module(x.clone()) for module in self._modules], self.task
                )
                parts.append(self.task.exported(linked, x))
        found = torch.cat(parts).numpy()
        if len(broken := np.flatnonzero(~np.isfinite(found).reshape(len(found), -1).all(1))):
            raise InputError(
                f"The model gives no finite prediction for {len(broken):,} row(s), such as row {broken[0]} (from 0)."
                " Look there for a value far outside training's range."
            )
        return self.task.in_units(found)


def _with_bases_of(folder: Path, about: dict[str, Any]) -> dict[str, Any]:
    """A base that was a folder is taken from `base/NAME` or `base` in the export, if somebody has put it there."""

    def moved(name: Any) -> Any:
        path, home = name.removeprefix(PREFIX), folder.absolute() / BASES
        found = [own for own in (home / Path(path).name, home) if (own / "config.json").is_file()]
        return name.replace(path, str(found[0])) if Path(path).is_absolute() and found else name

    for named in (
        *about["models"].values(),
        *filter(None, about["preprocessing"].get("readers", ())),
    ):
        if named.get("name") and "revision" in named.get("options", named):
            named["name"] = moved(named["name"])
    return about


def _scoped(folder: Path, source: str | None, build: Callable[[], nn.Module]) -> nn.Module:
    if not (reference := user_files.split_reference(source or "")):
        return build()
    with (scope := scope_of(folder / reference[0])).entered():
        return Scoped(build(), scope).eval()


def _factory(folder: Path, recipe: dict[str, Any], kind: str = "model") -> Any:
    registry, what = (models, "factory") if kind == "model" else (methods, "its class")
    if recipe["name"] is None:
        raise InputError(
            f"This {kind}, or an option of it, was a live Python object. Use load_export(folder, {kind}={what})."
        )
    reference = user_files.split_reference(recipe["name"])
    function = (
        user_files.load(folder / reference[0], reference[1])
        if reference
        else registry.find(recipe["name"])
    )
    return partial(function, **recipe["options"])


def load_export(folder: Given, model: Factory | None = None, method: Any = None) -> Export:
    """Open a folder that `fedkin export` wrote. If its model came from a file, the copy of that file is run.

    `model` is needed only if the run was given a live factory, which cannot be stored; `method` likewise, for a live
    method with a readout.
    """
    return Export(mirror.local(place(folder)), model, method)
