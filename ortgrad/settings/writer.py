"""Writing settings into a model's own files. A file that already says the same stays as it is."""

import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from ortgrad.settings.configs import LOSS_OF_PROBLEM, Configs, ids_in, placeholders
from ortgrad.settings.files import (
    CONFIG,
    GENAI,
    GENERATION,
    MODULES,
    OF_TEMPLATES,
    OF_TOKENIZER,
    PLACES,
    PREPROCESSOR,
    PROCESSOR,
    SENTENCE_CONFIG,
    SENTENCE_ENCODER,
    TOKENIZER,
    TOKENIZER_CONFIG,
    File,
    Files,
)
from ortgrad.settings.languages import language_code
from ortgrad.settings.reader import PROCESSOR_PARTS, read_files
from ortgrad.settings.record import Settings
from ortgrad.settings.sentences import DOCUMENT_PROMPTS, POOLINGS, Sentences
from ortgrad.settings.stored import difference
from ortgrad.settings.tokenizer import Definition, Tokenizer

_Json = dict[str, Any]
_PROBLEMS = {loss: problem for problem, loss in LOSS_OF_PROBLEM.items()}
_PROBLEMS |= dict.fromkeys(("l1", "huber"), "regression")
_PROBLEMS |= {"cross_entropy": "single_label_classification"}


def rewritten(settings: Settings, original: Files) -> Files:
    """`settings.files`, changed to say as much of `settings` as such files can.

    `original` are the files that the model came with.
    """
    writer = _Writer(settings)
    writer.tokenizer(original)  # first, since the others look up tokens
    for write in (writer.templates, writer.stop_tokens, writer.decoder_start, writer.labels):
        write()
    for write in (writer.preprocessing, writer.pooling, writer.prompts, writer.length):
        write()
    return writer.files


