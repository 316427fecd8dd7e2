"""Reading a model's settings from the files that are published with it. See docs/settings.md."""

from dataclasses import replace
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any, Literal

from ortgrad.settings.audio import AudioSettings
from ortgrad.settings.configs import Configs, least
from ortgrad.settings.files import OF_TEMPLATES, PREPROCESSOR, PROCESSOR, Config, Files
from ortgrad.settings.image import ImageSettings
from ortgrad.settings.languages import decoder_settings
from ortgrad.settings.record import Job, Settings, TextSettings
from ortgrad.settings.sentences import Sentences
from ortgrad.settings.tokenizer import Tokenizer

# Where a processor's config holds that of each kind of input. It comes before the preprocessor's.
PROCESSOR_PARTS = {"image": ("image_processor",), "audio": ("feature_extractor", "audio_processor")}
_PADS_LEFT = "llama", "codellama", "gemma", "cohere", "xlnet"
_Side = Literal["left", "right"]


@lru_cache(maxsize=4)
def read_files(files: Files) -> Settings:
    configs, sentences = Configs(files), Sentences(files)
    embedding = sentences.embedding()
    job = configs.job(is_cross_encoder=sentences.is_cross_encoder)
    return Settings(
        classes=configs.classes,
        text=_text(files, configs, sentences),
        image=ImageSettings.of(_preprocessor(files, "image"), configs.model.values),
        audio=AudioSettings.of(_preprocessor(files, "audio"), configs.model.values),
        **embedding,
        job=Job("multiple_negatives") if embedding else job,
        files=files,
    )


def _preprocessor(files: Files, kind: str) -> dict[str, Any]:
    parts = map(files.config(PROCESSOR).part, PROCESSOR_PARTS[kind])
    return next((x.values for x in parts if x.values), None) or files.config(PREPROCESSOR).values


def _text(files: Files, configs: Configs, sentences: Sentences) -> TextSettings:
    tokenizer = Tokenizer(files, configs.type)
    config, definition = tokenizer.config, tokenizer.definition
    special = tokenizer.special_tokens
    for name in ("bos_token", "eos_token"):
        for token in definition.tokens(configs.token_ids(name))[:1]:
            special.setdefault(name, token)
    stops = [special.get("eos_token"), *definition.tokens(configs.token_ids("eos_token"))]
    # The call that came before a tokenizer was saved has left its lengths in the file.
    padding, truncation = definition.parts.part("padding"), definition.parts.part("truncation")
    definition.set("padding", None)
    definition.set("truncation", None)
    decoder = decoder_settings(tokenizer, configs)
    if sentences.encoder.get("do_lower_case", bool):
        definition.lower_case()
    usual = sentences.encoder.get("max_seq_length", float) or config.get("model_max_length", float)
    prefix = configs.model.get("prefix", str) if configs.has_decoder else None
    text = TextSettings(
        definition=definition.text,
        characters=tokenizer.characters,
        special_tokens=special,
        pad_id=_pad_id(tokenizer, padding, configs),
        padding_side=_side(config, "padding_side", padding, tokenizer.family in _PADS_LEFT),
        truncation_side=_side(config, "truncation_side", truncation, is_left=False),
        max_positions=least(configs.positions, usual),
        position_limit=configs.positions,
        max_target_positions=configs.target_positions,
        chat_templates=_chat_templates(files, config),
        stop_tokens=list(dict.fromkeys(filter(None, stops))) if definition.ids else (),
        source_prefix=[prefix] if prefix else (),
        prompts=sentences.prompts,
        **decoder,
    )
    is_upper = tokenizer.characters and config.get("do_lower_case", bool)  # Wav2Vec2's meaning
    return replace(text, upper_case=True) if is_upper else text


def _pad_id(tokenizer: Tokenizer, padding: Config, configs: Configs) -> int | None:
    ids = tokenizer.ids
    choices = (
        configs.pad_id if configs.reads_last_token else None,
        ids.get(tokenizer.special_tokens.get("pad_token", "")),
        padding.get("pad_id", int),
        configs.pad_id,
        *map(ids.get, ("[PAD]", "<pad>")),
        *configs.token_ids("pad_token"),
    )
    return next((id_ for id_ in choices if id_ is not None), None)


def _side(config: Config, key: str, saved: Config, is_left: bool) -> str:
    usual = saved.get("direction", str, "left" if is_left else "right").lower()
    return str(config.get(key, _Side, usual))


def _chat_templates(files: Files, config: Config) -> dict[str, str]:
    sources = files.only(*(pattern for pattern in OF_TEMPLATES if pattern.endswith(".jinja")))
    found = {}
    for holder in (files.config(PROCESSOR), files.config("chat_template.json"), config):
        match holder.get("chat_template", str | list[dict[str, str]] | dict[str, str]):
            case str(source):
                found = {"default": source}
            case list(named):
                found = {x.get("name", ""): x.get("template", "") for x in named}
            case dict(named):
                found = named
    for name in sorted(sources, key=len, reverse=True):  # so that those in onnx/ give way
        stem = PurePosixPath(name).stem
        found["default" if stem == "chat_template" else stem] = sources[name].text()
    return found if found.get("default") else {}
