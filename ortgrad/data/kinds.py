"""Choosing the parts of an example, by the records' keys and by what the model takes."""

import os
from collections.abc import Mapping
from typing import Any

from gradient_builders.errors import OrtgradError
from ortgrad.data.labels import Label, label_keys
from ortgrad.data.part import Part, Request
from ortgrad.data.reading import require
from ortgrad.data.sources.records import Records
from ortgrad.data.text.causal import causal_part
from ortgrad.data.text.keys import instruction_keys, text_keys
from ortgrad.data.text.negatives import ListedNegatives
from ortgrad.data.text.preferences import Preferences, has_preferences
from ortgrad.data.text.target_text import DECODER_INPUTS, DecoderText, Transcript, wants_text
from ortgrad.data.text.texts import Partners, Texts
from ortgrad.data.text.words import Words, words_key
from ortgrad.graph.names import listing

AUDIO_SUFFIXES = tuple(".wav .flac .mp3 .ogg .oga .opus .aif .aiff .sph .m4a".split())
IMAGE_SUFFIXES = tuple(
    ".jpg .jpeg .png .bmp .gif .webp .tif .tiff .ppm .pgm .avif .heic .jp2 .tga .qoi".split()
)
_FILES = "file_name file path filepath".split()
_AUDIO = ["audio", "audio_filepath", "audio_path", "wav", *_FILES]
_IMAGES = ["image", "img", "image_path", "pixel_values", *_FILES]
_TRANSCRIPTS = "text sentence transcription transcript target".split()
_OF_SUPERVISION = "completion messages text input_ids".split()
_SOURCES = "source input src document article prompt question".split()
_TARGETS = "target output tgt summary highlights completion answer response translation".split()


def takes_tokens(request: Request) -> bool:
    """Whether an input is named for token ids, or the only one could hold them."""
    if len(inputs := request.inputs) == 1 and inputs[0].is_integer:
        return len(inputs[0].shape or (0, 0)) == 2
    return any(field.name == "input_ids" for field in inputs)


def parts_for(records: Records, request: Request, *, is_table: bool) -> list[Part] | None:
    """None where the records hold the model's inputs themselves, as numbers."""
    options, inputs = request.options, request.inputs
    if request.part:
        return [request.part(records, request)]
    if options.preferences and not records.mentions(*(field.name for field in inputs)):
        return [Preferences(records, request)]
    if options.causal_lm:
        is_chosen = options.columns or options.targets or records.key(_OF_SUPERVISION)
        if request.target and has_preferences(records) and not is_chosen:
            has_prompt = records.mentions("prompt")
            remedy = 'target="chosen" (--target' if has_prompt else 'columns=["chosen"] (--column'
            raise OrtgradError(
                'This is preference data. Train on it with the loss "dpo" (--loss dpo), or on its '
                f"chosen answers alone with {remedy} chosen)."
            )
        return [causal_part(records, request)]
    if key := _media_key(records, request, _AUDIO, AUDIO_SUFFIXES):
        return _speech(records, key, request)
    if key := _media_key(records, request, _IMAGES, IMAGE_SUFFIXES):
        return _images(records, key, request)
    are_ready = all(not isinstance(records.example(f.name), str | None) for f in inputs)
    if inputs and (not takes_tokens(request) or (are_ready and not options.columns)):
        return None
    has_tokenizer = request.settings.text.definition or any(f.name == "input_ids" for f in inputs)
    if inputs and is_table and not has_tokenizer:  # all cells of a CSV file are text
        return None
    if key := words_key(records, options):
        return [Words(records, key, request)]
    if not inputs:
        return _label(records, request)
    key = records.key(options.targets or _TARGETS)
    is_text = isinstance(records.example(key or ""), str)
    if _has_decoder(request) or (is_text and wants_text(request.fields)):
        return _translation(records, key or "target", request)
    return _texts(records, request)


