"""A model as it is published: its ONNX files, with the tokenizer and the settings beside them."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import StrPath, as_path, check_destination, reading, replacing
from ortgrad.graph.external import all_tensors
from ortgrad.graph.names import listing
from ortgrad.graph.read import ModelLike, read
from ortgrad.graph.save import save
from ortgrad.guard import protect
from ortgrad.model.joined import DECODER, ENCODER, Joined

MODEL = "model"
"""The role of the one file that holds a whole model."""

_GENAI_CONFIG = "genai_config.json"
_PREPROCESSING = "tokenizer.json", "vocab.json", "preprocessor_config.json"
_PLACES = "", "onnx"  # the hub keeps a model's ONNX files apart from its settings
# Optimum's layouts, as the file of each role. The first whose files are all there is taken.
_LAYOUTS: list[dict[str, str]] = [
    {MODEL: "model.onnx"},
    {MODEL: "decoder_model_merged.onnx"},
    {MODEL: "decoder_model.onnx"},
    {ENCODER: "encoder_model.onnx", DECODER: "decoder_model_merged.onnx"},
    {ENCODER: "encoder_model.onnx", DECODER: "decoder_model.onnx"},
]
# Further forms of an encoder's decoder. They are not run, but get its new weights.
_FOLLOWERS = {
    "decoder_without_past": "decoder_model.onnx",
    "decoder_with_past": "decoder_with_past_model.onnx",
}
_COMPANIONS = "*", "onnx/*", "additional_chat_templates/*", "[0-9]_*/*"
# Other files of weights would still hold the old ones, and data is not meant to be served.
_LEFT_BEHIND = (
    *("*.onnx", "*.onnx[._]*", "*.data", "*.ort", "*.safetensors", "*.index.json", "*.gguf"),
    *("*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.tflite"),
    *("*.jsonl", "*.ndjson", "*.parquet", "*.csv", "*.tsv", "*.npz", "*.npy", ".*"),
)


@dataclass(frozen=True)
class ModelFolder:
    """A folder in the layout of onnxruntime-genai or of Optimum.

    Attributes:
        files: The ONNX file of each role, relative to `path`.
        joined: How several files make one model, once they have been read.
    """

    path: Path
    files: Mapping[str, Path]
    joined: Joined | None = None

    @staticmethod
    def find(model: object) -> "ModelFolder | None":
        """None unless `model` is the path of a folder."""
        if not isinstance(model, str | os.PathLike) or not os.path.isdir(model):  # noqa: PTH112
            return None
        path = Path(model).absolute()
        with reading(path):
            files = _genai_files(path) if (path / _GENAI_CONFIG).exists() else _optimum_files(path)
            folder = ModelFolder(path, files)
            protect(*(path / file for file in folder.companions()))
        return folder

    def file(self, role: str = MODEL) -> Path:
        return self.path / self.files[role]

    @property
    def tokenizer(self) -> str | None:
        """As the data option of that name."""
        return str(self.path) if any((self.path / x).is_file() for x in _PREPROCESSING) else None

    @property
    def pad_token_id(self) -> int | None:
        if not (config := self.path / "config.json").is_file():
            return None
        with reading(config):
            try:
                found = json.loads(config.read_bytes()).get("pad_token_id")
            except (ValueError, AttributeError) as error:
                raise OrtgradError(
                    f"{quoted(config)} holds no JSON object. Download it again."
                ) from error
        return found if isinstance(found, int) else None

    @property
    def genai_type(self) -> str | None:
        """The model's architecture, if onnxruntime-genai's builder made the folder."""
        if not (config := self.path / _GENAI_CONFIG).exists():
            return None
        with reading(config):
            return str(json.loads(config.read_bytes())["model"].get("type"))

    def companions(self) -> list[Path]:
        """The files that are served with the model, relative to `path`."""
        found = sorted(file for pattern in _COMPANIONS for file in self.path.glob(pattern))
        return [
            file.relative_to(self.path)
            for file in found
            if file.is_file() and not any(map(file.match, _LEFT_BEHIND))
        ]

    def write(self, models: Mapping[str, ir.Model], path: StrPath) -> None:
        """Write a folder like this one, with the model of each role in the place of its file."""
        for role, model in models.items():
            save(model, as_path(path) / self.files[role], _data_suffix(model))
        with reading(self.path):
            for file in self.companions():
                contents = (self.path / file).read_bytes()
                with replacing(Path(path, file)) as temporary:
                    temporary.write_bytes(contents)


def read_with_folder(model: ModelLike) -> tuple[ir.Model, ModelFolder | None]:
    """As `read`, and a folder's files as one model."""
    if (folder := ModelFolder.find(model)) is None:
        return read(model), None
    if MODEL in folder.files:
        return read(folder.file()), folder
    joined = Joined({role: read(folder.file(role)) for role in folder.files})
    return joined.model, replace(folder, joined=joined)