class _Writer:
    def __init__(self, settings: Settings) -> None:
        self.files, self._settings, self._text = settings.files, settings, settings.text
        self._said = read_files(self.files)
        self._changes = difference(settings, self._said)
        self._configs = Configs(self.files)

    def tokenizer(self, original: Files) -> None:
        text, file = self._text, self.files.find(TOKENIZER)
        is_another = file and file != original.find(TOKENIZER)
        # One that comes from metadata or from an adapter has no files of its own.
        if not self._changes.keys().isdisjoint(["text.definition", "text.characters"]):
            self.files = self.files.without(*OF_TOKENIZER)
            if text.definition:
                self._put(TOKENIZER, text.definition)
            elif text.characters:
                self._put("vocab.json", _json(text.characters))
        elif not is_another or self.files.find(TOKENIZER_CONFIG) or text.target_suffix:
            return
        # Without a config, Transformers would take it for the kind that the model usually has.
        kind = "PreTrainedTokenizerFast" if text.definition else "Wav2Vec2CTCTokenizer"
        config: _Json = {"tokenizer_class": kind, **text.special_tokens}
        config |= {"padding_side": text.padding_side, "truncation_side": text.truncation_side}
        config |= {"model_max_length": text.max_positions} if text.max_positions else {}
        self._update(
            TOKENIZER_CONFIG,
            config | ({"do_lower_case": True} if text.upper_case else {}),
            create=True,
        )
        self._changes = difference(self._settings, read_files(self.files))

    def templates(self) -> None:
        if not (templates := self._changes.get("text.chat_templates")):
            return
        self.files = self.files.without(*OF_TEMPLATES)
        # A name comes from a file, so only a plain one may become a path.
        for name in filter(str.isidentifier, templates):
            stem = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
            self._put(f"{stem}.jinja", templates[name])
        # Older loaders look only in these.
        named = [{"name": name, "template": source} for name, source in templates.items()]
        inline = {"chat_template": named if len(named) > 1 else templates.get("default")}
        self._update(TOKENIZER_CONFIG, inline)
        self._edit(PROCESSOR, lambda old: old | inline if "chat_template" in old else old)

    def stop_tokens(self) -> None:
        """Generation stops only at ids, so the tokenizer's `eos_token` must be among them too."""
        text, configs = self._text, self._configs
        are_new = not self._changes.keys().isdisjoint(["text.stop_tokens", "text.chat_templates"])
        if not (text.stop_tokens and (are_new or text.chat_templates)):
            return
        ids = Definition(text.definition).ids
        stops = [ids[token] for token in text.stop_tokens if token in ids]

        def with_stops(old: _Json) -> _Json:
            own = old.get("eos_token_id", [])
            own = own if isinstance(own, list) else [] if own is None else [own]
            missing = [id_ for id_ in stops if id_ not in own]
            return old | {"eos_token_id": own + missing} if missing else old

        self._edit(GENAI, lambda old: old | {"model": with_stops(old.get("model") or {})})
        self._edit(GENERATION, with_stops)
        is_heeded = not self.files.find(GENERATION)
        if is_heeded and (are_new or ids_in(configs.model, "eos_token_id")):
            self._edit(CONFIG, with_stops)

    def decoder_start(self) -> None:
        text, changes = self._text, self._changes
        if not text.decoder_start or changes.keys().isdisjoint(
            ["text.decoder_start", "text.target_prefix", "text.target_suffix"]
        ):
            return
        start = list(text.decoder_start)
        first: _Json = {"decoder_start_token_id": start[0]}
        self._update(CONFIG, first)
        tokenizer = Tokenizer(self.files, self._configs.type)
        tokens = tokenizer.definition.tokens(start)
        if tokenizer.family == "whisper":
            names = [token.strip("<|>") for token in tokens[1:]]
            tasks = [name for name in names if name in ("transcribe", "translate")]
            languages = [name for name in names if len(name) <= 3]
            own = {"language": next(iter(languages), None), "task": next(iter(tasks), None)}
            self._update(
                TOKENIZER_CONFIG, own | {"predict_timestamps": "notimestamps" not in names}
            )
            self._update(GENERATION, first | own | {"forced_decoder_ids": None})
            return
        forced = {"forced_bos_token_id": start[1] if len(start) > 1 else None}
        self._update(GENERATION, first | forced)
        if "forced_bos_token_id" in self._configs.model.values or not self.files.find(GENERATION):
            self._update(CONFIG, forced)
        if len(suffix := text.target_suffix or ()) == 2:  # the language comes last
            tokens = tokenizer.definition.tokens(suffix)
        if tokens and (language := language_code(tokenizer.family, tokens[-1])):
            self._update(TOKENIZER_CONFIG, {"tgt_lang": language}, create=True)

    def labels(self) -> None:
        classes, head = self._settings.classes, self._settings.outputs.new_head
        count = head or len(self._configs.labels) or len(classes or ())
        if not (head or self._configs.labels or classes or self._configs.is_a("Classification")):
            return
        if head and self._settings.job.loss in ("ctc", "causal_lm"):
            self._update(CONFIG, {"vocab_size": head})
            return
        if head or (self._changes.get("classes") and count > 1):
            # One score for two classes stands for the second.
            names = list(classes or ())[-1:] if count == 1 else list(classes or ())
            names += placeholders(count)[len(names) :]
            labels: _Json = {"id2label": {str(number): x for number, x in enumerate(names)}}
            labels["label2id"] = {name: number for number, name in enumerate(names)}
            sizes = {key: len(names) for key in ("num_labels", "_num_labels")}
            self._edit(
                CONFIG, lambda old: old | labels | {k: x for k, x in sizes.items() if k in old}
            )
        loss, said = self._settings.job.loss, self._said.job.loss
        if head or (loss in _PROBLEMS and loss != (said or "cross_entropy")):
            self._update(CONFIG, {"problem_type": _PROBLEMS.get(loss or "")})

    def preprocessing(self) -> None:
        for kind in PROCESSOR_PARTS.keys() & self._changes.keys():
            own, processor = getattr(self._settings, kind), self.files.config(PROCESSOR)
            written = partial(own.written, model=self._configs.model.values)
            parts = [key for key in PROCESSOR_PARTS[kind] if processor.part(key).values]
            self._update(PROCESSOR, {key: written(processor.values[key]) for key in parts})
            self._edit(PREPROCESSOR, written, create=not parts)

    def pooling(self) -> None:
        pooling, sentences = self._settings.pooling, Sentences(self.files)
        if "pooling" not in self._changes or pooling not in POOLINGS:
            return
        flags = {flag: name == pooling for name, (_, flag) in POOLINGS.items()}

        def with_mode(old: _Json) -> _Json:
            if "pooling_mode" in old:
                return old | {"pooling_mode": POOLINGS[pooling][0]}
            return old | {key: False for key in old if key.startswith("pooling_mode_")} | flags

        width = self._configs.model.get("hidden_size", int) or self._configs.model.get("dim", int)
        if sentences.pooling_file:
            self._edit(sentences.pooling_file, with_mode)
        elif width and not sentences.modules and pooling != "mean":  # which is taken without files
            modules = [
                {"idx": n, "name": str(n), "path": at, "type": f"sentence_transformers.models.{x}"}
                for n, (at, x) in enumerate([("", "Transformer"), ("1_Pooling", "Pooling")])
            ]
            self._put(MODULES, _json(modules))
            self._put("1_Pooling/config.json", _json({"word_embedding_dimension": width} | flags))

    def prompts(self) -> None:
        if (prefixes := self._changes.get("text.source_prefix")) is None:
            return
        if self._configs.has_decoder:
            self._update(CONFIG, {"prefix": prefixes[0] if prefixes else None})
        elif prefixes and (self._settings.pooling or Sentences(self.files).modules):
            old = self.files.config(SENTENCE_CONFIG).get("prompts", dict, {})
            documents = [name for name in DOCUMENT_PROMPTS if name in old] or ["document"]
            prompts = old | {"query": prefixes[0]} | dict.fromkeys(documents, prefixes[-1])
            # A reranker puts its default prompt before the first text of a pair.
            is_default = len({*prefixes}) == 1 or Sentences(self.files).is_cross_encoder
            default = "query" if is_default else None
            changes = {"prompts": prompts, "default_prompt_name": default}
            self._update(SENTENCE_CONFIG, changes, create=True)

    def length(self) -> None:
        """A model that writes text is not held to the length that it was trained on."""
        if not (length := self._text.max_length) or length == self._said.text.max_positions:
            return
        if "max_seq_length" in self.files.config(SENTENCE_ENCODER).values:
            self._update(SENTENCE_ENCODER, {"max_seq_length": length})
        elif (
            self._settings.pooling
            or self._settings.outputs.new_head
            or self._configs.is_a("Classification")
        ):
            self._update(TOKENIZER_CONFIG, {"model_max_length": length})

    def _update(self, name: str, values: Mapping[str, Any], *, create: bool = False) -> None:
        def updated(old: _Json) -> _Json:
            return old | {key: x for key, x in values.items() if x is not None or key in old}

        self._edit(name, updated, create=create)

    def _edit(self, name: str, change: Callable[[_Json], _Json], *, create: bool = False) -> None:
        """Each copy of the file is changed, since a loader may take either."""
        copies = [at + name for at in PLACES if at + name in self.files]
        for copy in copies or [name] * create:
            old = self.files[copy].parsed() if copies else {}
            if json.loads(new := _json(change(deepcopy(old)))) != old:
                self._put(copy, new)

    def _put(self, name: str, text: str) -> None:
        self.files |= {name: File(Path(name), text.encode(errors="backslashreplace"))}


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"
