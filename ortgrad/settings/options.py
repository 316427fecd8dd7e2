"""Putting the user's options before a model's own settings."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.settings.configs import least
from ortgrad.settings.files import (
    OF_MODEL,
    OF_PREPROCESSOR,
    OF_TOKENIZER,
    PREPROCESSOR,
    PROCESSOR,
    TOKENIZER,
    File,
    cannot_load,
    files_at,
)
from ortgrad.settings.reader import read_files
from ortgrad.settings.record import Settings, TextSettings
from ortgrad.settings.stored import changed, difference
from ortgrad.settings.tokenizer import encoded

_OF_A_TOKENIZER = (
    *("definition", "characters", "upper_case", "special_tokens", "pad_id", "padding_side"),
    *("truncation_side", "chat_templates", "stop_tokens"),
)


def with_options(settings: Settings, options: Mapping[str, Any]) -> Settings:
    """`options` are the fields of `DataOptions`, of which those that are None say nothing."""
    given = {name: x for name, x in options.items() if x is not None}
    if place := given.get("tokenizer"):
        settings = _with_tokenizer(settings, str(place))
    if place := given.get("preprocessor"):
        settings = _with_preprocessor(settings, str(place))
    names = {n: given[n] for n in ("classes", "target", "columns", "feature_names") if n in given}
    image, audio = settings.image.with_options(options), settings.audio.with_options(options)
    return replace(settings, text=_text(settings.text, given), image=image, audio=audio, **names)


def _with_tokenizer(settings: Settings, place: str) -> Settings:
    """The configs that lie with the tokenizer stand in for those that the model lacks."""
    theirs = files_at(place, "tokenizer", TOKENIZER, (*OF_TOKENIZER, *OF_MODEL, *OF_PREPROCESSOR))
    if not theirs.only(*OF_TOKENIZER, *OF_PREPROCESSOR):
        raise cannot_load("tokenizer", place, f"it has no {TOKENIZER}")
    own = settings.files
    files = own.without(*OF_TOKENIZER) | (theirs.only(*OF_TOKENIZER) or own.only(*OF_TOKENIZER))
    if not own.only(*OF_PREPROCESSOR):
        files |= theirs.only(*OF_PREPROCESSOR)
    found = read_files(files | theirs.only(*(name for name in OF_MODEL if not own.find(name))))
    kept = difference(settings, read_files(own))
    if found.text.definition != settings.text.definition or found.text.characters:
        kept = {n: x for n, x in kept.items() if n.removeprefix("text.") not in _OF_A_TOKENIZER}
    elif found.text.chat_templates:
        kept.pop("text.chat_templates", None)
    found = replace(found, outputs=settings.outputs, job=settings.job, files=files)
    return changed(found.with_fitting_classes(), kept)


def _with_preprocessor(settings: Settings, place: str) -> Settings:
    theirs = files_at(place, "preprocessor", PREPROCESSOR, OF_PREPROCESSOR)
    if not theirs:
        raise cannot_load("preprocessor", place, f"it has no {PREPROCESSOR}")
    if Path(place).is_file() and Path(place).name != PROCESSOR:
        theirs = theirs.without(PROCESSOR)  # which would come first
    found = read_files(files := settings.files.without(*OF_PREPROCESSOR) | theirs)
    return replace(settings, image=found.image, audio=found.audio, files=files)


def _text(text: TextSettings, given: Mapping[str, Any]) -> TextSettings:
    changes = {name: given[name] for name in ("max_length", "max_target_length") if name in given}
    if (length := given.get("max_length")) and length > (text.max_positions or length):
        changes["max_positions"] = least(length, text.position_limit)
    if path := given.get("chat_template"):
        changes["chat_templates"] = {"default": _template(Path(path))}
    if stops := given.get("stop_tokens"):
        changes["stop_tokens"] = list(dict.fromkeys([*text.stop_tokens, *_listed(stops)]))
    if "source_prefix" in given:
        changes["source_prefix"] = _listed(given["source_prefix"])
    if "decoder_start" in given:
        start = list(encoded(text.definition, given["decoder_start"], "decoder_start"))
        if not start:
            raise OrtgradError('decoder_start has no token. Give at least one, such as "<pad>".')
        changes |= {"decoder_start": start, "target_prefix": [], "target_problem": None}
        if len(suffix := text.target_suffix or ()) == 2:  # the language comes last, as in mBART
            changes |= {"decoder_start": start[:1], "target_suffix": [suffix[0], start[-1]]}
    return replace(text, **changes)


def _template(path: Path) -> str:
    if not path.is_file():
        raise OrtgradError(
            f"There is no file {quoted(path)}. Give chat_template the path of a Jinja file."
        )
    return File.read(path).text()


def _listed(texts: Any) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)
