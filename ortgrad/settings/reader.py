"""Reading a model's settings from its files and its metadata, and putting the user's first."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.settings.audio import AudioSettings
from ortgrad.settings.image import ImageSettings
from ortgrad.settings.record import Settings, TextSettings


def read_settings(folder: Path | None, metadata: Mapping[str, str]) -> Settings:
    return Settings() if folder is None else _read(folder)


def with_options(settings: Settings, options: Mapping[str, Any]) -> Settings:
    """`options` are the fields of `DataOptions`, of which those that are None say nothing."""
    given = {name: x for name, x in options.items() if x is not None}
    if place := given.get("tokenizer"):
        path = Path(place)
        if not path.exists():
            raise OrtgradError(f"Cannot load the tokenizer {quoted(place)}.")
        other = _read(path if path.is_dir() else path.parent)
        settings = replace(other, classes=settings.classes or other.classes)
    if place := given.get("preprocessor"):
        other = _read(Path(place))
        settings = replace(settings, image=other.image, audio=other.audio)
    text = replace(
        settings.text, **{n: given[n] for n in ("max_length", "max_target_length") if n in given}
    )
    if path := given.get("chat_template"):
        text = replace(text, chat_templates={"default": Path(path).read_text("utf-8-sig")})
    if prefix := given.get("source_prefix"):
        text = replace(text, source_prefix=[prefix] if isinstance(prefix, str) else prefix)
    names = {n: given[n] for n in ("classes", "target", "columns", "feature_names") if n in given}
    image, audio = settings.image.with_options(options), settings.audio.with_options(options)
    return replace(settings, text=text, image=image, audio=audio, **names)


def _read(folder: Path) -> Settings:
    def source(name: str) -> str | None:
        return (folder / name).read_text("utf-8-sig") if (folder / name).is_file() else None

    def parsed(name: str) -> dict[str, Any]:
        return dict(json.loads(source(name) or "{}"))

    config, own, definition = (
        parsed("config.json"),
        parsed("tokenizer_config.json"),
        source("tokenizer.json"),
    )
    special = {k: x for k, x in own.items() if k.endswith("_token") and isinstance(x, str)}
    added = {x["id"]: x["content"] for x in parsed("tokenizer.json").get("added_tokens", [])}
    ids = parsed("generation_config.json").get("eos_token_id", [])
    stops = [
        *filter(
            None,
            [special.get("eos_token"), *map(added.get, [ids] if isinstance(ids, int) else ids)],
        )
    ]
    template = source("chat_template.jinja") or own.get("chat_template")
    start = config.get("decoder_start_token_id")
    text = TextSettings(
        definition,
        {} if definition else parsed("vocab.json"),
        special,
        config.get("pad_token_id"),
        max_positions=config.get("max_position_embeddings"),
        max_target_positions=config.get("max_target_positions"),
        chat_templates={"default": template} if isinstance(template, str) else {},
        stop_tokens=stops,
        decoder_start=[] if start is None else [start],
    )
    processor = parsed("processor_config.json")
    older = parsed("preprocessor_config.json")
    return Settings(
        classes=list(config.get("id2label", {}).values()) or None,
        text=text,
        image=ImageSettings.of(processor.get("image_processor", older)),
        audio=AudioSettings.of(processor.get("feature_extractor", older)),
    )
