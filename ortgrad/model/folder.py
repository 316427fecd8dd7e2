"""A model as it is published: its ONNX files, with the tokenizer and the settings beside them."""

import filecmp
import json
import logging
import os
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import onnx_ir as ir

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import StrPath, as_path, check_destination, reading
from ortgrad.folders import Destination, recover, unnamed_file
from ortgrad.graph.external import all_tensors
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import listing
from ortgrad.graph.normalize import load
from ortgrad.graph.read import ModelLike, read
from ortgrad.graph.save import data_files, data_in, external_files, save
from ortgrad.guard import is_data, is_protected, protect, refuse_input
from ortgrad.model.companions import companions, licences
from ortgrad.model.embedding_file import reading_tokens
from ortgrad.model.hub import HubName, export_remedy
from ortgrad.model.joined import DECODER, ENCODER, Joined
from ortgrad.settings import Files, Settings, read_settings
from ortgrad.settings.configs import Configs
from ortgrad.settings.files import CONFIG, GENAI
from ortgrad.settings.record import Outputs
from ortgrad.settings.stored import as_metadata
from ortgrad.settings.writer import rewritten

logger = logging.getLogger("ortgrad")

MODEL = "model"
"""The role of the one file that holds a whole model."""

_Model = TypeVar("_Model")
_EXPORT = "Export the model with onnxruntime-genai's builder or with Optimum, or name its file."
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
# What feeds the decoder of a multimodal model, by genai's roles and transformers.js's names.
_EMBEDDING = "embedding"
_FEEDERS = {
    _EMBEDDING: "embed_tokens.onnx",
    "vision": "vision_encoder.onnx",
    "speech": "audio_encoder.onnx",
}
# genai's models for speculative decoding. They read the decoder's weights by offsets in its file.
_DRAFTERS = "mtp", "dflash2", "dspark"
# What a loader may pick by its name: those files, and transformers.js's forms in other types.
_USUAL_NAMES = {name for layout in (*_LAYOUTS, _FOLLOWERS) for name in layout.values()}
_TYPE_SUFFIX = re.compile(r"_(fp16|u?int8|quantized|q4|q4f16|bnb4)(?=\.onnx$)")
_OWN_NAME = re.compile(r"(encoder_|decoder_|decoder_with_past_)?model(_\w+)?\.onnx")
_WEIGHTS = re.compile(r".*\.(onnx|onnx_adapter|ort|safetensors|gguf|bin|pth?|h5|msgpack|tflite)")


