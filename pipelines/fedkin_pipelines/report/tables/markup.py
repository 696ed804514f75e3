"""A table in plain text, Markdown, LaTeX or CSV. Users' text stays text in each."""

import csv
import io
import re
from collections.abc import Collection, Iterable
from typing import Any

from pylatexenc.latexencode import RULE_DICT, UnicodeToLatexConversionRule, UnicodeToLatexEncoder

from fedkin_pipelines.results.tables import inert

Rows = list[list[str]]
# A bar is a dash in TeX's default font, and `[` and `*` would belong to the end of the line before.
_OWN = {
    "|": r"\textbar",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "–": "--",
}
_RULE = UnicodeToLatexConversionRule(RULE_DICT, str.maketrans(_OWN))
_ENCODER = UnicodeToLatexEncoder(conversion_rules=[_RULE, "defaults"], unknown_char_warning=False)


class Bold(str):
    __slots__ = ()


def one_line(text: str) -> str:
    return "".join(character for character in " ".join(text.split()) if character.isprintable())


def in_latex(text: str) -> str:
    own = _ENCODER.unicode_to_latex(one_line(text))
    return rf"\textbf{{{own}}}" if isinstance(text, Bold) else own


def in_markdown(text: str) -> str:
    own = re.sub(r"([\\`*_|<>\[\]&~$])", r"\\\1", one_line(text))
    return f"**{own}**" if isinstance(text, Bold) else own


LEFT = ("method", "standing", "site", "answer", "alone by")


def aligned(title: str, rows: Rows, left: Collection[str] = LEFT) -> str:
    """Plain text, in which the columns named in `left` are flush left."""
    rows = [[f"[{cell}]" if isinstance(cell, Bold) else cell for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    sides = [name in left for name in rows[0]]
    lines = [
        "  ".join(c.ljust(w) if flush else c.rjust(w) for c, w, flush in zip(row, widths, sides))
        for row in rows
    ]
    return "\n".join([title, *map(str.rstrip, lines)])


def markdown(title: str, rows: Rows) -> str:
    lines = ["| " + " | ".join(map(in_markdown, row)) + " |" for row in rows]
    return "\n".join([in_markdown(title), "", lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])


def latex(title: str, rows: Rows) -> str:
    """It needs the package booktabs."""
    head, *body = (" & ".join(map(in_latex, row)) + r" \\" for row in rows)
    table = [
        rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}",
        r"\toprule",
        head,
        r"\midrule",
        *body,
        r"\bottomrule",
    ]
    start = [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{in_latex(title)}}}",
        r"\smallskip",
    ]
    return "\n".join([*start, *table, r"\end{tabular}", r"\end{table}"])


def comma_separated(rows: Iterable[Iterable[Any]]) -> str:
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return file.getvalue().rstrip("\n")


FORMS = {"text": aligned, "markdown": markdown, "latex": latex}
