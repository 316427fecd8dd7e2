"""One configuration of a PyTorch network: its inputs, its module and its cached ONNX export.

PyTorch is imported only to make a module, so an export that is in the cache costs no import.
"""

import hashlib
import os
from dataclasses import dataclass, field
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

if TYPE_CHECKING:
    from torch import nn

Exporter = Literal["torchscript", "dynamo"]
EXPORTERS: tuple[Exporter, ...] = ("torchscript", "dynamo")
_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Input:
    """Floats, or integers below `tokens`. The dimensions "batch" and "length" are dynamic."""

    name: str
    shape: tuple[int | str, ...]
    tokens: int | None = None

    def sample(self, rng: np.random.Generator, **sizes: int) -> np.ndarray:
        shape = [sizes[size] if isinstance(size, str) else size for size in self.shape]
        if self.name.endswith("attention_mask"):  # each row has one more token of padding
            rows, length = shape
            kept = length - np.arange(rows) % length
            return (np.arange(length) < kept[:, None]).astype(np.int64)
        if self.tokens is None:
            return rng.standard_normal(shape, dtype=np.float32)
        return rng.integers(self.tokens, size=shape)


@dataclass(frozen=True)
class Architecture:
    """`factory` names a callable in this package, as "module.name", which takes `config`."""

    factory: str
    signature: tuple[Input, ...]
    config: dict[str, object] = field(default_factory=dict)
    training: bool = False  # BatchNorm uses the batch's statistics
    optimize: bool = True  # the exporter folds constants, and BatchNorm into Conv
    exporters: tuple[Exporter, ...] = field(default=EXPORTERS, repr=False)
    _written_by: ClassVar[str] = "pytorch"

    def inputs(self, batch: int = 2, length: int = 7, seed: int = 0) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(seed)
        return {i.name: i.sample(rng, batch=batch, length=length) for i in self.signature}

    def module(self) -> "nn.Module":
        """The network, with the same weights on every call. Its one output is `logits`."""
        from models.pytorch import with_fresh_weights

        return with_fresh_weights(self.build).train(self.training)

    def export(self, exporter: Exporter = "torchscript", opset: int | None = None) -> Path:
        """The ONNX file, at the exporter's default opset unless one is given. Do not change it."""
        path = self._cached(exporter, opset)
        if not path.exists():
            from models.pytorch import export
            from ortgrad.files import replacing

            with replacing(path) as temporary:
                export(self, temporary, exporter, opset)
        return path

    def skeleton(self) -> Path:
        """A file with the graph of `export`, whose weights may be zeros."""
        return self.export()

    def build(self) -> "nn.Module":
        """The network as its factory makes it."""
        module, name = self.factory.split(".")
        return getattr(import_module(f"models.{module}"), name)(**self.config)

    def _cached(self, kind: str, opset: int | None) -> Path:
        cache = Path(os.environ.get("ORTGRAD_MODEL_CACHE", _HERE.parent / ".cache" / "models"))
        return cache / f"{self.factory}-{kind}-{self._fingerprint(opset)}.onnx"

    def _fingerprint(self, opset: int | None) -> str:
        files = (self._written_by, self.factory.split(".")[0])
        sources = [(_HERE / f"{file}.py").read_text() for file in files]
        versions = [metadata.version(name) for name in ("torch", "transformers", "onnxscript")]
        return hashlib.sha256(repr((self, opset, sources, versions)).encode()).hexdigest()[:16]


class Large(Architecture):
    """One that may be over 2 GB, for the TorchScript exporter. No constant is folded."""

    _written_by = "large"

    def module(self) -> "nn.Module":
        from models.large import with_fresh_weights

        return with_fresh_weights(self.build).train(self.training)

    def export(self, exporter: Exporter = "torchscript", opset: int | None = None) -> Path:
        assert exporter == "torchscript"
        if not (path := self._cached(exporter, opset)).exists():
            from models.large import export

            export(self, path, opset, filled=True)
        return path

    def skeleton(self) -> Path:
        if not (path := self._cached("skeleton", None)).exists():
            from models.large import export

            export(self, path, None, filled=False)
        return path


def initial_lora_a(inputs: int, rank: int) -> np.ndarray:
    """An adapter's first factor, so that every engine can start from the same one."""
    return np.random.default_rng(0).uniform(-1, 1, (inputs, rank)).astype("f") / inputs**0.5
