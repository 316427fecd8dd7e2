"""Adding tokens to a model's tokenizer, and saying the new size in its configs."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.settings.configs import Configs
from ortgrad.settings.files import CONFIG, GENAI, PLACES, TOKENIZER, TOKENIZER_CONFIG, File, Files
from ortgrad.settings.tokenizer import Definition, Tokenizer

_Json = dict[str, Any]


def token_ids(files: Files) -> dict[str, int]:
    return Tokenizer(files, Configs(files).type).definition.ids


def with_tokens(files: Files, tokens: Sequence[str]) -> tuple[Files, dict[str, int]]:
    """A tokenizer that never splits `tokens`, and their ids. A known token keeps its id."""
    definition = Tokenizer(files, Configs(files).type).definition
    if not definition.text:
        raise OrtgradError(
            "New tokens need the model's tokenizer.json. Give the model as a folder that has one."
        )
    definition.add([{"content": token} for token in tokens])
    ids = {token: definition.ids[token] for token in tokens}
    added = [x for x in definition.parts.values["added_tokens"] if x["content"] in ids]
    listed = {str(x["id"]): {key: x[key] for key in x if key != "id"} for x in added}

    def with_listed(old: _Json) -> _Json:
        key = "added_tokens_decoder"
        return old | {key: listed | old[key]} if isinstance(old.get(key), dict) else old

    if not files.find(TOKENIZER):  # it was made of a vocabulary
        files |= {TOKENIZER: File(Path(TOKENIZER), b"{}")}
    files = _edited(files, TOKENIZER, lambda _: definition.parts.values)
    files = _edited(files, TOKENIZER_CONFIG, with_listed)
    return _edited(files, "added_tokens.json", lambda old: old | ids), ids


def require_tokens(definition: str | None, ids: Mapping[str, int]) -> None:
    """Another tokenizer than the model's own must have the tokens that were added to that."""
    if ids and (missing := sorted(ids.items() - Definition(definition).ids.items())):
        raise OrtgradError(
            f"The tokenizer lacks the new token {quoted(missing[0][0])}, whose id is "
            f"{missing[0][1]}. Leave out tokenizer (--tokenizer), so that the model's own is used."
        )


def with_vocabulary_size(files: Files, size: int) -> Files:
    def resized(old: _Json) -> _Json:
        parts = {
            k: resized(old[k]) for k in ("model", "text_config") if isinstance(old.get(k), dict)
        }
        return old | parts | ({"vocab_size": size} if "vocab_size" in old else {})

    return _edited(_edited(files, CONFIG, resized), GENAI, resized)


def _edited(files: Files, name: str, change: Callable[[_Json], Mapping[str, Any]]) -> Files:
    for copy in (at + name for at in PLACES if at + name in files):
        if (new := change(old := files[copy].parsed())) != old:
            text = json.dumps(new, indent=2, ensure_ascii=False) + "\n"
            files |= {copy: File(files[copy].path, text.encode(errors="backslashreplace"))}
    return files
