"""What a model computed, and the file that keeps it. docs/file-formats.md describes that."""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import StrPath, as_path, reading
from ortgrad.migrations import upgraded
from ortgrad.model.repairs import Repairs, recorded
from ortgrad.tensor_files import as_json, open_tensors, write_tensors
from ortgrad.testing.options import Recipe
from ortgrad.testing.summary import BUCKETS, Summaries, Summary

VERSION = 1
PERIOD = 4093
"""Made-up tensors repeat after this many elements, a prime, and the file holds them only once."""

# The only entry of the metadata, since the library writes several in no fixed order.
_KEY = "ortgrad.baseline"
_POINT = ("inputs", "targets", "output_gradients")
# A file must not choose further options of `Trainer`, such as a library to load.
_REMEMBERED = [f.name for f in fields(Recipe) if f.name != "trainer"]


@dataclass(frozen=True)
class Baseline:
    inputs: dict[str, Array]
    targets: dict[str, Array]
    output_gradients: dict[str, Array]
    summaries: Summaries
    recipe: dict[str, Any]  # the fields of the `Recipe` that JSON can hold
    given_as_objects: list[str]  # the others, which a comparison must be given again
    made_with: dict[str, str]
    repairs: Repairs  # as they were given, since each model is to go by its own evidence


def remembered(recipe: Recipe) -> tuple[dict[str, Any], list[str]]:
    """A baseline's `recipe` and `given_as_objects`."""
    values = {name: getattr(recipe, name) for name in _REMEMBERED}
    plain = {k: v for k, v in values.items() if isinstance(v, str | int | np.integer | list | None)}
    return plain, [*(k for k in values if k not in plain), *(["trainer"] if recipe.trainer else [])]


def is_baseline(reference: object) -> bool:
    """Whether it names a safetensors file, and not a model."""
    if not isinstance(reference, str | os.PathLike):
        return False
    if (path := as_path(reference)).suffix == ".safetensors" or not path.is_file():
        return path.suffix == ".safetensors"
    with reading(path), path.open("rb") as file:
        return file.read(10)[8:] == b'{"'


def save(baseline: Baseline, path: StrPath) -> None:
    point: dict[str, dict[str, Array]] = {part: getattr(baseline, part) for part in _POINT}
    tensors = {f"{part}/{n}": _folded(x) for part, named in point.items() for n, x in named.items()}
    for kind, named in baseline.summaries.items():
        sketches = np.array([summary.sketch for summary in named.values()], np.float64)
        tensors[f"sketches/{kind}"] = sketches.reshape(-1, BUCKETS)
    record = {
        "version": VERSION,
        "made_with": baseline.made_with,
        "recipe": baseline.recipe,
        "given_as_objects": baseline.given_as_objects,
        **baseline.repairs.as_record(),
        **{part: {name: x.shape for name, x in named.items()} for part, named in point.items()},
        "summaries": {
            kind: {name: [s.shape, s.norm, s.tolerance, s.nonfinite] for name, s in named.items()}
            for kind, named in baseline.summaries.items()
        },
    }
    text = as_json(record)
    write_tensors(path, {**tensors, "checksum": _checksum(text, tensors)}, {_KEY: text})


def load(path: StrPath) -> Baseline:
    if not as_path(path).exists():
        raise OrtgradError(
            f"There is no baseline at {quoted(path)}. Make it from a model that you trust, with "
            "`ortgrad record` or ortgrad.testing.record."
        )
    with open_tensors(path) as file:
        if (text := (file.metadata() or {}).get(_KEY)) is None:
            raise OrtgradError(f"{quoted(path)} is not a baseline. Make one with `ortgrad record`.")
        record = json.loads(text)
        if record.get("version") != VERSION:
            raise OrtgradError(
                f"{quoted(path)} is a baseline of version {quoted(record.get('version'))}, and "
                f"this ortgrad reads version {VERSION}. Upgrade it, or record the baseline again."
            )
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
        if not np.array_equal(tensors.pop("checksum", ()), _checksum(text, tensors)):
            raise ValueError("its checksum is wrong")
        try:
            return _parsed(upgraded(record)[0], tensors)
        except KeyError as error:
            raise ValueError(f"it lacks {error}") from error


def _parsed(record: Mapping[str, Any], tensors: Mapping[str, Array]) -> Baseline:
    point = {
        part: {name: np.resize(tensors[f"{part}/{name}"], s) for name, s in record[part].items()}
        for part in _POINT
    }
    summaries: Summaries = {}
    for kind, named in record["summaries"].items():
        rows = zip(named.items(), tensors[f"sketches/{kind}"], strict=True)
        summaries[kind] = {
            name: Summary(tuple(shape), norm, sketch, nonfinite, tolerance)
            for (name, (shape, norm, tolerance, nonfinite)), sketch in rows
        }
    return Baseline(
        **point,
        summaries=summaries,
        recipe={name: record["recipe"][name] for name in _REMEMBERED if name in record["recipe"]},
        given_as_objects=record["given_as_objects"],
        made_with=record["made_with"],
        repairs=recorded(record),
    )


def _folded(x: Array) -> Array:
    """The elements, or one period of them if they repeat."""
    flat = x.ravel()
    return flat[:PERIOD] if np.array_equal(np.resize(flat[:PERIOD], flat.size), flat) else flat


def _checksum(text: str, tensors: Mapping[str, Array]) -> Array:
    checksum = zlib.crc32(text.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].tobytes(), checksum)
    return np.array([checksum], np.uint32)