def is_one_file(path: StrPath) -> bool:
    """Whether a folder's model is to be exported without the folder."""
    return as_path(path).suffix.lower() == ".onnx"


def save_like(folder: ModelFolder | None, model: ir.Model, path: StrPath) -> None:
    """Write a model in the form that it came in."""
    _refuse_one_file(folder, path)
    if folder is None or is_one_file(path):
        save(model, path)
    else:
        folder.write(folder.joined.split(model) if folder.joined else {MODEL: model}, path)


def check_export(model: object, path: StrPath) -> None:
    """Refuse, before any work is done, a place that `save_like` could not write to."""
    _refuse_one_file(folder := ModelFolder.find(model), path)
    if folder is None or is_one_file(path):
        return check_destination(path)
    for file in [*folder.files.values(), *folder.companions()]:
        check_destination(as_path(path) / file)
    return None


def _refuse_one_file(folder: ModelFolder | None, path: StrPath) -> None:
    if folder and len(folder.files) > 1 and is_one_file(path):
        raise OrtgradError(
            f"An encoder and a decoder are written as a folder, not as {quoted(path)}. Name one."
        )


def _genai_files(folder: Path) -> dict[str, Path]:
    config = folder / _GENAI_CONFIG
    try:
        parts = json.loads(config.read_bytes())["model"].items()
        files = {
            role: Path(part["filename"])
            for role, part in parts
            if isinstance(part, dict) and part.get("filename")
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise OrtgradError(f"{quoted(config)} is damaged. Get or build it again.") from error
    if list(files) != ["decoder"]:
        raise OrtgradError(
            f"{quoted(config)} describes no model of a single decoder. "
            "Name the .onnx file that is to be trained."
        )
    if files["decoder"].is_absolute() or ".." in files["decoder"].parts:
        raise OrtgradError(
            f"{quoted(config)} names {quoted(files['decoder'])}, which is outside its folder. "
            "Put the model beside it."
        )
    return {MODEL: files["decoder"]}


def _optimum_files(folder: Path) -> dict[str, Path]:
    found = [Path(at, file.name) for at in _PLACES for file in (folder / at).glob("[!.]*.onnx")]
    has_encoder = any(file.name.startswith("encoder_model") for file in found)
    for place in _PLACES:
        for layout in _LAYOUTS:
            files = {role: Path(place, name) for role, name in layout.items()}
            if set(files.values()) <= set(found) and has_encoder == (MODEL not in layout):
                others = {role: Path(place, name) for role, name in _FOLLOWERS.items()}
                left = {*found} - {*files.values()} if has_encoder else set()
                return files | {role: file for role, file in others.items() if file in left}
    if len(found) == 1:
        return {MODEL: found[0]}
    if not found:
        raise OrtgradError(
            f"{quoted(folder)} is a folder with no .onnx file. Export the model with "
            "onnxruntime-genai's builder or with Optimum, or name its file."
        )
    raise OrtgradError(
        f"{quoted(folder)} holds several models: {listing(sorted(map(str, found)))}. Name one."
    )


def _data_suffix(model: ir.Model) -> str | None:
    """Weights that came in a second file go into one, which is named as its exporter names it."""
    for tensor in all_tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            return "_data" if str(tensor.location).endswith("_data") else ".data"
    return None
