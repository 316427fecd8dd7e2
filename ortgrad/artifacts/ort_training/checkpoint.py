"""onnxruntime-training's checkpoint, a FlatBuffer. Its tables have these fields, in order:

Checkpoint   version, module, groups, properties
module       trained tensors, frozen tensors, is nominal, has external data
tensor       name, doc string, dims, type, bytes
group        name, step, initial learning rate, moments
moments      a parameter's name, its tensors
properties   integers, floats, strings: each a name and a value
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import onnx

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import StrPath, replacing

_MARK = b"ODTC"
_VERSION = 2
_GROUP = "group0"  # the API has no other
_MOST_BYTES = 2**31 - 2**24  # a FlatBuffer's limit, less room for names


@dataclass
class OptimizerProgress:
    """The optimizer's state. `moments` holds "momentum0" and "momentum1" for each parameter."""

    step: int = 0
    initial_lr: float = 1e-3
    moments: dict[str, dict[str, Array]] = field(default_factory=dict)


@dataclass
class Checkpoint:
    trained: dict[str, Array]
    frozen: dict[str, Array]
    progress: OptimizerProgress | None = None
    properties: dict[str, int | float | str] = field(default_factory=dict)
    is_nominal: bool = False  # then the weights' names and types count, but not their contents

    @property
    def weights(self) -> dict[str, Array]:
        return self.trained | self.frozen

    def save(self, path: StrPath) -> None:
        moments = self.progress.moments.values() if self.progress else ()
        if not self.is_nominal and (
            sum(x.nbytes for named in (self.weights, *moments) for x in named.values())
            > _MOST_BYTES
        ):
            raise OrtgradError(
                f"{quoted(path)} would be over 2 GB, which ortgrad cannot write in this format. "
                "Train fewer parameters."
            )
        with replacing(path, "checkpoint") as temporary:
            temporary.write_bytes(_Writer().checkpoint(self))

    @staticmethod
    def load(path: StrPath, *, accept_nominal: bool = False) -> Checkpoint:
        try:
            data = Path(path).read_bytes()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise OrtgradError(f"Cannot read {quoted(path)}: {reason}. Check the path.") from error
        try:
            return _read(data, accept_nominal)
        except (struct.error, ValueError, KeyError, TypeError) as error:
            raise OrtgradError(
                f"Cannot read {quoted(path)} as a checkpoint of onnxruntime-training: "
                f"{quoted(error)}. Use another copy."
            ) from error


def is_checkpoint(path: StrPath) -> bool:
    try:
        with Path(path).open("rb") as file:
            return file.read(8)[4:] == _MARK
    except (OSError, ValueError):
        return False


class _Writer:
    """Each method writes one thing and returns its offset."""

    def __init__(self) -> None:
        self._builder = flatbuffers.Builder()

    def checkpoint(self, state: Checkpoint) -> bytearray:
        weights = (self._tensors(x, state.is_nominal) for x in (state.trained, state.frozen))
        module = self._table(*weights, ("Bool", state.is_nominal))
        groups = self._vector([self._group(state.progress)] if state.progress else [])
        properties = self._table(*(self._of_type(state.properties, t) for t in (int, float, str)))
        root = self._table(("Int32", _VERSION), module, groups, properties)
        self._builder.Finish(root, _MARK)
        return self._builder.Output()  # type: ignore[no-any-return]

    def _group(self, progress: OptimizerProgress) -> int:
        moments = (self._table(name, self._tensors(m)) for name, m in progress.moments.items())
        scalars = ("Int64", progress.step), ("Float32", progress.initial_lr)
        return self._table(_GROUP, *scalars, self._vector(moments))

    def _of_type(self, properties: Mapping[str, float | str], kind: type) -> int:
        number = "Int64" if kind is int else "Float32"
        return self._vector(
            self._table(name, x if isinstance(x, str) else (number, x))
            for name, x in properties.items()
            if isinstance(x, kind)
        )

    def _tensors(self, arrays: Mapping[str, Array], is_nominal: bool = False) -> int:
        return self._vector(
            self._table(
                name,
                "",
                self._builder.CreateNumpyVector(np.array(() if is_nominal else x.shape, np.int64)),
                ("Int32", onnx.helper.np_dtype_to_tensor_dtype(x.dtype)),
                self._builder.CreateByteVector(b"" if is_nominal else x.tobytes()),
            )
            for name, x in arrays.items()
        )

    def _vector(self, tables: Iterable[int]) -> int:
        offsets = list(tables)
        self._builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self._builder.PrependUOffsetTRelative(offset)
        return int(self._builder.EndVector())

    def _table(self, *fields: str | int | tuple[str, float]) -> int:
        """A field is a string, an offset, or a type's name and a number."""
        builder = self._builder
        written = [builder.CreateString(x) if isinstance(x, str) else x for x in fields]
        builder.StartObject(len(written))
        for slot, x in enumerate(written):
            kind, value = x if isinstance(x, tuple) else ("UOffsetTRelative", x)
            getattr(builder, f"Prepend{kind}Slot")(slot, value, 0)
        return int(builder.EndObject())


