"""Writes docs/reference.md from the docstrings: python -m scripts.reference_page"""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType

import ortgrad

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
HEADER = """# Reference

<!-- Written by `python -m scripts.reference_page`. Change the docstrings, not this page. -->

Every public name, with its arguments. [The Python interface](api.md) is the overview."""

# Only what the manual shows of them is public.
OPAQUE = {"Arrays", "Backward", "Context", "Optimizer", "Tensor", "op"}
_OURS = ("ortgrad", "gradient_builders")


def page() -> str:
    # `ortgrad` does not export the one module that needs PyTorch.
    modules = [ortgrad, importlib.import_module("ortgrad.torch")]
    return "\n\n".join([HEADER, *(text for m in modules for text in _module(m) if text)]) + "\n"


def _module(module: ModuleType) -> Iterator[str]:
    values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    yield f"## `{module.__name__}`"
    for name, value in values.items():
        if not inspect.ismodule(value):
            yield from _entry("###", name, value)
            if inspect.isclass(value) and name not in OPAQUE:
                yield from _members(name, value)
    for value in filter(inspect.ismodule, values.values()):
        yield from _module(value)


def _members(owner: str, value: type) -> Iterator[str]:
    """Those that the class itself documents."""
    for name, member in vars(value).items():
        is_code = inspect.isroutine(member) or isinstance(member, property | cached_property)
        if is_code and not name.startswith("_") and member.__doc__:
            yield from _entry("####", f"{owner}.{name}", getattr(value, name))


def _entry(level: str, name: str, value: object) -> Iterator[str]:
    yield f"{level} `{name}`"
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    is_ours = getattr(value, "__module__", "").startswith(_OURS)
    if callable(value) and is_ours and name not in OPAQUE and not is_error:
        yield _signature(name.rpartition(".")[2], value)
    text = inspect.cleandoc(value.__doc__ or "")
    if not text.startswith(f"{name}("):  # which is what a dataclass without a docstring has
        yield _markdown(text)


def _signature(name: str, value: object) -> str:
    """Without annotations, which each version of Python prints in its own way."""
    every = inspect.signature(value).parameters.values()
    shown = [p.replace(annotation=p.empty) for p in every if not p.name.startswith(("self", "_"))]
    text = name + str(inspect.Signature(shown)).replace("<factory>", "...")
    lines = textwrap.wrap(text, 96, subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(["```py", *lines, "```"])


def _markdown(text: str) -> str:
    """Each section such as `Args:` becomes a list."""

    def as_list(section: re.Match[str]) -> str:
        items = re.sub(r"(?m)^    (\S[^:\n]*):", r"- `\1`:", section[2])
        return f"{section[1]}:\n\n" + re.sub(r"(?m)^ +", "  ", items)

    return re.sub(r"(?m)^(Args|Attributes):\n((?:    .*\n?)+)", as_list, text)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
