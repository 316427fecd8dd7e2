"""What a log and an export say of their run: its options, seed and versions."""

import math
import platform
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from importlib import import_module
from numbers import Integral, Real
from typing import Any

from ortgrad.version import __version__

_GIVEN = "given"
# What these options hold is a path, data or a secret, unless it is an object that describes itself.
_WITHHELD = frozenset(
    "teacher lora train_inputs custom_ops providers rules node_rules validation tokenizer "
    "new_tokens preprocessor chat_template insecure_seed".split()
)


def describe_run(options: Mapping[str, Any], seed: int) -> dict[str, Any]:
    versions = {
        "ortgrad": __version__,
        **{name: import_module(name).__version__ for name in ("onnxruntime", "onnx", "numpy")},
        "python": platform.python_version(),
    }
    return {"options": options, "random_seed": int(seed), "versions": versions}


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Fit for JSON. Models and logs get published, so of a path or of data only "given" is left."""
    return {str(name): _plain(x, str(name)) for name, x in options.items() if not _is_unset(x)}


def _plain(value: Any, option: str = "") -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        settings = {field.name: getattr(value, field.name) for field in fields(value)}
        is_ours = type(value).__module__.startswith("ortgrad.")
        return {"type": type(value).__name__, **plain_options(settings if is_ours else {})}
    is_fraction = option == "validation" and isinstance(value, Real)
    if option in _WITHHELD and not is_fraction:
        return _GIVEN
    if isinstance(value, bool | str | None):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return plain_options(value)
    return list(map(_plain, value)) if isinstance(value, list | tuple) else _GIVEN


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple | dict) and not value)
