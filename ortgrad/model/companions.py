"""Which files of a model's folder it takes to serve the model, apart from the ONNX files.

Only what is known is listed, because data, tokens and notes lie in such folders too.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ortgrad.settings.files import OF_MODEL, OF_PREPROCESSOR, OF_TOKENIZER

_SETTINGS = (
    # Transformers, which Optimum and transformers.js follow
    *(*OF_MODEL, *OF_PREPROCESSOR, *OF_TOKENIZER),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
    # Optimum, transformers.js, Sentence Transformers and onnxruntime-genai
    *("ort_config.json", "quantize_config.json"),
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
    *("audio_processor_config.json", "tokenizer_module.json"),
)
_LICENCES = "LICEN[CS]E", "LICEN[CS]E.txt", "LICEN[CS]E.md", "NOTICE", "NOTICE.txt", "NOTICE.md"
_KEYS_OF_FILES = {"tokenizer_config.json": ("_file", "_files"), "genai_config.json": ("_filename",)}
_MODULE_WEIGHTS = "model.safetensors", "pytorch_model.bin"
PATTERNS = (
    *(at + name for at in ("", "onnx/", "[0-9]_*/") for name in _SETTINGS),
    *(f"[1-9]_*/{name}" for name in _MODULE_WEIGHTS),  # module 0 is the model itself
    *_LICENCES,
)
"""Globs for those of the files that can be told by their names, as for a download."""
_RELATIVE_IMPORT = re.compile(r"^\s*from \.(\w+) import", re.MULTILINE)


def _settings(folder: Path) -> set[Path]:
    """The files that a library looks for by their names, relative to `folder`."""
    places = [folder, folder / "onnx", *folder.glob("[0-9]_*")]
    found = (file for place in places for pattern in _SETTINGS for file in place.glob(pattern))
    return {file.relative_to(folder) for file in found if file.is_file()}


def licences(folder: Path) -> set[Path]:
    return {Path(file.name) for name in _LICENCES for file in folder.glob(name) if file.is_file()}


def companions(folder: Path) -> set[Path]:
    """The settings, and the files that they name."""
    found = _settings(folder)
    named = [config.parent / name for config in found for name in _named_in(folder / config)]
    while named:
        name = named.pop()
        is_inside = not name.anchor and not any(part.startswith(".") for part in name.parts)
        if is_inside and name not in found and os.path.isfile(folder / name):  # noqa: PTH113
            found.add(name)
            if name.suffix == ".py":
                code = (folder / name).read_text(encoding="utf-8", errors="replace")
                named += [name.with_stem(module) for module in _RELATIVE_IMPORT.findall(code)]
    return found


def _named_in(config: Path) -> Iterator[str]:
    """Other keys name files too, such as the `train_file` that a script left in config.json."""
    if config.name == "modules.json":
        yield from _module_files(_parsed(config))
    elif config.name.endswith("config.json"):
        for keys, text in _strings(_parsed(config)):
            if "auto_map" in keys:
                yield _code_of(text)
            elif keys[-1].endswith(_KEYS_OF_FILES.get(config.name, ())):
                yield text


def _module_files(modules: Any) -> Iterator[str]:
    """The files of Sentence Transformers' modules, but for the weights that ONNX replaces."""
    for module in modules if isinstance(modules, list) else ():
        if isinstance(module, dict):
            path, kind = module.get("path"), str(module.get("type"))
            yield _code_of(kind)
            if path and not kind.endswith("Transformer"):
                yield from (f"{path}/{name}" for name in ("config.json", *_MODULE_WEIGHTS))


def _code_of(reference: str) -> str:
    """The file of a class that comes with the model, which is given as `module.Class`."""
    return f"{reference.rpartition('.')[0]}.py"


def _strings(value: Any) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each string in parsed JSON, with the keys that lead to it."""
    pending: list[tuple[tuple[str, ...], Any]] = [(("",), value)]
    while pending:
        keys, value = pending.pop()
        if isinstance(value, str):
            yield keys, value
        elif isinstance(value, list):
            pending += [(keys, item) for item in value]
        elif isinstance(value, dict):
            pending += [((*keys, key), item) for key, item in value.items()]


def _parsed(config: Path) -> Any:
    """A damaged file names nothing. Whoever needs its contents refuses it."""
    try:
        return json.loads(config.read_bytes())
    except (ValueError, RecursionError):
        return None
