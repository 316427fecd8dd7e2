"""pyproject.toml declares what the source imports, and each extra has its job."""

import ast
import re
import sys
import tomllib
from pathlib import Path

from tests.install import jobs

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PACKAGES = {"ortgrad", "gradient_builders"}
DISTRIBUTIONS = {"bs4": "beautifulsoup4", "PIL": "pillow"}


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if hasattr(node, "module") else [x.name for x in node.names]
            yield from (name.partition(".")[0] for name in names)


def test_every_import_is_declared():
    paths = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    modules = {name for path in paths for name in imported(path)}
    modules -= {*sys.stdlib_module_names, *PACKAGES, "pytest"}  # which loads the plugin itself
    lists = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for lines in lists for line in lines}
    assert {DISTRIBUTIONS.get(name, name) for name in modules} - declared == set()


def test_every_extra_has_a_job():
    assert PROJECT["optional-dependencies"].keys() - vars(jobs).keys() == set()
