"""Makes `python -m fedkin_pipelines` the same as the `fedkin` command."""

from fedkin_pipelines.cli import main

main()