@dataclass(frozen=True)
class ModelFolder:
    """A folder in the layout of onnxruntime-genai or of Optimum.

    Attributes:
        files: The ONNX file of each role, relative to `path`.
        genai_type: The model's architecture, if onnxruntime-genai's builder made the folder.
        feeders: The files before a multimodal decoder, by role. They are exported as they are.
        embedding: The one of those that reads tokens, once it has been read.
        joined: How several files make one model, once they have been read.
        settings_files: As they were when the model was read.
        edits: The new content of those that an export changes, or None where one is left out.
    """

    path: Path
    files: Mapping[str, Path]
    genai_type: str | None = None
    feeders: Mapping[str, Path] = field(default_factory=dict)
    embedding: Graph | None = None
    joined: Joined | None = None
    settings_files: Files = field(default_factory=Files)
    edits: Mapping[Path, bytes | None] = field(default_factory=dict)

    @staticmethod
    def find(model: object) -> "ModelFolder | None":
        """None unless `model` is the path of a folder, or its name on the hub."""
        model = on_disk(model)
        if not isinstance(model, str | os.PathLike) or not os.path.isdir(model):  # noqa: PTH112
            return None
        path = Path(model).absolute()
        recover(path)
        with reading(path):
            is_genai = (path / GENAI).exists()
            folder = _genai_folder(path) if is_genai else _optimum_folder(path)
            protect(*(path / file for file in (*companions(path), *folder.feeders.values())))
        return folder

    def file(self, role: str = MODEL) -> Path:
        return self.path / self.files[role]

    @property
    def pad_token_id(self) -> int | None:
        return Configs(self.settings_files).pad_id

    def trained_part(self, graph: Graph) -> Graph:
        """The graph of what was read, from the inputs that data gives."""
        if self.joined:
            return self.joined.trained_part(graph)
        return reading_tokens(graph, self.embedding) if self.embedding else graph

    def serving(self, model: ir.Model, settings: Settings) -> "ModelFolder":
        """This folder with files that say `settings`. What they cannot say goes into `model`."""
        new = rewritten(settings, old := self.settings_files)
        set_metadata(model, settings, new)
        edits: dict[Path, bytes | None] = {Path(name): None for name in old.keys() - new.keys()}
        for name, file in new.items():
            if name not in old or old[name].content != file.content:
                edits[Path(name)] = file.content
        if GENAI in new and (content := _without_drafters(new[GENAI].content)):
            edits[Path(GENAI)] = content
        return replace(self, edits=edits)

    def destination(self, path: Path, beside: Collection[Path] = ()) -> Destination:
        """What writing a folder like this one, and the files `beside`, does to that at `path`."""
        recover(path)
        models = {*self.files.values()}
        for name in models:
            refuse_input(path / name)
        chunks = {name.with_name(x) for name in models for x in self._data_names(name)}
        with reading(self.path):
            copies = self._copies(path)
            earlier = _models_in(path) | {name for name in models if (path / name).is_file()}
            removed, stale = data_in(path, models), earlier - models
            taken = [name for name in chunks - removed if os.path.lexists(path / name)]
            if earlier:
                stale |= data_in(path, stale) | (_served_with(path) - copies - models)
            else:  # settings without a model are the user's own
                taken += [name for name in copies if self._differs(path, name)]
        if taken:
            raise unnamed_file(path / min(taken))
        sources = {name: [self.path / name] for name in (Path(), *copies)}
        for name in models:
            originals = [self.path / name, *data_files(self.path / name)]
            for own in (name.name, f"{name.name}.data", *self._data_names(name)):
                sources[name.with_name(own)] = originals
        return Destination(path, models | chunks | copies | {*beside}, removed, stale, sources)

    def write(self, model: ir.Model, staged: Path, path: Path) -> None:
        """Fill the folder that the destination at `path` yields."""
        for role, part in (self.joined.split(model) if self.joined else {MODEL: model}).items():
            name = self.files[role]
            apart = any(isinstance(tensor, ir.ExternalTensor) for tensor in all_tensors(part))
            apart = apart or bool(data_files(self.path / name))
            save(part, staged / name, apart=apart, data_names=self._data_names(name))
        for name in self._copies(path):
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            if (content := self.edits.get(name)) is None:
                shutil.copyfile(self.path / name, staged / name)
            else:
                (staged / name).write_bytes(content)

    def tell_what_stays(self) -> None:
        """Name the files that an export leaves behind."""
        taken = {*self.files.values(), *companions(self.path), *licences(self.path)}
        taken |= self._feeders_files()
        files = (file for at in _PLACES for file in (self.path / at).glob("[!.]*"))
        names = {x.relative_to(self.path) for x in files if x.is_file() and not is_protected(x)}
        left = sorted(str(name) for name in names - taken)
        if weights := [name for name in left if _WEIGHTS.fullmatch(name)]:
            logger.warning(
                "These files were not trained, and are not exported: %s. Make any other form "
                "that you serve from the exported model.",
                listing(weights, most=len(weights)),
            )
        if others := [name for name in left if name not in weights and ".onnx" not in name]:
            logger.info("Not exported, since they are no known settings: %s.", listing(others))

    def _copies(self, path: Path) -> set[Path]:
        """A licence that is at `path` already may be the user's own."""
        names = _served_with(self.path) | (licences(self.path) - licences(path))
        left_out = {name for name, content in self.edits.items() if content is None}
        return (names | {*self.edits} | self._feeders_files()) - left_out - {*self.files.values()}

    def _feeders_files(self) -> set[Path]:
        names = {name for name in self.feeders.values() if (self.path / name).is_file()}
        rewritten_data = external_files(self.file()) if names else set()
        for name in self.feeders.values():
            for data in external_files(self.path / name):
                if data in rewritten_data or ".." in data.parts or self.path not in data.parents:
                    raise OrtgradError(
                        f"{quoted(name)} keeps weights in {quoted(data)}, which an export cannot "
                        "copy. Save that model with a data file of its own, beside it."
                    )
                names.add(data.relative_to(self.path))
        return names

    def _differs(self, path: Path, name: Path) -> bool:
        """Whether `path` has a file of this name that is neither the old one nor the new one."""
        file, source = path / name, self.path / name
        if not file.is_file() or (source.is_file() and filecmp.cmp(file, source, shallow=False)):
            return False
        return name not in self.edits or file.read_bytes() != self.edits[name]

    def _data_names(self, name: Path) -> list[str]:
        """Optimum's, if the model has those. transformers.js fetches them by name and number."""
        count = sum("_data" in file.suffix for file in data_files(self.path / name))
        return [f"{name.name}_data{f'_{n}' if n else ''}" for n in range(count)]


