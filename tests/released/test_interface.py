"""What was released stays: interface.txt lists the names, their arguments and the flags.

After adding to the interface, list that too: python -m tests.released.test_interface
"""

import ast
import enum
import importlib
import inspect
import re
from pathlib import Path

import pytest
import typer

import ortgrad
from ortgrad.cli import app

ROOT = Path(__file__).parents[2]
LIST = Path(__file__).with_name("interface.txt")
SUBMODULES = ("callbacks", "losses", "metrics", "optim", "testing", "torch")
MODULES = ["ortgrad", *(f"ortgrad.{name}" for name in SUBMODULES)]
# Their constructors are private.
ONLY_NAMED = {"Arrays", "Backward", "Context", "Optimizer", "Tensor", "op"}
WITH_MEMBERS = {"Callback", "Function", "GradientGraph", "OnnxModule", "Trainer"}
COMPAT = ["api", "artifacts", "onnxblock", "onnxblock.blocks", "onnxblock.loss", "onnxblock.optim"]

pytestmark = pytest.mark.slow  # ortgrad.torch imports PyTorch


def arguments(function):
    """As in a signature: those before `*` may be given by position."""
    every = inspect.signature(function).parameters.values()
    parameters = [p for p in every if not p.name.startswith(("self", "_"))]
    keywords = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]
    positional = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    return " ".join([*positional, *(["*", *keywords] if keywords else [])])


def members(path, owner):
    names = (name for name in dir(owner) if not name.startswith("_"))
    found = {name: inspect.getattr_static(owner, name) for name in names}
    return {
        f"{path}.{name}": arguments(getattr(owner, name)) if inspect.isroutine(x) else ""
        for name, x in found.items()
    }


def python_names():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            is_open = callable(value) and name not in ONLY_NAMED and not is_error
            found[path] = arguments(value) if is_open else ""
            if name in WITH_MEMBERS:
                for member, method in vars(value).items():
                    if not member.startswith("_"):
                        found[f"{path}.{member}"] = arguments(method) if callable(method) else ""
    return found


def compat_names():
    """Those that the migration guide lists."""
    found, guide = {}, re.findall(r"`(\w+)`", (ROOT / "docs" / "migration.md").read_text())
    for module in (importlib.import_module(f"ortgrad.compat.{name}") for name in COMPAT):
        for name, value in vars(module).items():
            is_own = getattr(value, "__module__", "").startswith(module.__name__)
            if is_own and name in guide:
                path = f"{module.__name__}.{name}"
                is_enum = isinstance(value, enum.EnumType)
                found[path] = " ".join(value.__members__) if is_enum else arguments(value)
                found |= members(path, value) if inspect.isclass(value) and not is_enum else {}
    return found


def commands():
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        words = [word for p in command.params for word in (*p.opts, *p.secondary_opts)]
        flags = [word for word in words if word.startswith("-")]
        found[f"ortgrad {name}"] = " ".join([*(w for w in words if w not in flags), "*", *flags])
    return found


def interface():
    return python_names() | compat_names() | commands()


def released():
    lines = (line.partition(":") for line in LIST.read_text().splitlines())
    return {name: listed for name, _, listed in lines}


def test_released_names_and_arguments_stay():
    current = interface()
    for name, listed in released().items():
        assert name in current
        positional = listed.partition("*")[0].split()
        assert current[name].split()[: len(positional)] == positional, name
        assert set(listed.split()) - {"*"} <= set(current[name].split()), name


@pytest.mark.parametrize("module", MODULES)
def test_nothing_is_exported_by_accident_or_left_out_of_the_manual(module):
    manual = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text()))
    listed = {name.removeprefix(f"{module}.") for name in released()}
    assert set(importlib.import_module(module).__all__) <= listed & manual


def test_type_checkers_see_the_names_that_load_lazily():
    source = ast.parse(Path(ortgrad.__file__).with_suffix(".pyi").read_text())
    imported = {node.asname for node in ast.walk(source) if isinstance(node, ast.alias)}
    assert imported == set(ortgrad.__all__)


if __name__ == "__main__":
    LIST.write_text("".join(f"{n}: {x}".rstrip(": ") + "\n" for n, x in interface().items()))
