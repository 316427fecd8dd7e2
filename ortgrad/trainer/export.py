"""What `fit` writes when it has trained, and the checks that come before any training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ortgrad.artifacts.checkpoint_file import holds_checkpoint
from ortgrad.files import StrPath, as_path
from ortgrad.folders import unnamed_file
from ortgrad.model.folder import check_export, is_one_file
from ortgrad.trainer.adapters import AdapterFormat, check_adapter_format, check_adapter_path
from ortgrad.trainer.state import State


@dataclass(frozen=True)
class Export:
    """The files that `Trainer.fit` checks before it trains, and writes when the run has ended.

    Attributes:
        path: The trained model, as `Trainer.export` writes it.
        adapter, adapter_format: The LoRA adapters alone, as `Trainer.export_adapter` writes them.
    """

    path: StrPath
    adapter: StrPath | None = None
    adapter_format: AdapterFormat = "ortgrad"

    def beside(self, kind: Literal["checkpoint", "trace"]) -> Path:
        """`NAME.checkpoint.safetensors` or `NAME.trace.json`. Any other file there is an error."""
        ending, holds_kind = _BESIDE[kind]
        model = as_path(self.path)
        # A dot in a folder's name, as in "qwen2.5-tuned", starts no suffix.
        path = model.parent / f"{model.stem if is_one_file(model) else model.name}.{ending}"
        if path.is_file() and not holds_kind(path):
            raise unnamed_file(path)
        return path

    def check(self, state: State) -> None:
        folder = (model := state.step.task.edited).folder
        check_export(folder and folder.path, self.path)
        if self.adapter is not None:
            check_adapter_path(folder, as_path(self.adapter), self.adapter_format)
            check_adapter_format(model, state.read_for_inference(copy=False), self.adapter_format)


def _holds_trace(path: Path) -> bool:
    return b'"session_initialization"' in path.read_bytes()


_BESIDE = {
    "checkpoint": ("checkpoint.safetensors", holds_checkpoint),
    "trace": ("trace.json", _holds_trace),
}
