"""`fedkin --version`, and the other places that name the version."""

import re
import subprocess
import sys
import tomllib
from importlib.metadata import version

from helpers import ROOT

PRINT_HEAVY_IMPORTS = """
import sys
from fedkin_pipelines.cli import status_of
status = status_of()
print(sorted({"torch", "ray", "mlflow", "numpy"} & sys.modules.keys()))
sys.exit(status)
"""


def test_the_version_is_printed_without_a_heavy_import():
    line = [sys.executable, "-c", PRINT_HEAVY_IMPORTS, "--version"]
    assert subprocess.check_output(line, text=True) == f"fedkin {version('fedkin')}\n[]\n"


def test_the_example_images_carry_the_projects_version():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    files = [path for path in (ROOT / "examples/deploy").iterdir() if path.is_file()]
    tags = {tag for path in files for tag in re.findall(r"fedkin:(\d\S*)", path.read_text())}
    assert tags == {declared}
