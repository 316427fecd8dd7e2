"""What was released stays: public_names.txt lists it.

After adding to the interface, list that too: python -m tests.test_public_names
"""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import ortgrad

ROOT = Path(__file__).parents[1]
LIST = Path(__file__).with_name("public_names.txt")
MODULES = ["ortgrad", *(f"ortgrad.{name}" for name in ("callbacks", "losses", "optim", "torch"))]
# Their constructors are private.
ONLY_NAMED = {"Arrays", "Backward", "Context", "Optimizer", "Tensor", "op"}
WITH_MEMBERS = {"Callback", "Function", "GradientGraph", "OnnxModule", "Trainer"}

pytestmark = pytest.mark.slow  # ortgrad.torch imports PyTorch


def arguments(function):
    """As in a signature: those before `*` may be given by position."""
    every = inspect.signature(function).parameters.values()
    parameters = [p for p in every if not p.name.startswith(("self", "_"))]
    keywords = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]
    positional = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    return " ".join([*positional, *(["*", *keywords] if keywords else [])])


def interface():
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
    source = ast.parse(inspect.getsource(ortgrad))
    imported = {node.asname for node in ast.walk(source) if isinstance(node, ast.alias)}
    assert imported - {None} == set(ortgrad.__all__)


if __name__ == "__main__":
    LIST.write_text("".join(f"{n}: {x}".rstrip(": ") + "\n" for n, x in interface().items()))
