"""A tokenizer as Transformers loads it: `tokenizer.json`, with what the files beside it change."""

import json
from collections.abc import Sequence
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.settings.files import TOKENIZER, TOKENIZER_CONFIG, Config, File, Files, require_package

_GENERIC = "pretrained", "tokenizersbackend"  # classes that take tokenizer.json as it is
_WORD_PIECE = "bert", "distilbert", "electra", "mobilebert", "squeezebert", "convbert", "layoutlm"
_BYTE_LEVEL = "gpt2", "whisper", "roberta", "bart", "longformer"
_BERT_TOKENS = {
    f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")
}
_ROBERTA_TOKENS = {"bos_token": "<s>", "cls_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"}
_ROBERTA_TOKENS |= {f"{name}_token": f"<{name}>" for name in ("unk", "pad", "mask")}
_CTC_TOKENS = {"word_delimiter_token": "|", "unk_token": "<unk>", "pad_token": "<pad>"}
# What a class takes for the special tokens that its files do not name.
_USUAL_TOKENS = {
    **dict.fromkeys(_WORD_PIECE, _BERT_TOKENS),
    **dict.fromkeys(("roberta", "bart", "longformer", "xlmroberta"), _ROBERTA_TOKENS),
    **dict.fromkeys(("nllb", "m2m100", "mbart", "mbart50"), _ROBERTA_TOKENS),
    **dict.fromkeys(
        ("gpt2", "whisper"), dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
    ),
}
_BERT_NORMALIZER = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


class Definition:
    """A `tokenizer.json`, which can be looked into and changed without the tokenizers package."""

    def __init__(self, text: str | None, path: Path = Path(TOKENIZER)) -> None:
        self._text, self._is_changed = text, False
        self.parts = Config(File(path, text.encode()).parsed() if text else {}, path)

    @property
    def text(self) -> str | None:
        return json.dumps(self.parts.values) if self._is_changed else self._text

    @cached_property
    def ids(self) -> dict[str, int]:
        model = self.parts.part("model")
        vocabulary = model.get("vocab", dict | list, {})
        try:
            if isinstance(vocabulary, list):  # of pieces with their scores
                vocabulary = {piece: id_ for id_, (piece, _) in enumerate(vocabulary)}
            added = {token["content"]: token["id"] for token in self._added}
            return {token: int(id_) for token, id_ in (vocabulary | added).items()}
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise OrtgradError(
                f"{quoted(model.path)} has a damaged vocabulary. Download it again."
            ) from error

    @property
    def _added(self) -> list[dict[str, Any]]:
        return list(self.parts.get("added_tokens", list[dict], []))  # type: ignore[type-arg]

    def tokens(self, ids: Sequence[int]) -> list[str]:
        """Without those that the vocabulary lacks."""
        found = {id_: token for token, id_ in self.ids.items() if id_ in ids} if ids else {}
        return [found[id_] for id_ in ids if id_ in found]

    def set(self, key: str, value: Any) -> None:
        if self._text and self.parts.values.get(key) != value:
            self.parts.values[key], self._is_changed = value, True

    def update(self, key: str, kind: str, changes: dict[str, Any]) -> None:
        """Change a step of the tokenizer, if it is of that kind."""
        if (step := self.parts.part(key).values).get("type") == kind:
            self.set(key, step | changes)

    def add(self, tokens: Sequence[dict[str, Any]]) -> None:
        """Make each of them one token wherever it stands in a text."""
        added = self._added
        known = {token["content"] for token in added} if self.ids else set()
        for token in tokens:
            if self._text and (content := token["content"]) not in known:
                known.add(content)
                flags = {flag: bool(token.get(flag)) for flag in _FLAGS}
                id_ = self.ids.setdefault(content, len(self.ids))
                added.append({"id": id_, "content": content, **flags})
        if added:
            self.set("added_tokens", added)

    def surround(self, prefix: Sequence[str], suffix: Sequence[str]) -> None:
        """Put these tokens around each text or pair."""

        def template(*texts: str) -> list[Any]:
            pieces = [("SpecialToken", x) for x in prefix] + [("Sequence", x) for x in texts]
            pieces += [("SpecialToken", x) for x in suffix]
            return [{kind: {"id": name, "type_id": 0}} for kind, name in pieces]

        special = {x: {"id": x, "ids": [self.ids[x]], "tokens": [x]} for x in (*prefix, *suffix)}
        forms = {"single": template("A"), "pair": template("A", "B"), "special_tokens": special}
        self.set("post_processor", {"type": "TemplateProcessing", **forms})

    def lower_case(self) -> None:
        steps = [{"type": "Lowercase"}, *filter(None, [self.parts.values.get("normalizer")])]
        self.set("normalizer", {"type": "Sequence", "normalizers": steps})


