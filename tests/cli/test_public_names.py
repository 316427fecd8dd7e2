"""import-linter sees the modules that the command line imports, and this the names that it uses."""

import ast
import inspect
from pathlib import Path

import pytest

import ortgrad.cli


def dotted_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def is_private(name):
    package, *parts = name.split(".")
    if package != "ortgrad" or parts[0] in ("cli", "__version__"):
        return False
    owner = ortgrad
    for part in parts:
        if inspect.ismodule(owner):
            if part not in owner.__all__:
                return True
            owner = getattr(owner, part)
    return False


def test_the_command_line_uses_only_public_names():
    files = Path(ortgrad.cli.__file__).parent.glob("*.py")
    used = {name for file in files for name in dotted_names(file.read_text("utf-8"))}
    assert "ortgrad.losses.by_name" in used
    assert not [*filter(is_private, used)]


@pytest.mark.parametrize(
    "source", ["from ortgrad.optim import as_optimizer", "ortgrad.guard.protect"]
)
def test_a_private_name_is_noticed(source):
    assert any(map(is_private, dotted_names(source)))
