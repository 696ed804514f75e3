"""Parses the YAML of configs and of `KEY=VALUE` arguments, with fewer surprises than YAML 1.1."""

import re
from typing import Any

import yaml

from fedkin.core.errors import InputError

MAX_DEPTH = 20
MAX_VALUES = 100_000

SCALAR_PATTERNS = {
    "bool": "(?i:true|false)",
    "int": "[-+]?(?:0|[1-9][0-9_]*)",
    "float": r"[-+]?(?:(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.(?i:inf|nan))",
}
"""What counts as a boolean or a number, in place of YAML's own rules."""
REPLACED_TAGS = (":bool", ":timestamp", ":int", ":float")


class _ConfigLoader(yaml.SafeLoader):
    """A loader that refuses a repeated key, and leaves dates as text.

    Only true and false are booleans, since a column may be called `no`.
    """

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Build a mapping, unless it has a key twice."""
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if len(set(keys)) < len(keys):
            repeated = next(key for key in keys if keys.count(key) > 1)
            raise yaml.constructor.ConstructorError(
                None, None, f"the key {repeated!r} is given twice", node.start_mark
            )
        return super().construct_mapping(node, deep)


def _replace_scalar_rules() -> None:
    _ConfigLoader.yaml_implicit_resolvers = {
        first_letter: [(tag, pattern) for tag, pattern in rules if not tag.endswith(REPLACED_TAGS)]
        for first_letter, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    for name, pattern in SCALAR_PATTERNS.items():
        tag = f"tag:yaml.org,2002:{name}"
        _ConfigLoader.add_implicit_resolver(tag, re.compile(f"^{pattern}$"), None)


_replace_scalar_rules()


def parse(text: str, where: str) -> Any:
    """Return the value of some YAML.

    Args:
        text: The YAML.
        where: What to call it in an error, such as the file's name.

    Raises:
        InputError: If it is not valid, or is too deep or too large.
    """
    try:
        value = yaml.load(text, _ConfigLoader)
    except RecursionError as error:
        raise InputError(f"{where} nests deeper than {MAX_DEPTH} levels.") from error
    except (yaml.YAMLError, ValueError) as error:
        words = str(error).replace("<unicode string>", where).split()
        raise InputError(f"{where} is not valid YAML: {' '.join(words)}") from error
    _check_size(value, where)
    return value


def _check_size(value: Any, where: str) -> None:
    """Refuse a value that is too deep or too large. With aliases, a short text can make one."""
    pending = [(value, 0)]
    count = 0
    while pending:
        item, depth = pending.pop()
        count += 1
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise InputError(
                f"{where} nests deeper than {MAX_DEPTH} levels,"
                f" or has more than {MAX_VALUES:,} values."
            )
        if isinstance(item, dict):
            pending += [(child, depth + 1) for child in item.values()]
        elif isinstance(item, list):
            pending += [(child, depth + 1) for child in item]
