"""Choosing what the objects of a JSON Lines file are read as, by their keys and by the model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ortgrad.data.dataset import Rows
from ortgrad.data.fields import Array, Field
from ortgrad.data.labels import single_target
from ortgrad.data.options import DataOptions
from ortgrad.data.reading import require
from ortgrad.data.sources.decoding import read_text
from ortgrad.data.sources.records import Records, parse
from ortgrad.data.text.keys import with_text_keys
from ortgrad.data.text.target_text import DECODER_INPUTS, for_alignment, for_decoder, wants_text
from ortgrad.data.text.texts import TokenInputs, read_labels, read_texts
from ortgrad.data.text.words import read_words, words_key
from ortgrad.guard import protect

_AUDIO = "audio audio_filepath audio_path file_name file path wav".split()
_AUDIO_SUFFIXES = tuple(".wav .flac .mp3 .ogg .oga .opus .aif .aiff .sph .m4a".split())
_TRANSCRIPTS = "text sentence transcription transcript target".split()
_SOURCES = "source input src document article prompt question".split()
_TARGETS = "target output tgt summary highlights completion answer translation".split()


def read_json_lines(path: Path, fields: Sequence[Field], options: DataOptions) -> Rows:
    records = Records(path, parse(read_text(path, options.encoding), path))
    key = records.key(options.columns or _AUDIO)
    if key and str(records.examples[key]).lower().endswith(_AUDIO_SUFFIXES):
        paths = [path.parent / name for name in records.texts(key)]
        return _read_audio(records, paths, fields, options)
    if key := words_key(records, options):
        return read_words(records, key, fields, options)
    key = records.key(options.targets or _TARGETS)
    if key and wants_text(fields) and isinstance(records.examples[key], str):
        return _read_sources_and_targets(records, key, fields, options)
    return read_texts(records, fields, options)


def _read_audio(
    records: Records, paths: list[Path], fields: Sequence[Field], options: DataOptions
) -> Rows:
    inputs, target = _encoder_inputs(fields), single_target(fields, "Audio")
    key = records.key(options.targets or _TRANSCRIPTS) or [*options.targets, "text"][0]
    if any(field.name in DECODER_INPUTS for field in fields):
        labels = for_decoder(records, key, fields, options)
    elif target and wants_text(fields) and (records.has(key) or not target.optional):
        labels = for_alignment(records, key, target, options)
    else:
        labels = read_labels(records, target, options)
    if not inputs:
        return labels
    require("soundfile", "audio")
    from ortgrad.data.media.sound import Sound

    protect(*paths)
    sound = Sound(inputs, options)
    sound.survey(paths, may_cut=not wants_text(fields))
    rows = _joined(records, lambda indices: sound.batch([paths[i] for i in indices]), labels)
    return replace(rows, in_memory=False)


def _read_sources_and_targets(
    records: Records, key: str, fields: Sequence[Field], options: DataOptions
) -> Rows:
    named = options.columns or records.key(_SOURCES)
    [source, *_] = (
        with_text_keys(records, replace(options, columns=named, target=key)).columns or ()
    )
    texts = [((options.source_prefix or "") + text,) for text in records.texts(source)]
    inputs = TokenInputs(_encoder_inputs(fields), options, texts, records.locate)
    return _joined(records, inputs.take, for_decoder(records, key, fields, options))


def _encoder_inputs(fields: Sequence[Field]) -> list[Field]:
    return [f for f in fields if not (f.target or f.optional or f.name in DECODER_INPUTS)]


def _joined(records: Records, inputs: Callable[[Array], dict[str, Array]], labels: Rows) -> Rows:
    def take(indices: Array) -> dict[str, Array]:
        return inputs(indices) | labels.take(indices)

    return Rows(take, np.arange(len(records)), labels.options, in_memory=True)
