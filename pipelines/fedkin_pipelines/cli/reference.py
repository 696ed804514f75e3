"""The texts of `fedkin methods` and `fedkin config`, made from the settings' own declarations."""

import inspect
import json
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from fedkin import methods, models
from fedkin.api.method import FAMILIES, traits_of
from fedkin.core.errors import unknown
from fedkin.models.pretrained import Options
from fedkin.runtime.pick import Pick
from fedkin.tasks import TASKS
from fedkin_pipelines.config import schema
from fedkin_pipelines.config.sections import Config
from fedkin_pipelines.planning import components

WIDTH = 110
INDENT = " " * 6
TABLE_HEADER = "| key | default | meaning |\n|---|---|---|"
INTRODUCTION = (
    "# Config reference\n\n"
    "`fedkin config` prints this page from the settings' declarations."
    " `KEY=VALUE` on the command line wins over\n"
    "the file, and the file over these defaults."
    " There is no drift until a `partition.drift` key is set,\n"
    "and likewise for the [conditions](conditions.md)"
    " `privacy`, `faulty`, `aggregate`, `compress` and `time`.\n"
)


def list_methods(task: str | None = None, family: str | None = None) -> str:
    """Return a line for each method, or only for those that serve a task or are of a family."""
    if task not in (None, *TASKS):
        raise unknown("task", task, TASKS)
    if family not in (None, *FAMILIES):
        raise unknown("family", family, FAMILIES)
    width = max(map(len, methods.names()))
    lines = []
    for name in methods.names():
        method = methods.find(name)
        traits = traits_of(method)
        if task in (None, *traits.tasks) and family in (None, traits.family):
            lines.append(f"{name:<{width}}  {_summary(method)}")
    return "\n".join(lines)


def describe_method(name: str) -> str:
    """Return what a method declares of itself, and its options."""
    _, method = components.method_class(name)
    traits = traits_of(method)
    lines = [f"{name}: {_summary(method)}"]
    if traits.paper:
        lines.append(f"Paper: {traits.paper}")
    if traits.family:
        lines.append(f"Family: {traits.family}")
    if traits.min_pool is not None:
        lines.append("It uses the public pool.")
    if traits.mixed_models:
        lines.append("Clients may have different architectures.")
    lines.append(f"Tasks: {', '.join(traits.tasks)}\n")

    settings = schema.settings_of(method)
    lines.append("Options (method.NAME=VALUE):" if settings else "No options.")
    for key, setting in settings.items():
        lines.append(f"  {key} = {_default(setting)}")
        meaning = _meaning(setting)
        lines += textwrap.wrap(meaning, WIDTH, initial_indent=INDENT, subsequent_indent=INDENT)
    return "\n".join(lines)


def markdown() -> str:
    """Return the page docs/config.md."""
    lines = [INTRODUCTION, TABLE_HEADER, *_rows(Config), *_model_sections(), *_method_sections()]
    return "\n".join(lines)


def _model_sections() -> Iterator[str]:
    yield "\n## Models\n\n| name | what it is | options |\n|---|---|---|"
    for name, factory in models.BUILT_IN.items():
        settings = schema.settings_of(factory, skip=2)  # The shape and the classes are no options.
        options = ", ".join(f"`{key}` = {_default(setting)}" for key, setting in settings.items())
        yield f"| `{name}` | {_summary(factory)} | {options} |"
    yield "\n### Pretrained models\n\n`hf:ORG/NAME` and `hf:FOLDER` take these.\n"
    yield TABLE_HEADER
    yield from _rows(Options, "model.")


def _method_sections() -> Iterator[str]:
    yield "\n## Options of the methods"
    classes: dict[str, Any] = {name: methods.find(name) for name in methods.built_in()}
    classes[components.PICK] = Pick
    for name, method in classes.items():
        rows = list(_rows(method, "method."))
        if rows:
            yield f"\n### {name}\n"
            yield TABLE_HEADER
            yield from rows


def _rows(target: Callable[..., Any], prefix: str = "") -> Iterator[str]:
    """Yield a table's row for each setting of a dataclass, and of the sections inside it."""
    for key, setting in schema.settings_of(target).items():
        section = schema.section_of(setting.kind)
        if section:
            yield from _rows(section, f"{prefix}{key}.")
        else:
            yield f"| `{prefix}{key}` | `{_default(setting)}` | {_meaning(setting)} |"


def _summary(target: Any) -> str:
    """Return the first line of a docstring."""
    return (inspect.getdoc(target) or "").partition("\n")[0]


def _as_typed(value: Any) -> str:
    """Return a value as a user would write it in a config."""
    return value if isinstance(value, str) else json.dumps(schema.plain(value))


def _default(setting: schema.Setting) -> str:
    return "(required)" if setting.default is schema.REQUIRED else _as_typed(setting.default)


def _meaning(setting: schema.Setting) -> str:
    """Return a setting's description, with its choices, when it applies, and what tuning tries."""
    sentences = []
    if setting.about.get("meaning"):
        sentences.append(setting.about["meaning"])
    choices = schema.in_words(setting.kind).removesuffix(" or null")
    if "Literal" in str(setting.kind) and "number" not in choices:
        sentences.append(f"One of: {choices}.")
    if setting.about.get("when"):
        cases = ", or ".join(map(_case_in_words, setting.about["when"]))
        sentences.append(f"Only where {cases}.")
    if setting.about.get("tune"):
        sentences.append(f"`tune: auto` tries {_either(setting.about['tune'])}.")
    return " ".join(sentences)


def _case_in_words(case: Mapping[str, Iterable[Any]]) -> str:
    return " and ".join(f"`{key}` is {_either(values)}" for key, values in case.items())


def _either(values: Iterable[Any]) -> str:
    """Return values in the form "a, b or c"."""
    *others, last = map(_as_typed, values)
    return f"{', '.join(others)} or {last}" if others else last
