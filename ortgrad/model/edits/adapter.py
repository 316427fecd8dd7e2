"""The file that holds only what fine-tuning added to a model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import get_type_hints

import numpy as np
import safetensors

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import StrPath, reading
from ortgrad.migrations import upgraded_adapter
from ortgrad.model.edits.head import Head
from ortgrad.model.edits.lora import LoRA
from ortgrad.model.fingerprint import Fingerprint
from ortgrad.model.repairs import BY_EVIDENCE, Repairs, recorded
from ortgrad.settings import Settings
from ortgrad.settings.stored import Changes, changed
from ortgrad.settings.typed import as_type
from ortgrad.tensor_files import as_json, write_tensors

_KEY = "ortgrad.adapter"
_VERSION = 2
_OWN_KEYS = {"classes": "classes", "columns": "feature_names"}  # settings that every release reads


@dataclass(frozen=True)
class Setup:
    """What it takes, beside LoRA's options, to make the same edits again.

    Attributes:
        per_node: As in files of version 1, every node is a layer of its own: the pieces of a module
            share nothing, the default is all layers, and earlier adapters are layers too.
        continues: Whether the adapters went on from the model's own, and so take their place.
        tokens: The id of each token that is added to the tokenizer.
        vocabulary: The least number of rows that the embedding has.
        replaced: The modules whose matrices are replaced, but not trained.
        was_tied: Whether the base's last layer is tied to its embedding.
    """

    per_node: bool = False
    continues: bool = False
    tokens: Mapping[str, int] = field(default_factory=dict)
    vocabulary: int | None = None
    replaced: Sequence[str] = ()
    was_tied: bool = False


@dataclass(frozen=True)
class Adapter:
    lora: LoRA
    head: Head | None
    weights: Mapping[str, Array]
    settings: Changes = field(default_factory=dict)
    """Those that differ from its base's."""
    trained_on: Fingerprint | None = None
    repairs: Repairs = BY_EVIDENCE
    setup: Setup = field(default_factory=Setup)

    def save(self, path: StrPath) -> None:
        edits = {"lora": asdict(self.lora), "head": self.head and asdict(self.head)}
        data = {key: self.settings.get(name) for key, name in _OWN_KEYS.items()}
        data["settings"] = {n: x for n, x in self.settings.items() if n not in _OWN_KEYS.values()}
        base = self.trained_on and asdict(self.trained_on)
        record = {"version": _VERSION, **edits, **data, "trained_on": base}
        record |= {"setup": asdict(self.setup), **self.repairs.as_record()}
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
            own = {name: edits[key] for key, name in _OWN_KEYS.items() if edits.get(key)}
            changed(Settings(), settings := edits.get("settings", {}) | own)  # checks their types
            lora, base = LoRA(**edits["lora"]), edits.get("trained_on")
            base = base and Fingerprint(base["model"], dict(base["attributes"]))
            edits, kinds = upgraded_adapter(edits), get_type_hints(Setup)
            setup = Setup(**{k: as_type(x, kinds[k]) for k, x in dict(edits["setup"]).items()})
            return Adapter(lora, head, weights, settings, base, recorded(edits), setup)
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise OrtgradError(
                f"{quoted(path)} is damaged, or is not an adapter that ortgrad saved. "
                "Give a file from Trainer.export_adapter."
            ) from error
