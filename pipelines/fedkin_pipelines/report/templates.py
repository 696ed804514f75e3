"""Finds the templates of the report's pages, in which users' text stays text."""

import jinja2


def template(path: str) -> jinja2.Template:
    """Return the template at a path below this package."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
    )
    return environment.get_template(path)
