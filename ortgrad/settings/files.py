"""The small files that are published with a model, held in memory as they were read."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import reading
from ortgrad.guard import is_data
from ortgrad.settings.typed import as_type

PLACES = "", "onnx/"  # the hub may keep settings with a model's ONNX files

CONFIG, GENERATION, GENAI = "config.json", "generation_config.json", "genai_config.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
MODULES, SENTENCE_CONFIG = "modules.json", "config_sentence_transformers.json"
SENTENCE_ENCODER = "sentence_bert_config.json"

OF_MODEL = CONFIG, GENERATION, GENAI
OF_PREPROCESSOR = PREPROCESSOR, PROCESSOR
OF_SENTENCES = MODULES, SENTENCE_CONFIG, SENTENCE_ENCODER, "[0-9]_*/config.json"
OF_TEMPLATES = "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"
OF_TOKENIZER = (
    *(TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", *OF_TEMPLATES),
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "dict.txt", "normalizer.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("spm.model", "spm_char.model", "source.spm", "target.spm", "tiktoken.model", "*.tiktoken"),
    *("target_vocab.json", "vocab-src.json", "vocab-tgt.json", "entity_vocab.json", "emoji.json"),
    *("word_shape.json", "word_pronunciation.json", "byte_maps.json", "prophetnet.tokenizer"),
    "tekken.json",
)
KNOWN = *OF_MODEL, *OF_PREPROCESSOR, *OF_SENTENCES, *OF_TOKENIZER

_MOST_BYTES = 1 << 28  # the largest tokenizers have a tenth of it


@dataclass(frozen=True)
class Config:
    """A JSON object, whose values are checked as they are asked for."""

    values: dict[str, Any]
    path: Path = Path()

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """A null says as little as a missing key."""
        if (value := self.values.get(key)) is None:
            return default
        try:
            return as_type(value, kind)
        except TypeError as error:
            raise self.wrong(key) from error

    def part(self, key: str) -> "Config":
        return Config(self.get(key, dict, {}), self.path)

    def wrong(self, key: str) -> OrtgradError:
        return OrtgradError(
            f"{quoted(key)} in {quoted(self.path)} cannot be {quoted(self.values.get(key))}. "
            "Correct it, or download the file again."
        )


class File(NamedTuple):
    path: Path
    content: bytes

    @staticmethod
    def read(path: Path) -> "File":
        with reading(path):
            if path.stat().st_size > _MOST_BYTES:
                raise OrtgradError(
                    f"{quoted(path)} has more than {_MOST_BYTES >> 20} MB, which no model's "
                    "settings have. Move it out of the model's folder."
                )
            return File(path, path.read_bytes())

    def text(self) -> str:
        try:
            return self.content.decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise OrtgradError(
                f"{quoted(self.path)} is not UTF-8 text. Save it so, or download it again."
            ) from error

    def parsed(self, kind: Any = dict) -> Any:
        try:
            return as_type(json.loads(self.text()), kind)
        except (ValueError, TypeError, RecursionError) as error:
            what = "object" if kind is dict else "of the expected form"
            raise OrtgradError(
                f"{quoted(self.path)} holds no JSON {what}. Download it again."
            ) from error


class Files(Mapping[str, File]):
    """Files by their names within a folder. It is a value, so what is made of it can be cached."""

    def __init__(self, files: Mapping[str, File] | None = None) -> None:
        self._files = dict(files or {})

    @staticmethod
    def read(folder: Path, patterns: tuple[str, ...] = KNOWN) -> "Files":
        paths = (x for at in PLACES for pattern in patterns for x in folder.glob(at + pattern))
        found = (path for path in paths if path.is_file() and not is_data(path))
        with reading(folder):
            return Files({path.relative_to(folder).as_posix(): File.read(path) for path in found})

    def __getitem__(self, name: str) -> File:
        return self._files[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __hash__(self) -> int:
        return hash(frozenset(self._files.items()))

    def __or__(self, other: Mapping[str, File]) -> "Files":
        return Files({**self, **other})

    def only(self, *patterns: str) -> "Files":
        return self._where(lambda name: any(fnmatchcase(name, x) for x in patterns))

    def without(self, *patterns: str) -> "Files":
        return self._where(lambda name: not any(fnmatchcase(name, x) for x in patterns))

    def _where(self, holds: Callable[[str], bool]) -> "Files":
        return Files({n: x for n, x in self.items() if holds(n.removeprefix(PLACES[1]))})

    def find(self, name: str) -> File | None:
        return next((self[at + name] for at in PLACES if at + name in self), None)

    def config(self, name: str) -> Config:
        """Empty if there is no such file."""
        file = self.find(name)
        return Config(file.parsed(), file.path) if file else Config({})


def files_at(place: str, option: str, name: str, patterns: tuple[str, ...]) -> Files:
    """`place` is a folder, a name on the hub, or a file in a folder that stands for its `name`."""
    path = Path(place)
    if os.path.isfile(path):  # noqa: PTH113 (it takes a name that is too long)
        beside = Files.read(path.parent, patterns)
        return beside if path.name in beside else beside.without(name) | {name: File.read(path)}
    if os.path.isdir(path):  # noqa: PTH112
        return Files.read(path, patterns)
    if path.suffix == ".json" or path.is_absolute() or place.startswith("."):
        raise cannot_load(option, place, "there is no such file or folder")
    return Files.read(_downloaded(place, option, patterns), patterns)


@cache
def _downloaded(name: str, option: str, patterns: tuple[str, ...]) -> Path:
    require_package("huggingface_hub")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # its HTTP library's errors come through too
        raise cannot_load(option, name, quoted(error)) from error


def cannot_load(option: str, place: str, reason: str) -> OrtgradError:
    return OrtgradError(
        f"Cannot load the {option} {quoted(place)}: {reason}. Give its .json file, a folder that "
        "holds it, or a name on the Hugging Face hub."
    )


def require_package(module: str) -> None:
    if find_spec(module) is None:
        raise OrtgradError(
            f"This needs {module}, which is not installed. "
            'Install it with: pip install "ortgrad[text]"'
        )
