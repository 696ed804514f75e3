"""An export's README: what it predicts, from what, how well, and what it discloses."""

import json
import re
from collections.abc import Iterator
from typing import Any

import jinja2

from fedkin.core.rows import VOCABULARY
from fedkin.data.tabular.preprocessing import WORD_BINS
from fedkin.exports.export import task_of
from fedkin.exports.onnx_file import input_type
from fedkin.hub.backbone import CLASSES
from fedkin.hub.base import is_named

README = "README.md"


def literal(value: object) -> str:
    """JSON in a code span, without what could end the span or a table's cell, or pass for a tag."""
    text = re.sub(
        r"[`|]|<(?=[A-Za-z/!])",
        lambda c: f"\\u{ord(c[0]):04x}",
        json.dumps(value, ensure_ascii=False),
    )
    return "`" + "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text) + "`"


def _formulas(column: dict[str, Any], tokens: bool) -> Iterator[tuple[int, str]]:
    """What a column gives, in order: how many features, and their formula."""
    if column["kind"] == "text":
        yield WORD_BINS, "its words" if tokens else "bag of words"
    elif column["kind"] == "category" and tokens:
        yield 1, "one word, with v = `x`"
    elif column["kind"] == "category":
        yield from ((1, f"1 if x is {literal(name)}, else 0") for name in column["categories"])
    else:
        scaled = f"(x - {column['mean']!r}) / {column['deviation']!r}"
        if tokens:
            yield 1, f"one word, with v = `numpy.round(2 * {scaled}) + 0.0`"
            return
        yield 1, f"`{scaled}`, or 0 if x is missing"
        if column["gaps"]:
            yield 1, "1 if x is missing, else 0"
        if column.get("limits"):
            yield 1, "-1 if the cell is like `<0.01`, 1 if it is like `>200`, else 0"


def _features(
    columns: list[dict[str, Any]], tokens: bool
) -> Iterator[tuple[str, dict[str, Any], str]]:
    start = 0
    for column in columns:
        for width, formula in _formulas(column, tokens):
            yield str(start) if width == 1 else f"{start} to {start + width - 1}", column, formula
            start += width


def render(about: dict[str, Any], onnx: bool, code: bool, no_adapter: str | None = None) -> str:
    """`about` is the content of export.json, and `no_adapter` says why a pretrained model has none for peft."""
    preprocessing, reading = about["preprocessing"], about.get("reading", {})
    columns = [column for column in preprocessing["columns"] if not column.get("unused")]
    tokens = preprocessing["kind"] == "tokens"
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["literal"] = literal
    environment.filters["python"] = (
        repr  # It escapes line ends, so that no name can end a block of code.
    )
    return environment.get_template("card.md.jinja").render(
        about=about,
        task=task_of(about),
        preprocessing=preprocessing,
        columns=columns,
        kinds={column["kind"] for column in columns},
        changes={key: reading[key] for key in ("rename", "recode") if reading.get(key)},
        screened="rename" in reading,  # results from before that key hold rare values too
        sources=[recipe["name"] for recipe in about["models"].values()],
        onnx=onnx,
        bases=[recipe for recipe in about["models"].values() if is_named(recipe["name"])],
        no_adapter=no_adapter,
        auto=CLASSES,
        code=code,
        dtype=input_type(preprocessing),
        tokens=tokens,
        features=list(_features(columns, tokens)),
        bins=WORD_BINS,
        vocabulary=VOCABULARY,
    )
