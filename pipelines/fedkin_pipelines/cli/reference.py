"""Descriptions of methods and config keys, made from the settings' own declarations."""

import inspect
import json
import textwrap
from collections.abc import Callable, Iterable, Iterator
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


def _summary(target: Any) -> str:
    return (inspect.getdoc(target) or "").partition("\n")[0]


def _default(setting: schema.Setting) -> str:
    if setting.default is schema.REQUIRED:
        return "(required)"
    return (
        setting.default
        if isinstance(setting.default, str)
        else json.dumps(schema.plain(setting.default))
    )


def _meaning(setting: schema.Setting) -> str:
    choices = schema.in_words(setting.kind).removesuffix(" or null")
    listed = "Literal" in str(setting.kind) and "number" not in choices
    parts = [setting.about.get("meaning", ""), f"One of: {choices}." * listed]
    if cases := setting.about.get("when"):
        told = (
            " and ".join(f"`{key}` is {_either(able)}" for key, able in case.items())
            for case in cases
        )
        parts.append(f"Only where {', or '.join(told)}.")
    parts += [f"`tune: auto` tries {_either(grid)}."] if (grid := setting.about.get("tune")) else []
    return " ".join(filter(None, parts))


def _either(values: Iterable[Any]) -> str:
    *others, last = (x if isinstance(x, str) else json.dumps(schema.plain(x)) for x in values)
    return f"{', '.join(others)} or {last}" if others else last


def list_methods(task: str | None = None, family: str | None = None) -> str:
    if task not in (None, *TASKS):
        raise unknown("task", task, TASKS)
    if family not in (None, *FAMILIES):
        raise unknown("family", family, FAMILIES)
    width = max(map(len, methods.names()))
    traits = {name: traits_of(methods.find(name)) for name in methods.names()}
    names = [
        name
        for name, own in traits.items()
        if task in (None, *own.tasks) and family in (None, own.family)
    ]
    return "\n".join(f"{name:<{width}}  {_summary(methods.find(name))}" for name in names)


def describe_method(name: str) -> str:
    kind = components.method_class(name)[1]
    traits, settings = traits_of(kind), schema.settings_of(kind)
    lines = [f"{name}: {_summary(kind)}", *([f"Paper: {traits.paper}"] if traits.paper else [])]
    lines += [f"Family: {traits.family}"] * bool(traits.family)
    lines += ["It uses the public pool."] * (traits.min_pool is not None)
    lines += ["Clients may have different architectures."] * traits.mixed_models
    lines += [
        f"Tasks: {', '.join(traits.tasks)}",
        "",
        "Options (method.NAME=VALUE):" if settings else "No options.",
    ]
    for key, setting in settings.items():
        lines += [
            f"  {key} = {_default(setting)}",
            *textwrap.wrap(_meaning(setting), 110, **INDENT),
        ]
    return "\n".join(lines)


INDENT: Any = {"initial_indent": " " * 6, "subsequent_indent": " " * 6}


def _rows(target: Callable[..., Any], prefix: str = "") -> Iterator[str]:
    for key, setting in schema.settings_of(target).items():
        if section := schema.section_of(setting.kind):
            yield from _rows(section, f"{prefix}{key}.")
        else:
            yield f"| `{prefix}{key}` | `{_default(setting)}` | {_meaning(setting)} |"


def markdown() -> str:
    """The page docs/config.md."""
    header = ["| key | default | meaning |", "|---|---|---|"]
    lines = [
        "# Config reference",
        "",
        "`fedkin config` prints this page from the settings' declarations. `KEY=VALUE` on the command line wins over",
        "the file, and the file over these defaults. There is no drift until a `partition.drift` key is set,",
        "and likewise for the [conditions](conditions.md) `privacy`, `faulty`, `aggregate`, `compress` and `time`.",
        "",
        *header,
        *_rows(Config),
        "\n## Models\n\n| name | what it is | options |\n|---|---|---|",
    ]
    for name, factory in models.BUILT_IN.items():
        options = ", ".join(
            f"`{key}` = {_default(s)}" for key, s in schema.settings_of(factory, skip=2).items()
        )
        lines.append(f"| `{name}` | {_summary(factory)} | {options} |")
    lines += [
        "\n### Pretrained models\n\n`hf:ORG/NAME` and `hf:FOLDER` take these.\n",
        *header,
        *_rows(Options, "model."),
    ]
    lines.append("\n## Options of the methods")
    for name, kind in {
        **{name: methods.find(name) for name in methods.built_in()},
        components.PICK: Pick,
    }.items():
        if rows := list(_rows(kind, "method.")):
            lines += [f"\n### {name}\n", *header, *rows]
    return "\n".join(lines)
