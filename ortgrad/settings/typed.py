"""Checking parsed JSON against a type annotation."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints


def as_type(value: Any, kind: Any) -> Any:
    """The value, with the tuples and dataclasses that `kind` asks for. Else a TypeError."""
    origin, parts = get_origin(kind), get_args(kind)
    if kind is Any or type(value) is kind or (kind is float and type(value) is int):
        return value
    if origin in (Union, UnionType):
        for part in parts:
            with suppress(TypeError):
                return as_type(value, part)
    elif origin is Literal and value in parts:
        return value
    elif origin in (list, Sequence) and isinstance(value, list):
        return [as_type(item, parts[0]) for item in value]
    elif origin is tuple and isinstance(value, list):
        kinds = parts[:1] * len(value) if parts[-1] is ... else parts
        if len(kinds) == len(value):
            return tuple(map(as_type, value, kinds))
    elif origin in (dict, Mapping) and isinstance(value, dict):
        return {key: as_type(item, parts[1]) for key, item in value.items()}
    elif isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        hints = get_type_hints(kind)
        return kind(**{n: as_type(item, hints[n]) for n, item in value.items() if n in hints})
    raise TypeError(f"a {type(value).__name__} is no {kind}")
