"""What is wrong with a run, as far as that can be known without Ray."""

from fedkin import methods
from fedkin.api.method import traits_of
from fedkin.core.errors import InputError
from fedkin.engine.refusals import Unstackable
from fedkin.runtime.setup import RunSetup
from fedkin_pipelines.config import schema
from fedkin_pipelines.planning import components
from fedkin_pipelines.planning.run_spec import RunSpec


def require_stackable(setup: RunSetup, model: str) -> None:
    if setup.models[model].rows_apart:
        return
    try:
        setup.engine(setup.population.inputs, "cpu").router.planner.require(model)
    except Unstackable as reason:
        raise InputError(
            f"train.engine is stacked, but {model} cannot be: {reason}. Use auto."
        ) from reason


def check_method(spec: RunSpec) -> None:
    setup, name, traits = spec.setup, spec.method.name, traits_of(spec.setup.method)
    if setup.task.name not in traits.tasks:
        raise InputError(
            f"The method {name} cannot serve {setup.task.name}; it serves {', '.join(traits.tasks)}."
        )
    if hasattr(setup.method, "refuses") and (reason := setup.method.refuses(setup.task)):
        raise InputError(f"The method {name} cannot serve {setup.task.name}: {reason}.")
    if len(set(setup.dealt)) > 1 and not traits.mixed_models and name != components.PICK:
        able = [
            other for other in methods.built_in() if traits_of(methods.find(other)).mixed_models
        ]
        raise InputError(
            f"The method {name} averages weights, so it cannot take mixed architectures"
            f" ({', '.join(setup.dealt)}). These can: {', '.join(able)}."
        )
    if len(setup.population.pool) < (traits.min_pool or 0):
        raise InputError(f"The method {name} needs a public pool; raise split.public.")
    if traits.reads_features:
        try:
            widths = {model.name: model.split.width for model in setup.models.values()}
        except InputError as error:
            raise InputError(f"The method {name} needs a model's features. {error}") from error
        if len(set(widths.values())) > 1:
            listed = ", ".join(f"{width} in {model}" for model, width in widths.items())
            raise InputError(
                f"The method {name} needs features of one width before the last layer, and finds {listed}."
            )
    for model in (setup.models[dealt] for dealt in setup.dealt):
        if traits.slices and spec.models[model.name].base:
            raise InputError(
                f"The method {name} slices a model's hidden units, and {model.name} is pretrained."
            )
        if traits.slices:
            sliceable = model.layout.typed("Linear", "Conv?d", "BatchNorm")
            odd = [x.types[0] for x in model.layout.modules if x not in sliceable]
            if odd or model.joins:
                raise InputError(
                    f"The method {name} slices dense, convolutional and BatchNorm layers, and the model {model.name}"
                    f" {f'has weights in a {odd[0]}' if odd else 'concatenates their outputs'}."
                )
        if len(model.layout.layers) < traits.min_layers:
            raise InputError(
                f"The method {name} needs a model with at least {traits.min_layers} layers."
            )
        for option, setting in schema.settings_of(spec.method.target).items():
            if (
                setting.about.get("names") == "layers"
                and (choice := spec.method.options[option]) is not None
            ):
                try:
                    model.layout.choose(choice)
                except InputError as error:
                    raise InputError(f"method.{option}: {error}") from error


def check_training(spec: RunSpec) -> None:
    train, population = spec.config.train, spec.setup.population
    if train.per_round and train.per_round > len(population.members):
        raise InputError(
            f"train.per_round is {train.per_round}, and {len(population.members)} clients take part."
        )
    if train.select == "validation" and not len(population.shares["validation"].index):
        raise InputError("train.select chooses on validation rows; set split.validation above 0.")
    if train.select == "validation" and not train.eval_every:
        raise InputError(
            "train.select chooses among the rounds that are evaluated; set train.eval_every above 0."
        )
    if train.select == "validation" and hasattr(spec.setup.method, "after_rounds"):
        raise InputError(
            f"train.select cannot choose a round for {spec.method.name}, whose model is made after the last one."
            " Give it train.select=last in its item of sweep.runs, and tune its train.rounds."
        )
    if train.augment and population.inputs.kind != "image":
        raise InputError("train.augment is for images.")