def on_disk(model: _Model) -> _Model | Path:
    """A name on the hub is downloaded: its settings, and one form of its model."""
    if (name := HubName.of(model)) is None:
        return model
    if name.within.endswith(".onnx"):
        file = Path(name.within)
        home = file.parent.parent if file.parent.name == "onnx" else file.parent
        folder = HubName(name.repo, home.as_posix()).fetch([file.name])
        return folder / file.relative_to(home)
    folder = name.fetch(_LAYOUTS[0].values())
    if (folder / GENAI).is_file():
        own = _genai_folder(folder)
        missing = [
            x for x in (*own.files.values(), *own.feeders.values()) if x.name != "model.onnx"
        ]
        return name.fetch(map(Path.as_posix, missing)) if missing else folder
    for layout in _LAYOUTS:  # a repository often holds several, of which one will do
        wanted = layout[DECODER if DECODER in layout else MODEL]
        if layout is not _LAYOUTS[0]:
            followers = _FOLLOWERS.values() if wanted in _FOLLOWERS.values() else ()
            name.fetch([wanted, "encoder_model.onnx", *followers, *_FEEDERS.values()])
        if any((folder / at / wanted).is_file() for at in _PLACES):
            return folder
    raise OrtgradError(
        f"{quoted(model)} on the hub has no model.onnx, nor another of the usual ONNX files. "
        f"{export_remedy(folder, name.repo) or ''} If it holds one elsewhere, name that folder or "
        f'file, as in "{name.repo}:onnx/model_q4.onnx".'
    )


def read_model(model: ModelLike) -> ir.Model:
    """As `read`, which takes only files, for a folder or a name on the hub too."""
    return read_with_folder(model)[0]


def read_with_folder(model: ModelLike) -> tuple[ir.Model, ModelFolder | None]:
    """Read a model, and its folder if it is one. A folder's files are joined into one model."""
    if (folder := ModelFolder.find(model := on_disk(model))) is None:
        return read(model), None
    folder = replace(folder, settings_files=Files.read(folder.path))
    if file := folder.feeders.get(_EMBEDDING):
        logger.info("Tokens are embedded by %s, which is not trained.", quoted(file))
        folder = replace(folder, embedding=load(folder.path / file))
    if MODEL in folder.files:
        return read(folder.file()), folder
    joined = Joined({role: read(folder.file(role)) for role in folder.files})
    return joined.model, replace(folder, joined=joined)


def files_beside(model: ModelLike) -> Files:
    """The settings of a model that is named by its file, if that plainly lies in its own folder."""
    if not isinstance(model, str | os.PathLike):
        return Files()
    file = Path(on_disk(model)).absolute()
    for folder in file.parents[1::-1] if file.parent.name == "onnx" else [file.parent]:
        with suppress(OSError, OrtgradError, ValueError, TypeError, RecursionError):
            if _is_folder_of(folder, file):
                break
    else:
        return Files()
    return Files.read(folder)


def settings_of(model: StrPath) -> Settings:
    """Without preparing the graph. A folder may hold only a tokenizer."""
    path = Path(on_disk(model)).absolute()
    if not path.is_dir():
        return read_settings(files_beside(path), read(path).metadata_props, Outputs())
    metadata: Mapping[str, str] = {}
    if _models_in(path) and (folder := ModelFolder.find(path)):
        metadata = read(folder.file(DECODER if DECODER in folder.files else MODEL)).metadata_props
    return read_settings(Files.read(path), metadata, Outputs())


def _is_folder_of(folder: Path, file: Path) -> bool:
    """Any project may have a `config.json`, and keep other models beside a published one."""
    if (folder / GENAI).is_file() and folder / _genai_folder(folder).files[MODEL] == file:
        return True
    if not (_OWN_NAME.fullmatch(file.name) and (folder / CONFIG).is_file()):
        return False
    config = json.loads((folder / CONFIG).read_bytes())
    return "model_type" in config


