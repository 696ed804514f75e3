"""The commands with which a site's administrator decides on studies. Docstrings are their help."""

import typer

app = typer.Typer()
