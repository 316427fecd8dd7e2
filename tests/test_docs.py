"""The manual's code runs, its commands exist, and its links lead somewhere.

A page's `python` blocks and `ortgrad` lines run in order, in a folder with `model.onnx` and
`data.npz`. Fence other Python as `py`. A command for another model or a GPU has its flags checked.
"""

import re
import shlex
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

from models import mlp
from ortgrad.cli import COMMANDS, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE = re.compile(
    r"^```python\n(?P<python>(?s:.*?))^```"
    r"|^(?: {4})?(?:\$ )?ortgrad (?P<command>(?:\S+ \S*(?:\.onnx|/)|doctor|ops)(?:.*\\\n)*.*)",
    re.MULTILINE,
)
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch, own_registry):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp.build(), "model.onnx")
    np.savez("data.npz", **mlp.data())
    return tmp_path


def help_of(command, capsys):
    capsys.readouterr()
    assert main([*command.split(), "--help"]) == 0
    return capsys.readouterr().out


def try_command(line, capsys):
    words = shlex.split(line.replace("\\\n", " "), comments=True)
    flags = {word.partition("=")[0] for word in words if word.startswith("--")}
    assert flags <= {"--debug", *re.findall(r"--[\w-]+", help_of(words[0], capsys))}, line
    if (words[0] in ("doctor", "ops") or words[1] == "model.onnx") and "cuda" not in words:
        assert main(words) == 0, line


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE.search(page.read_text())], ids=lambda page: page.name
)
def test_the_code_runs(page, folder, capsys):
    text, names = page.read_text(), {"__name__": "manual"}
    for found in CODE.finditer(text):
        if found["command"]:
            try_command(found["command"], capsys)
        else:
            lines_before = "\n" * text.count("\n", 0, found.start("python"))
            exec(compile(lines_before + found["python"], page, "exec"), names)


@pytest.mark.slow
def test_each_commands_help_has_an_example_that_runs(folder, capsys):
    Path("my_rules.py").touch()
    for command in ["", *COMMANDS]:
        examples = help_of(command, capsys).partition("Example")[2]
        assert f"ortgrad {command}" in examples
        try_command(CODE.search(re.sub(r"(?m)^ +", "", examples))["command"], capsys)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text()))
    for link in re.findall(r"(?:\]\(|src=\")(?!\w+:)([^)\"\s]+)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    index = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert set(re.findall(r"\(docs/(.+?)\)", index)) == {x.name for x in ROOT.glob("docs/*.md")}


def test_the_table_of_extras_has_every_extra_with_its_packages():
    page = (ROOT / "docs" / "getting-started.md").read_text()
    table = dict(re.findall(r"^\| `(\w+)` \| (.+?) \|", page, re.MULTILINE))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert table.keys() == project["optional-dependencies"].keys()
    for extra, requirements in project["optional-dependencies"].items():
        for requirement in requirements:
            name = re.match(r"(?:ortgrad\[)?([\w-]+)", requirement)[1]
            assert name in table[extra], extra
