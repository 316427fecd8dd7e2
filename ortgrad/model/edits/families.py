"""What Transformers calls the layers and norms that onnxruntime-genai's builder has renamed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

_IN_ALL = {
    r"layers\.\d+\.final_norm_layernorm": "norm",
    r"attn\.([qk])_norm\.layernorm": r"self_attn.\1_norm",
}
_NORM = re.compile(r"(?<!v_norm\.)layernorm\.(weight|bias)$")


@dataclass(frozen=True)
class Family:
    """How the builder departs from one kind of model in Transformers.

    Attributes:
        names: For each pattern of a name's end, the module's. Layers that get the same name are
            the pieces of one module, which the builder has split.
        prefix: Where the decoder lies in a model that has a vision tower too.
        norm_offset: What the builder adds to a norm's weight. None if PyTorch's norms have none.
        keys_as_values: Whether a layer may have no `v_proj`, for which the builder copies `k_proj`.
        bare_router: Whether the routers hold a parameter, and no `Linear`.
    """

    names: Mapping[str, str] = field(default_factory=dict)
    prefix: str = "model."
    norm_offset: int | None = 0
    keys_as_values: bool = False
    bare_router: bool = True

    def module(self, path: str) -> str:
        for pattern, name in {**_IN_ALL, **self.names}.items():
            path = re.sub(rf"(?<=\.){pattern}$", name, path)
        return re.sub(r"^model\.", self.prefix, path)

    def norm(self, weight: str) -> tuple[str, int] | None:
        """PyTorch's name for a norm's weight or bias, and what the builder has added to it."""
        if self.norm_offset is None or not _NORM.search(weight):
            return None
        path, _, kind = weight.rpartition(".")
        return f"{self.module(path)}.{kind}", self.norm_offset * (kind == "weight")


_MULTIMODAL = "model.language_model."
_FINAL_NORM = "(?<=^model\\.)norm"
_LFM2 = Family(
    {
        r"mlp\.gate_proj": "feed_forward.w1",
        r"mlp\.down_proj": "feed_forward.w2",
        r"mlp\.up_proj": "feed_forward.w3",
        r"moe\.router": "feed_forward.gate",
        "o_proj": "out_proj",
        "([qk])_norm": r"\1_layernorm",
        "(operator|ffn)_layernorm": r"\1_norm",
        _FINAL_NORM: "embedding_norm",
    }
)
_LINEAR_ATTENTION = {r"linear_attn\.(qkv|z|a|b)_proj": r"linear_attn.in_proj_\1"}
_SHARED_EXPERT = {
    r"mlp\.(\w+_proj)": r"mlp.shared_expert.\1",
    "shared_expert_gate": "mlp.shared_expert_gate",
    r"moe\.router": "mlp.gate",
}

FAMILIES: dict[str, Family] = {
    **dict.fromkeys(
        ["llama", "mistral", "qwen2", "qwen3", "granite", "smollm3", "ernie4_5"], Family()
    ),
    **dict.fromkeys(["gemma", "gemma2", "gemma3_text", "nemotron"], Family(norm_offset=1)),
    **dict.fromkeys(
        ["qwen2_5_vl_text", "qwen3_vl_text", "mistral3_text"], Family(prefix=_MULTIMODAL)
    ),
    "gemma3_vl_text": Family(prefix=_MULTIMODAL, norm_offset=1),
    "gemma4_text": Family(
        {r"moe\.router": "router.proj"}, _MULTIMODAL, keys_as_values=True, bare_router=False
    ),
    "gptoss": Family({r"moe\.router": "mlp.router"}),
    "granitemoehybrid": Family(
        {
            r"mlp\.(gate|up|gate_up)_proj": "shared_mlp.input_linear",
            r"mlp\.down_proj": "shared_mlp.output_linear",
        }
    ),
    "hunyuandensev1": Family({"q_norm": "query_layernorm", "k_norm": "key_layernorm"}),
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "lfm2_vl_text": replace(_LFM2, prefix=_MULTIMODAL),
    "olmo": Family(norm_offset=None),
    "phi": Family({"o_proj": "dense", _FINAL_NORM: "final_layernorm"}),
    "phi3": Family({"[qkv]_proj": "qkv_proj", "(gate|up)_proj": "gate_up_proj"}),
    "qwen3_5_text": Family(_LINEAR_ATTENTION, _MULTIMODAL, norm_offset=1),
    "qwen3_5_moe_text": Family(_LINEAR_ATTENTION | _SHARED_EXPERT, _MULTIMODAL, norm_offset=1),
}
"""By the `type` in a folder's `genai_config.json`."""
