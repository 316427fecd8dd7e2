"""What the files beside `tokenizer.json` say: the chat template and the special tokens."""

from functools import partial
from typing import Any

from ortgrad.data.model_files import file_beside, settings_beside
from ortgrad.data.sources.decoding import read_text


class TokenizerFolder:
    """As transformers, Optimum or onnxruntime-genai write it. Any file may be missing."""

    def __init__(self, tokenizer: str | None) -> None:
        self._json = partial(settings_beside, tokenizer)
        self._file = partial(file_beside, tokenizer)
        self._config = self._json("tokenizer_config.json")

    def special_tokens(self, tokenizer: Any) -> dict[str, str]:
        """The text of each, by names such as "eos_token"."""
        older = self._json("special_tokens_map.json")
        is_complete = "added_tokens_decoder" in self._config  # transformers' sign of a newer file
        found = {}
        for settings in (older, self._config) if is_complete else (self._config, older):
            for name, value in settings.items():
                text = value.get("content") if isinstance(value, dict) else value
                if name.endswith("_token") and isinstance(text, str):
                    found[name] = text
        genai: Any = self._json("genai_config.json").get("model")
        for ids in (genai, self._json("generation_config.json"), self._json("config.json")):
            for name in ("bos_token", "eos_token") if isinstance(ids, dict) else ():
                match ids.get(f"{name}_id"):
                    case int(id_) | [int(id_), *_] if 0 <= id_ < tokenizer.get_vocab_size():
                        found.setdefault(name, tokenizer.id_to_token(id_))
        return found

    def chat_templates(self) -> dict[str, str]:
        """By name. Empty unless one is the "default"."""
        found: dict[Any, Any] = {}
        settings = self._json("chat_template.json") | self._config
        match settings.get("chat_template"):
            case str(source):
                found["default"] = source
            case list(named):
                found = {x.get("name"): x.get("template") for x in named if isinstance(x, dict)}
        files = {
            "default": self._file("chat_template.jinja"),
            "tool_use": self._file("additional_chat_templates/tool_use.jinja"),
        }
        found |= {name: read_text(path) for name, path in files.items() if path}
        return found if "default" in found else {}