class Tokenizer:
    """The files of one tokenizer. Any may be missing.

    Attributes:
        family: The name of its class in Transformers, in lower case and without "Tokenizer".
        characters: The vocabulary of a CTC model, which has no definition.
    """

    def __init__(self, files: Files, model_type: str) -> None:
        self._files = files
        self.config = config = files.config(TOKENIZER_CONFIG)
        name = config.get("tokenizer_class", str, model_type).removesuffix("Fast")
        self.family: str = name.removesuffix("Tokenizer").lower().replace("_", "").replace("-", "")
        named = self._named_tokens()
        self.special_tokens = {name: token["content"] for name, token in named.items()}
        if file := files.find(TOKENIZER):
            self.definition = Definition(file.text(), file.path)
        else:
            self.definition = Definition(self._from_vocabulary())
        self.characters = {} if self.definition.text else self._characters()
        self.ids = self.characters or self.definition.ids
        usual = _CTC_TOKENS if self.characters else _USUAL_TOKENS.get(self.family, {})
        for name, token in usual.items():
            if token in self.ids and name not in config.values:
                self.special_tokens.setdefault(name, token)
        special = [
            named.get(name, {}) | {"content": token, "special": True}
            for name, token in self.special_tokens.items()
        ]
        self.definition.add(
            [*self._added_tokens(), *(x for x in special if x["content"] in self.ids)]
        )
        if self.family not in ("", *_GENERIC):
            self._follow_config()

    def _named_tokens(self) -> dict[str, dict[str, Any]]:
        own, older = self.config.values, self._files.config("special_tokens_map.json").values
        is_complete = "added_tokens_decoder" in own  # Transformers' sign of a newer file
        extra = own.get("extra_special_tokens")
        found = {}
        for values in (extra, *((older, own) if is_complete else (own, older))):
            for name, value in values.items() if isinstance(values, dict) else ():
                token = value if isinstance(value, dict) else {"content": value}
                if name.endswith("_token") and isinstance(token.get("content"), str):
                    found[name] = token
        return found

    def _added_tokens(self) -> list[dict[str, Any]]:
        listed = self.config.get("added_tokens_decoder", dict[str, dict])  # type: ignore[type-arg]
        if listed is None:
            older = self._files.find("added_tokens.json")
            ids = older.parsed(dict[str, int]) if older else {}
            return [
                {"content": token, "normalized": True} for token in sorted(ids, key=ids.__getitem__)
            ]
        if not all(
            id_.isdecimal() and isinstance(x.get("content"), str) for id_, x in listed.items()
        ):
            raise self.config.wrong("added_tokens_decoder")
        return [listed[id_] for id_ in sorted(listed, key=lambda id_: (len(id_), id_))]

    def _follow_config(self) -> None:
        config, update = self.config, self.definition.update
        stated = {
            key: config.get(x, bool) for x, key in _BERT_NORMALIZER.items() if x in config.values
        }
        stated = {key: x for key, x in stated.items() if x is not None or key == "strip_accents"}
        update("normalizer", "BertNormalizer", stated)
        if (space := config.get("add_prefix_space", bool)) is not None:
            update("pre_tokenizer", "ByteLevel", {"add_prefix_space": space})
            update("post_processor", "RobertaProcessing", {"add_prefix_space": space})
        if space is False and self.family == "llama":
            update("pre_tokenizer", "Metaspace", {"prepend_scheme": "never"})

    def _from_vocabulary(self) -> str | None:
        """Folders from before `tokenizer.json` have only a vocabulary."""
        find, tokens = self._files.find, _USUAL_TOKENS.get(self.family, {}) | self.special_tokens
        words, pieces, merges = find("vocab.txt"), find("vocab.json"), find("merges.txt")
        file = words if self.family in _WORD_PIECE else merges and pieces
        if not (file and self.family in _WORD_PIECE + _BYTE_LEVEL and find_spec("tokenizers")):
            return None
        import tokenizers

        try:
            if not merges or file is words:
                lines = file.text().removesuffix("\n").split("\n")
                own = {name: tokens[name] for name in _BERT_TOKENS}
                ids = {word: id_ for id_, word in enumerate(lines)}
                return str(tokenizers.BertWordPieceTokenizer(ids, **own).to_str())
            lines = merges.text().split("\n")
            pairs = [tuple(x.split(" ")) for x in lines if x and not x.startswith("#version")]
            made = tokenizers.ByteLevelBPETokenizer(ids := file.parsed(), pairs)
            if "cls_token" in tokens:
                sep, cls = (
                    (tokens[name], ids[tokens[name]]) for name in ("sep_token", "cls_token")
                )
                made.post_processor = tokenizers.processors.RobertaProcessing(sep, cls, True, False)
            return str(made.to_str())
        except Exception as error:  # the library raises nothing narrower
            raise OrtgradError(
                f"Cannot make a tokenizer of {quoted(file.path)}: "
                f"{quoted(error)}. Put the model's tokenizer.json beside it."
            ) from error

    def _characters(self) -> dict[str, int]:
        if not self._files.find("vocab.json") or self._files.only("merges.txt", "*.spm", "*.model"):
            return {}
        vocabulary = self._files.config("vocab.json")
        if language := self.config.get("target_lang", str):  # MMS has a vocabulary for each
            vocabulary = vocabulary.part(language)
        return {token: id_ for token, id_ in vocabulary.values.items() if isinstance(id_, int)}


@lru_cache(maxsize=4)
def encoded(definition: str | None, text: str, option: str) -> tuple[int, ...]:
    """The tokens of an option's text, with none put around them."""
    if definition is None:
        raise OrtgradError(f"{option} needs a tokenizer, and the model has none. Give tokenizer.")
    require_package("tokenizers")
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
        return tuple(tokenizer.encode(text, add_special_tokens=False).ids)
    except Exception as error:  # the library raises nothing narrower
        raise OrtgradError(
            f"The tokenizer fails on {option}: {quoted(error)}. Use the model's own tokenizer."
        ) from error
