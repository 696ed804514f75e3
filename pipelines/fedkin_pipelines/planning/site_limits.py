"""What a config cannot ask of real sites. The driver checks it, and each site again."""

from collections.abc import Iterator

from fedkin import methods, models
from fedkin.api.method import traits_of
from fedkin.core.errors import unknown
from fedkin.data.settings import Data
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.loading import as_named
from fedkin_pipelines.config.sections import Config
from fedkin_pipelines.planning import components
from fedkin_pipelines.planning.run_spec import changed_fields

READING = (
    "label",
    "client",
    "drop",
    "categorical",
    "decimal",
    "encoding",
    "sheet",
    "dates",
    "rename",
    "recode",
)
OF_DATA = (*READING, "source", "merge_test", "task", "time", "positive", "pool", "trust")


def against_data(data: Data) -> Iterator[str]:
    for name in changed_fields(data, *OF_DATA):
        yield f"data.{name} is not for real sites, which take whole tables of numbers, dates and categories"
    if not data.task_type.has_label_columns:
        yield f"data.task={data.task} is not for real sites"


def _against_code(config: Config) -> Iterator[str]:
    """It loads nothing but what is registered."""
    method = as_named("fedavg" if config.method is None else config.method)
    name = method.get("name", "fedavg")
    is_installed = isinstance(name, str) and name in methods.names()
    if name == components.PICK or (is_installed and traits_of(methods.find(name)).role == "pooled"):
        yield f"The method {name} cannot run on real sites: it needs all rows in one place"
    named = list(config.model) if isinstance(config.model, list | tuple) else [config.model]
    if is_installed:
        if traits_of(methods.find(name)).adapters:
            yield f"The method {name} cannot run on real sites: it needs a pretrained model"
        options = schema.settings_of(methods.find(name)).items()
        named += [
            method[key]
            for key, setting in options
            if setting.about.get("names") == "model" and method.get(key)
        ]
    for kind, registry, given in [
        ("method", methods, method),
        *(("model", models, as_named(x)) for x in named),
    ]:
        if (
            not isinstance(name := given.get("name", ""), str)
            or ":" in name
            or not schema.is_plain(given)
        ):
            yield (
                f"The {kind} {schema.plain(name)!s:.200} cannot run on real sites, which run only what they have"
                f" installed: a built-in {kind}, or one of the entry-point group {registry.ENTRY_POINTS}"
            )
        elif models.input_needs(name).tokens:
            yield f"The model {name} cannot run on real sites, which take no tokens"
        elif name and name not in registry.names():
            yield str(unknown(kind, name, registry.names())).rstrip(".")


def objections(config: Config) -> Iterator[str]:
    yield from _against_code(config)
    yield from against_data(config.data)
    partition, split, train = config.partition, config.split, config.train
    refused = {
        f"partition.kind={partition.kind}": partition.kind not in (None, "natural")
        and "each is one client",
        "partition.sample": partition.sample and "all who are there take part",
        "partition.drift": partition.drift and "their rows are as they are",
        "split.newcomers": split.newcomers and "all who are there take part",
        "split.public": split.public not in ("auto", 0)
        and "no row leaves them. data.pool names a public file",
        "train.transfer": train.transfer and "it scores one site's model on the others' rows",
        "train.layer_study": train.layer_study and "it compares their personal models",
        "train.eval_clients": train.eval_clients and "each of them is scored",
        "retune=false": not config.retune
        and "what it does to the test rows cannot be counted there",
        "privacy.unit=client": config.privacy
        and config.privacy.unit == "client"
        and "its noise is the server's",
        "train.select with privacy": config.privacy
        and train.select != "last"
        and "it repeats rounds, at a cost in ε",
        "faulty": config.faulty and "its faults are simulated",
        "compress": config.compress and "their messages are not compressed",
        "time": config.time and "its clock is simulated. See cluster.deadline and cluster.quorum",
    }
    yield from (f"{key} is not for real sites: {why}" for key, why in refused.items() if why)
