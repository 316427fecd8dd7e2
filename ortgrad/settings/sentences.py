"""What Sentence Transformers' files say: how a model's tokens become an embedding, and prompts."""

from typing import Any

from gradient_builders.errors import quoted
from ortgrad.settings.files import CONFIG, MODULES, SENTENCE_CONFIG, SENTENCE_ENCODER, Config, Files

# Each of our poolings, as a newer config's `pooling_mode` and as an older one's flag.
POOLINGS = {
    "first": ("cls", "pooling_mode_cls_token"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "max": ("max", "pooling_mode_max_tokens"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
    "mean_sqrt_len": ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    "weighted_mean": ("weightedmean", "pooling_mode_weightedmean_tokens"),
}
DOCUMENT_PROMPTS = "document", "passage", "corpus"


class Sentences:
    """The modules that a Sentence Transformer runs. Other models have none.

    Attributes:
        modules: The name of each one's class, and its folder.
    """

    def __init__(self, files: Files) -> None:
        self._files = files
        self.config, self.encoder = files.config(SENTENCE_CONFIG), files.config(SENTENCE_ENCODER)
        file = files.find(MODULES)
        listed = [Config(x, file.path) for x in file.parsed(list[dict])] if file else []  # type: ignore[type-arg]
        self.modules: list[tuple[str, str]] = [
            (x.get("type", str, "").rpartition(".")[2], x.get("path", str, "")) for x in listed
        ]
        marks = {"sentence_transformers", "sbert_ce_default_activation_function"}
        self.is_cross_encoder = self.config.get("model_type", str) == "CrossEncoder" or (
            not self.modules and not marks.isdisjoint(files.config(CONFIG).values)
        )

    @property
    def pooling_file(self) -> str | None:
        return next((f"{at}/config.json" for kind, at in self.modules if kind == "Pooling"), None)

    @property
    def prompts(self) -> dict[str, str]:
        named = self.config.get("prompts", dict[str, str | None], {})
        document = next(filter(None, map(named.get, DOCUMENT_PROMPTS)), None)
        default = named.get(self.config.get("default_prompt_name", str))
        found = {"query": named.get("query"), "document": document, "default": default}
        return {role: prompt for role, prompt in found.items() if prompt}

    def embedding(self) -> dict[str, Any]:
        """Fields of `Settings`."""
        if self.is_cross_encoder or not self.modules:
            return {}
        kinds = [kind for kind, _ in self.modules]
        found: dict[str, Any] = {"normalize": "Normalize" in kinds}
        config = self._files.config(self.pooling_file or "")
        modes = _modes(config)
        ours = [name for name, spellings in POOLINGS.items() if {*modes} & {*spellings}]
        if len(ours) == len(modes) == 1:
            found["pooling"] = ours[0]
        if others := [x for x in kinds[1:] if x not in ("Pooling", "Normalize", "Dropout")]:
            found["unpoolable"] = f"it has a {quoted(others[0])} module outside the graph"
        elif self.pooling_file and not config.values:
            found["unpoolable"] = (
                f"{quoted(self.pooling_file)}, which says how it pools, is missing"
            )
        elif self.pooling_file and "pooling" not in found:
            found["unpoolable"] = f"it pools by {' and '.join(map(quoted, modes)) or 'no mode'}"
        elif self.prompts and config.get("include_prompt", bool) is False:
            found["unpoolable"] = "its pooling leaves out the prompt's tokens"
        return found


def _modes(config: Config) -> list[str]:
    if (modes := config.get("pooling_mode", str | list[str])) is not None:
        return [modes] if isinstance(modes, str) else list(modes)
    return [x for x in config.values if x.startswith("pooling_mode_") and config.get(x, bool)]