def _media_key(
    records: Records, request: Request, names: list[str], suffixes: tuple[str, ...]
) -> str | None:
    """The key of a path with such a suffix. Under the first `names`, anything but text counts."""
    for name in () if takes_tokens(request) else request.options.columns or names:
        value = records.example(name)
        path = value.get("path") if isinstance(value, Mapping) else value
        if isinstance(path, str | os.PathLike) and os.fspath(path).lower().endswith(suffixes):
            return records.key([name])
        is_named = name in names[:2] or (request.options.columns and _is_like(names, request))
        if is_named and _is_stored(value):
            return records.key([name])
    return None


def _is_stored(value: Any) -> bool:
    """A path, a file's bytes, Hugging Face's struct of both, or something decoded."""
    return isinstance(value, os.PathLike | bytes | Mapping) or hasattr(value, "getbands")


def _is_like(names: list[str], request: Request) -> bool:
    """Where neither key nor path tells, a model of images is known by its four axes."""
    return (names is _IMAGES) == any(len(field.shape or ()) == 4 for field in request.inputs)


def _has_decoder(request: Request) -> bool:
    return any(field.name in DECODER_INPUTS for field in request.fields)


def _for_encoder(request: Request) -> Request:
    return request._replace(fields=[f for f in request.fields if f.name not in DECODER_INPUTS])


def _label(records: Records, request: Request, rows: int = 1) -> list[Part]:
    return [Label(records, request.target, request, rows)] if request.target else []


def _images(records: Records, key: str, request: Request) -> list[Part]:
    require("PIL", "images")
    from ortgrad.data.media.images import MASK_KEYS, Images, has_pixels

    target = request.target
    label = records.examples.get(records.key(request.options.targets or MASK_KEYS) or "")
    is_image = str(label).lower().endswith(IMAGE_SUFFIXES) or _is_stored(label)
    finds_masks = not request.inputs and is_image
    if not target or has_pixels(target) or finds_masks:
        return [Images(records, key, request)]
    return [*([Images(records, key, request)] if request.inputs else []), *_label(records, request)]


def _speech(records: Records, key: str, request: Request) -> list[Part]:
    named = request.options.targets
    text = records.key(named or _TRANSCRIPTS) or [*named, "text"][0]
    labels: list[Part]
    if _has_decoder(request):
        labels = [DecoderText(text, request)]
    elif request.target and wants_text(request.fields):
        labels = [Transcript(text, request.target, request)]
    else:
        labels = _label(records, request)
    if not (inputs := _for_encoder(request).inputs):
        return labels
    require("soundfile", "audio")
    require("soxr", "audio")
    from ortgrad.data.media.sound import Recordings

    may_cut = not wants_text(request.fields)
    return [Recordings(records, key, inputs, request, may_cut=may_cut), *labels]


def _translation(records: Records, key: str, request: Request) -> list[Part]:
    source = request.options.columns or instruction_keys(records)
    source = source or [*filter(None, [records.key(_SOURCES)])] or text_keys(records, [key])[:1]
    return [Texts([source], _for_encoder(request)), DecoderText(key, request)]


def _texts(records: Records, request: Request) -> list[Part]:
    options, target = request.options, request.target
    wanted, is_split = options.rows_per_example, bool(options.split_pairs)
    count = max(wanted, 1 + (is_split and bool(target)))
    keys = options.columns or text_keys(
        records, label_keys(records, request), count, negatives=is_split
    )
    if wanted > 1 and not target and any(isinstance(records.example(k), list) for k in keys[2:]):
        return [ListedNegatives(keys, request)]
    texts = Texts([[key] for key in keys], request, split=is_split)
    takes_more = any(field.counts_rows for field in request.fields)
    if wanted > 1 and texts.rows != wanted and not (takes_more and texts.rows > wanted):
        raise OrtgradError(
            f"The loss takes {wanted} texts for each example, and a line gives {texts.rows}, "
            f"from {listing(keys)}. Name the texts with columns, or change the loss's texts."
        )
    if target and wanted == 1 and texts.rows > 1:
        return [texts, Partners(records, target, request, texts.rows)]
    return [texts, *_label(records, request, texts.rows)]
