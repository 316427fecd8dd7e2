"""The file that holds only what fine-tuning added to a model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import safetensors

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import StrPath, reading
from ortgrad.model.edits.head import Head
from ortgrad.model.edits.lora import LoRA
from ortgrad.model.fingerprint import Fingerprint
from ortgrad.model.repairs import NONE, Repairs, recorded
from ortgrad.tensor_files import as_json, write_tensors

_KEY = "ortgrad.adapter"
_VERSION = 1


@dataclass(frozen=True)
class Adapter:
    lora: LoRA
    head: Head | None
    weights: Mapping[str, Array]
    classes: Sequence[str] | None
    columns: Mapping[str, Sequence[str]] | None = None
    trained_on: Fingerprint | None = None
    repairs: Repairs = NONE

    def save(self, path: StrPath) -> None:
        edits = {"lora": asdict(self.lora), "head": self.head and asdict(self.head)}
        data = {"classes": self.classes, "columns": self.columns}
        base = self.trained_on and asdict(self.trained_on)
        record = {"version": _VERSION, **edits, **data, "trained_on": base}
        record |= self.repairs.as_record()
        arrays = {name: np.asarray(array, order="C") for name, array in self.weights.items()}
        write_tensors(path, arrays, {_KEY: as_json(record)}, "adapter")

    @staticmethod
    def load(path: StrPath) -> "Adapter":
        try:
            with reading(path, "adapter"), safetensors.safe_open(path, "numpy") as file:
                edits = json.loads((file.metadata() or {})[_KEY])
                if edits["version"] > _VERSION:
                    raise OrtgradError(
                        f"{quoted(path)} is an adapter of version {edits['version']}, and this "
                        f"ortgrad reads version {_VERSION}. Upgrade ortgrad."
                    )
                weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            head = edits["head"] and Head(**edits["head"])
            classes = [str(label) for label in edits.get("classes") or ()]
            lora, base = LoRA(**edits["lora"]), edits.get("trained_on")
            base = base and Fingerprint(base["model"], dict(base["attributes"]))
            columns = edits.get("columns")
            return Adapter(lora, head, weights, classes, columns, base, recorded(edits))
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise OrtgradError(
                f"{quoted(path)} is damaged, or is not an adapter that ortgrad saved. "
                "Give a file from Trainer.export_adapter."
            ) from error
