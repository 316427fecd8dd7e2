"""The file that holds only what fine-tuning added to a model."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

import numpy as np
import safetensors
import safetensors.numpy

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import StrPath, replacing
from ortgrad.training.edits.head import Head
from ortgrad.training.edits.lora import LoRA

_KEY = "ortgrad.adapter"
_VERSION = 1


@dataclass(frozen=True)
class Adapter:
    lora: LoRA
    head: Head | None
    weights: Mapping[str, Array]

    def save(self, path: StrPath) -> None:
        edits = {"lora": asdict(self.lora), "head": self.head and asdict(self.head)}
        metadata = {_KEY: json.dumps({"version": _VERSION, **edits}, default=int)}
        arrays = {name: np.asarray(array, order="C") for name, array in self.weights.items()}
        with replacing(path) as temporary:
            temporary.write_bytes(safetensors.numpy.save(arrays, metadata))

    @staticmethod
    def load(path: StrPath) -> "Adapter":
        try:
            with safetensors.safe_open(path, "numpy") as file:
                edits = json.loads((file.metadata() or {})[_KEY])
                if edits["version"] > _VERSION:
                    raise OrtgradError(
                        f"{quoted(path)} is an adapter of version {edits['version']}, and this "
                        f"ortgrad reads version {_VERSION}. Upgrade ortgrad."
                    )
                weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return Adapter(LoRA(**edits["lora"]), edits["head"] and Head(**edits["head"]), weights)
        except OSError as error:
            raise OrtgradError(f"Cannot read {quoted(path)}: {quoted(error)}.") from error
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise OrtgradError(
                f"{quoted(path)} is damaged, or is not an adapter that ortgrad saved. "
                "Give a file from Trainer.export_adapter."
            ) from error