def is_one_file(path: StrPath) -> bool:
    """Whether a folder's model is to be exported without the folder."""
    return as_path(path).suffix.lower() == ".onnx"


def save_like(
    folder: ModelFolder | None, model: ir.Model, path: StrPath, settings: Settings
) -> None:
    """Write a model in the form that it came in, with the settings to serve it with."""
    refuse_one_file(folder, path)
    if folder is None or is_one_file(path):
        set_metadata(model, settings)
        return save(model, path)
    folder = folder.serving(model, settings)
    with folder.destination(as_path(path)).replacing() as staged:
        folder.write(model, staged, as_path(path))
    return folder.tell_what_stays()


def set_metadata(model: ir.Model, settings: Settings, files: Files | None = None) -> None:
    for key, text in as_metadata(settings, files).items():
        if text is None:
            model.metadata_props.pop(key, None)
        else:
            model.metadata_props[key] = text


def check_export(model: object, path: StrPath) -> None:
    """Refuse, before any work is done, a place that `save_like` could not write to."""
    refuse_one_file(folder := ModelFolder.find(model), path)
    if folder is None or is_one_file(path):
        check_destination(path)
    else:
        folder.destination(as_path(path)).check()


def refuse_one_file(folder: ModelFolder | None, path: StrPath) -> None:
    if folder and len(folder.files) > 1 and is_one_file(path):
        raise OrtgradError(
            f"An encoder and a decoder are written as a folder, not as {quoted(path)}. Name one."
        )


def _genai_folder(folder: Path) -> ModelFolder:
    config = folder / GENAI
    try:
        model = json.loads(config.read_bytes())["model"]
        files = {
            role: Path(part["filename"])
            for role, part in model.items()
            if isinstance(part, dict) and part.get("filename")
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise OrtgradError(f"{quoted(config)} is damaged. Get or build it again.") from error
    feeders = {role: files[role] for role in _FEEDERS if role in files and _EMBEDDING in files}
    if files.keys() - {*feeders, *_DRAFTERS} != {"decoder"}:
        raise OrtgradError(
            f"{quoted(config)} describes no model of a single decoder. "
            "Name the .onnx file that is to be trained."
        )
    for file in (files["decoder"], *feeders.values()):
        if file.is_absolute() or ".." in file.parts:
            raise OrtgradError(
                f"{quoted(config)} names {quoted(file)}, which is outside its folder. "
                "Put the model beside it."
            )
    return ModelFolder(folder, {MODEL: files["decoder"]}, str(model.get("type")), feeders)


def _without_drafters(genai_config: bytes) -> bytes | None:
    """None if there are none. An export moves the weights that they share with the decoder."""
    config = json.loads(genai_config)
    model = config["model"]
    dropped = [model.pop(role, None) for role in _DRAFTERS]
    dropped.append(model["decoder"].pop("shared_initializers", None))
    return json.dumps(config, indent=4).encode() if any(dropped) else None


def _optimum_folder(folder: Path) -> ModelFolder:
    files = _optimum_files(folder)
    if MODEL not in files or not files[MODEL].name.startswith("decoder_model"):
        return ModelFolder(folder, files)
    beside = {role: files[MODEL].with_name(name) for role, name in _FEEDERS.items()}
    feeders = {role: file for role, file in beside.items() if (folder / file).is_file()}
    return ModelFolder(folder, files, feeders=feeders)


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
            f"{quoted(folder)} is a folder with no .onnx file. {export_remedy(folder) or _EXPORT}"
        )
    raise OrtgradError(
        f"{quoted(folder)} holds several models: {listing(sorted(map(str, found)))}. Name one."
    )


def _models_in(folder: Path) -> set[Path]:
    """The ONNX files that a loader could take for the folder's model."""
    found = {Path(name) for name in _USUAL_NAMES}
    for file in (folder / "onnx").glob("*.onnx"):
        if _TYPE_SUFFIX.sub("", file.name) in _USUAL_NAMES:
            found.add(file.relative_to(folder))
    with suppress(OSError, OrtgradError):
        found.update(_genai_folder(folder).files.values())
    return {name for name in found if (folder / name).is_file()}


def _served_with(folder: Path) -> set[Path]:
    return {name for name in companions(folder) if not is_data(folder / name)}
