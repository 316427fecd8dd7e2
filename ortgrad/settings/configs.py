"""What a model's `config.json` and the files for generation say of it."""

import re
from typing import Any

from ortgrad.settings.files import CONFIG, GENAI, GENERATION, Config, Files
from ortgrad.settings.record import Job

# These count positions from after their padding token's id, so their table has unused rows.
_OFFSET_POSITIONS = re.compile(
    r".*roberta.*|camembert|data2vec-text|ibert|layoutlmv3|lilt|longformer|luke|markuplm|xmod"
)
_RELATIVE_POSITIONS = re.compile(r"(u?m|long)?t5|xlnet")
_POSITIONS = "max_position_embeddings", "n_positions", "max_seq_len"
LOSS_OF_PROBLEM = {"regression": "mse", "multi_label_classification": "bce_with_logits"}


class Configs:
    """Transformers' and onnxruntime-genai's descriptions of a model. Any may be empty."""

    def __init__(self, files: Files) -> None:
        self.model = model = files.config(CONFIG)
        self.generation = files.config(GENERATION)
        self.genai = files.config(GENAI).part("model")
        self.type: str = model.get("model_type", str, "")
        # A model of several parts describes the one for text apart.
        parts = (model.part(key) for key in ("text_config", "decoder") if _is_part(model, key))
        self._text = next(parts, model)
        self._source = model.part("encoder") if _is_part(model, "encoder") else self._text
        self.has_decoder: bool = model.get("is_encoder_decoder", bool, False)

    def is_a(self, *endings: str) -> bool:
        return any(x.endswith(endings) for x in self.model.get("architectures", list[str], ()))

    def token_ids(self, name: str) -> list[int]:
        """All that any file gives for a name such as "eos_token", the first to be heeded first."""
        configs = self.genai, self.generation, self.model, self._text
        return [id_ for config in configs for id_ in ids_in(config, f"{name}_id")]

    @property
    def pad_id(self) -> int | None:
        """The model's own. Generation may pad with another token."""
        found = (x for config in (self.model, self._text) for x in ids_in(config, "pad_token_id"))
        return next(found, None)

    @property
    def reads_last_token(self) -> bool:
        """A decoder's classifier does, and takes it for the last one that is not `pad_id`."""
        keys = self._text.values
        is_decoder = "use_cache" in keys and "type_vocab_size" not in keys and not self.has_decoder
        return is_decoder and self.is_a("ForSequenceClassification")

    @property
    def ties_embeddings(self) -> bool | None:
        """None if the config does not say, or if its parts disagree."""
        parts = self.model.values, *(x for x in self.model.values.values() if isinstance(x, dict))
        said = {x for part in parts if isinstance(x := part.get("tie_word_embeddings"), bool)}
        return said.pop() if len(said) == 1 else None

    @property
    def positions(self) -> int | None:
        return least(_positions(self._source), self.genai.get("context_length", int))

    @property
    def target_positions(self) -> int | None:
        own: int | None = self._text.get("max_target_positions", int)
        return least(own) or (_positions(self._text) if self.has_decoder else None)

    @property
    def labels(self) -> list[str]:
        """With Transformers' placeholders."""
        names = self.model.get("id2label", dict[str, str | int], {})
        if names.keys() != {*map(str, range(len(names)))}:
            return []  # DETR's, for one, leave out numbers
        return [str(names[str(number)]) for number in range(len(names))]

    @property
    def classes(self) -> list[str] | None:
        labels = self.labels
        if len(labels) < 2 or labels == placeholders(len(labels)) or self._problem == "regression":
            return None
        return labels

    @property
    def _problem(self) -> str:
        return str(self.model.get("problem_type", str, ""))

    def job(self, *, is_cross_encoder: bool) -> Job:
        if self.genai.values or self.is_a("ForCausalLM", "LMHeadModel"):
            return Job() if "encoder" in self.genai.values else Job("causal_lm")
        if self.is_a("ForCTC"):
            return Job("ctc", {"blank": self.pad_id or 0})
        if self.is_a("ForSemanticSegmentation"):
            ignored = self.model.get("semantic_loss_ignore_index", int)
            return Job() if ignored is None else Job("cross_entropy", {"ignore_index": ignored})
        count = len(self.labels) or self.model.get("num_labels", int)
        if count == 1 and is_cross_encoder:
            return Job("bce_with_logits")
        if count == 1 and not self._problem and self.is_a("Classification"):
            return Job("mse")
        return Job(LOSS_OF_PROBLEM.get(self._problem))


def ids_in(config: Config, key: str) -> list[int]:
    found = config.get(key, int | list[int], [])
    return [id_ for id_ in ([found] if isinstance(found, int) else found) if id_ >= 0]


def placeholders(count: int) -> list[str]:
    return [f"LABEL_{number}" for number in range(count)]


def least(*limits: Any) -> int | None:
    """Of those that are limits. Files say that there is none by -1, or by a huge number."""
    return min((int(x) for x in limits if x is not None and 0 < x < 1e9), default=None)


def _is_part(config: Config, key: str) -> bool:
    return isinstance(config.values.get(key), dict)


def _positions(config: Config) -> int | None:
    kind = config.get("model_type", str, "")
    if _RELATIVE_POSITIONS.fullmatch(kind) or config.get("position_biased_input", bool) is False:
        return None
    rows = least(*(config.get(key, float) for key in _POSITIONS))
    if rows and (kind == "mpnet" or _OFFSET_POSITIONS.fullmatch(kind)):
        return rows - 1 - (1 if kind == "mpnet" else int(config.get("pad_token_id", int, 1)))
    return rows