class _Table:
    """A field that was left out is zero or empty."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self._data = data
        self._table = flatbuffers.Table(data, pointer + struct.unpack_from("<I", data, pointer)[0])

    def number(self, slot: int, code: str) -> Any:
        at = self._at(slot)
        return struct.unpack_from(f"<{code}", self._data, at)[0] if at else np.dtype(code).type(0)

    def array(self, slot: int, dtype: str) -> Array:
        start, length = self._span(slot)
        return np.frombuffer(self._data, dtype, length, start)

    def text(self, slot: int) -> str:
        return self.array(slot, "u1").tobytes().decode()

    def table(self, slot: int) -> _Table | None:
        return _Table(self._data, at) if (at := self._at(slot)) else None

    def tables(self, slot: int) -> Iterable[_Table]:
        start, length = self._span(slot)
        return (_Table(self._data, start + 4 * i) for i in range(length))

    def tensors(self, slot: int, is_nominal: bool = False) -> dict[str, Array]:
        return {tensor.text(0): tensor._tensor(is_nominal) for tensor in self.tables(slot)}

    def _tensor(self, is_nominal: bool) -> Array:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(self.number(3, "i"))
        if is_nominal:
            return np.empty(0, dtype)
        return self.array(4, "u1").view(dtype).reshape(self.array(2, "<i8")).copy()

    def _at(self, slot: int) -> int:
        offset = self._table.Offset(4 + 2 * slot)
        return int(offset and self._table.Pos + offset)

    def _span(self, slot: int) -> tuple[int, int]:
        offset = self._table.Offset(4 + 2 * slot)
        return (self._table.Vector(offset), self._table.VectorLen(offset)) if offset else (0, 0)


def _read(data: bytes, accept_nominal: bool) -> Checkpoint:
    if data[4:8] != _MARK:
        raise ValueError("it is a file of another kind")
    root = _Table(data, 0)
    if (version := root.number(0, "i")) != _VERSION:
        raise ValueError(f"its version is {version}, not {_VERSION}")
    module = root.table(1)
    is_nominal = bool(module and module.number(2, "?"))
    if module is None or module.number(3, "?") or (is_nominal and not accept_nominal):
        raise ValueError("its weights are elsewhere, as when it is nominal or very large")
    state = Checkpoint(
        module.tensors(0, is_nominal), module.tensors(1, is_nominal), is_nominal=is_nominal
    )
    for group in root.tables(2):
        moments = {entry.text(0): entry.tensors(1) for entry in group.tables(3)}
        state.progress = OptimizerProgress(
            int(group.number(1, "q")), float(group.number(2, "f")), moments
        )
    if bag := root.table(3):
        state.properties |= {entry.text(0): int(entry.number(1, "q")) for entry in bag.tables(0)}
        state.properties |= {entry.text(0): float(entry.number(1, "f")) for entry in bag.tables(1)}
        state.properties |= {entry.text(0): entry.text(1) for entry in bag.tables(2)}
    return state
