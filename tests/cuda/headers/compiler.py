"""Compiling assertions against the headers in the folders of $REAL_HEADERS."""

import os
import re
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

PRELUDE = Path(__file__).with_name("prelude.h")


class Assertion(NamedTuple):
    subject: str  # a file's name, and what it declares
    condition: str  # in C++
    setup: str = ""  # declarations that the condition needs, on one line


def failed(assertions):
    """The subjects of those that are false, or that name something which no header has."""
    lines = [
        f"namespace n{i} {{ {a.setup} static_assert({a.condition}); }}"
        for i, a in enumerate(assertions)
    ]
    done = _compiled("\n".join(lines), "-fsyntax-only")
    numbers = {int(n) for n in re.findall(r"^<stdin>:(\d+):\d+: +(?:error|req)", done.stderr, re.M)}
    assert bool(numbers) == bool(done.returncode), done.stderr
    assert not re.search(r"^/.*: (fatal )?error", done.stderr.split("<stdin>")[0], re.M), (
        done.stderr
    )
    return {assertions[n - 1].subject for n in numbers}


@cache
def identifiers():
    """Every word in the headers' code, and their macros."""
    return {*re.findall(r"\w+", _preprocessed()), *re.findall(r"#define (\w+)", _macros())}


def is_renamed(function):
    """Whether a macro leads this name to another version, which `dlsym` would not find by it."""
    return f"#define {function} " in _macros()


def parameter_names(function):
    listed = _prototypes().get(function, "").split(",")
    return ["".join(re.findall(r"(\w+)[\s\[\]]*$", x.partition("=")[0])) for x in listed]


@cache
def _prototypes():
    return dict(re.findall(r"(\w+)\s*\(([^()]*)\)\s*;", _preprocessed()))


@cache
def _preprocessed():
    done = _compiled("", "-E", "-P")
    assert not done.returncode, done.stderr
    return done.stdout


@cache
def _macros():
    return _compiled("", "-E", "-dM").stdout


def _compiled(source, *flags):
    folders = [f"-I{folder}" for folder in os.environ["REAL_HEADERS"].split(":")]
    command = ["cc", "-std=gnu++17", "-w", *flags, *folders, "-include", PRELUDE, "-x", "c++", "-"]
    environment = os.environ | {"LC_ALL": "C"}
    return subprocess.run(command, input=source, text=True, capture_output=True, env=environment)
