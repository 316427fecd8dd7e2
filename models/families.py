"""Each family of language models, tiny and random, as onnxruntime-genai's builder writes it.

`source` makes a Transformers folder, `built` one form of it, and `network` the reference.
"""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

VOCABULARY = 1024  # enough for the last layer's kernel
WINDOW = 6
SHORT_CONTEXT = 16  # beyond it, LongRoPE takes its other table
_BLOCK = 32  # of 4-bit weights
_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}


@dataclass(frozen=True)
class Form:
    """The builder's `-p`, `-e` and `--extra_options`."""

    precision: str
    provider: str
    options: str = ""


FORMS = {
    "cpu-fp32": Form("fp32", "cpu"),
    "cpu-int4": Form("int4", "cpu"),
    "cuda-fp16": Form("fp16", "cuda"),
    "webgpu-int4": Form("int4", "webgpu"),
    "cpu-int8": Form("int8", "cpu"),
    "cuda-bf16": Form("bf16", "cuda"),
    "cuda-int4": Form("int4", "cuda"),
    "webgpu-graph": Form("int4", "webgpu", "enable_webgpu_graph=true"),
    "dml-int4": Form("int4", "dml"),
    "trt-rtx-fp16": Form("fp16", "NvTensorRtRtx"),
    "shared-embedding": Form("int4", "cpu", "shared_embeddings=true"),
    "int4-embedding": Form(
        "int4", "cpu", "shared_embeddings=false op_types_to_quantize=MatMul/Gather"
    ),
    "qdq": Form("int4", "cpu", "use_qdq=true shared_embeddings=false"),
    "separate-qkv": Form("fp32", "cpu", "fuse_qkv=false"),
    "fused-gate-up": Form("fp32", "cpu", "fuse_mlp_gate_up=true"),
    "pruned": Form("int4", "cpu", "prune_lm_head=true"),
    "whole-cache": Form("fp32", "cpu", "windowed_kv_cache=false"),
    "separate-norms": Form("fp16", "cuda", "fuse_qk_norm_gqa=false"),
}
USUAL_FORMS = "cpu-fp32", "cpu-int4", "cuda-fp16", "webgpu-int4"


@dataclass(frozen=True)
class Family:
    """A row of the manual's table, and how to make a model of it.

    Attributes:
        architecture: Its class in Transformers.
        brings: What it has that a plain Llama has not.
        building: Surrounds the builder's work on a config, where that needs help.
    """

    title: str
    architecture: str
    brings: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    forms: Sequence[str] = USUAL_FORMS
    building: Callable[[Any], AbstractContextManager[Any]] = nullcontext


# The builder of onnxruntime-genai 0.18 looks for some settings where Transformers 4 had them.


@contextmanager
def _window_in_every_layer(config: Any) -> Iterator[None]:
    config.layer_types = config.num_hidden_layers * ["sliding_attention"]
    yield


@contextmanager
def _rope_type_as_type(config: Any) -> Iterator[None]:
    config.rope_parameters["type"] = config.rope_parameters["rope_type"]
    yield


@contextmanager
def _local_rope_apart(config: Any) -> Iterator[None]:
    by_layer = config.rope_parameters
    config.rope_parameters = by_layer["full_attention"]
    config.rope_local_base_freq = by_layer["sliding_attention"]["rope_theta"]
    yield


@contextmanager
def _global_heads_apart(config: Any) -> Iterator[None]:
    for part in config, config.text_config:
        part.allow_global_per_layer_attribute_access = True
    for name in "global_head_dim", "num_global_key_value_heads":
        setattr(config, name, FAMILIES["gemma4"].settings[name])
    yield


def _layers_without_rope(_config: Any) -> AbstractContextManager[Any]:
    """The builder would give such a layer a RotaryEmbedding, and then fail."""
    from onnxruntime_genai.models.builder import SmolLM3Model

    usual = SmolLM3Model.make_attention_qk_rope

    def rope(model: Any, *inputs: Any, **options: Any) -> Any:
        has_rope = model.attention_attrs["use_rope_in_attn"]
        return usual(model, *inputs, **options) if has_rope else ("", "")

    return mock.patch.object(SmolLM3Model, "make_attention_qk_rope", rope)


def _rope(kind: str = "default", **settings: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


def _long_rope(pairs: int, **settings: Any) -> dict[str, Any]:
    short, long = (np.linspace(1, most, pairs).tolist() for most in (1.5, 9))
    settings["original_max_position_embeddings"] = SHORT_CONTEXT
    return settings | _rope("longrope", short_factor=short, long_factor=long, **settings)


_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 1, "intermediate_size": 16}
_VISION |= {"num_position_embeddings": 4, "out_hidden_size": 64, "deepstack_visual_indexes": []}
_TIED = {"tie_word_embeddings": True}
_WIDE_HEADS = _TIED | {"head_dim": 32}
_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _WIDE_HEADS | _WINDOWS | {"query_pre_attn_scalar": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LFM2 = _TIED | {"layer_types": ["conv", "full_attention"]}
_QWEN35 = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    **_rope(partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True),
}
_FOR_SOME = "whole-cache", "separate-norms"

FAMILIES = {
    "ernie4.5": Family("ERNIE 4.5", "Ernie4_5ForCausalLM", "interleaved rotation", _WIDE_HEADS),
    "gemma": Family("Gemma", "GemmaForCausalLM", "a scaled embedding", _WIDE_HEADS),
    "gemma2": Family(
        "Gemma 2",
        "Gemma2ForCausalLM",
        "sliding windows, soft caps on attention and logits",
        _GEMMA | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 8.0},
        (*USUAL_FORMS, "whole-cache"),
    ),
    "gemma3": Family(
        "Gemma 3",
        "Gemma3ForCausalLM",
        "sliding windows, head norms",
        _GEMMA | {"num_hidden_layers": 6, "layer_types": None},
        (*USUAL_FORMS, "cuda-bf16", "whole-cache"),
        _local_rope_apart,
    ),
    "gemma4": Family(
        "Gemma 4",
        "Gemma4UnifiedForConditionalGeneration",
        "wider global heads, whose keys are their values",
        _WIDE_HEADS
        | _WINDOWS
        | {"global_head_dim": 64, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
        | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 8.0},
        building=_global_heads_apart,
    ),
    "gpt-oss": Family(
        "gpt-oss",
        "GptOssForCausalLM",
        "experts, attention sinks, sliding windows",
        _WINDOWS
        | {"head_dim": 64, "intermediate_size": 64, "max_position_embeddings": 8192}
        | {"num_local_experts": 4, "num_experts_per_tok": 2}
        | _rope(
            "yarn",
            rope_theta=150_000.0,
            factor=2.0,
            original_max_position_embeddings=4096,
            beta_fast=32.0,
            beta_slow=1.0,
            truncate=False,
        ),
        ("cpu-fp32", "cuda-fp16"),  # the builder makes its 4-bit forms only from MXFP4 weights
    ),
    "granite": Family(
        "Granite 3",
        "GraniteForCausalLM",
        "scaled residuals and logits",
        _TIED
        | {"embedding_multiplier": 2.0, "attention_multiplier": 0.125}
        | {"residual_multiplier": 0.75, "logits_scaling": 1.5},
    ),
    "granite4": Family(
        "Granite 4",
        "GraniteMoeHybridForCausalLM",
        "a shared MLP; without Mamba layers",
        {"layer_types": ["attention", "attention"], "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 4}
        | {"shared_intermediate_size": 96},
    ),
    "hunyuan": Family("Hunyuan", "HunYuanDenseV1ForCausalLM", "norms after rotation", _WIDE_HEADS),
    "lfm2": Family(
        "LFM2",
        "Lfm2ForCausalLM",
        "gated short convolutions",
        _LFM2 | {"block_auto_adjust_ff_dim": False},
    ),
    "lfm2-moe": Family(
        "LFM2 MoE",
        "Lfm2MoeForCausalLM",
        "gated short convolutions, experts",
        _LFM2 | _EXPERTS | {"num_dense_layers": 1},
    ),
    "llama3": Family(
        "Llama 3, SmolLM2",
        "LlamaForCausalLM",
        "",
        _TIED
        | _rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=32,
        ),
        [name for name in FORMS if name not in _FOR_SOME],
    ),
    "mistral": Family(
        "Mistral",
        "MistralForCausalLM",
        "a sliding window",
        {"sliding_window": WINDOW},
        (*USUAL_FORMS, "whole-cache"),
        _window_in_every_layer,
    ),
    "nemotron": Family(
        "Nemotron",
        "NemotronForCausalLM",
        "squared ReLU, partial rotation",
        {"hidden_size": 128, "head_dim": 32},
    ),
    "olmo": Family("OLMo", "OlmoForCausalLM", "norms without weights"),
    "phi2": Family(
        "Phi-2",
        "PhiForCausalLM",
        "attention beside the MLP, partial rotation",
        {"hidden_size": 128, "num_key_value_heads": 4, "partial_rotary_factor": 0.5},
    ),
    "phi3": Family(
        "Phi-3",
        "Phi3ForCausalLM",
        "fused projections",
        {"original_max_position_embeddings": _SIZES["max_position_embeddings"]},
    ),
    "phi3.5": Family(
        "Phi-3.5",
        "Phi3ForCausalLM",
        "LongRoPE",
        _long_rope(8),
        (*USUAL_FORMS, "webgpu-graph", "dml-int4", "trt-rtx-fp16"),
        _rope_type_as_type,
    ),
    "phi4-mini": Family(
        "Phi-4-mini",
        "Phi3ForCausalLM",
        "LongRoPE, partial rotation",
        _TIED | {"hidden_size": 256} | _long_rope(24, partial_rotary_factor=0.75),
        building=_rope_type_as_type,
    ),
    "qwen2.5": Family("Qwen2, Qwen2.5", "Qwen2ForCausalLM", "biases in attention", _TIED),
    "qwen3": Family(
        "Qwen3", "Qwen3ForCausalLM", "head norms", _WIDE_HEADS, (*USUAL_FORMS, "separate-norms")
    ),
    "qwen3-vl": Family(
        "Qwen3-VL",
        "Qwen3VLForConditionalGeneration",
        "positions on three axes",
        {"head_dim": 16} | _rope(mrope_section=[4, 2, 2], mrope_interleaved=True),
    ),
    "qwen3.5": Family("Qwen3.5", "Qwen3_5ForConditionalGeneration", "linear attention", _QWEN35),
    "qwen3.5-moe": Family(
        "Qwen3.5 MoE",
        "Qwen3_5MoeForConditionalGeneration",
        "linear attention, experts",
        _QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 64},
    ),
    "smollm3": Family(
        "SmolLM3",
        "SmolLM3ForCausalLM",
        "layers without rotation",
        _TIED | {"no_rope_layers": [1, 0]},
        building=_layers_without_rope,
    ),
}


def source(name: str, folder: Path) -> Path:
    """`folder`, with a random model of the family and a tokenizer whose words are its ids."""
    import torch
    import transformers

    family = FAMILIES[name]
    kind, settings = getattr(transformers, family.architecture), _SIZES | family.settings
    if family.architecture.endswith("ForConditionalGeneration"):
        settings = {"text_config": settings, "tie_word_embeddings": settings["tie_word_embeddings"]}
        settings |= {"vision_config": _VISION} if name.startswith("qwen") else {}
    model, rng = kind(kind.config_class(**settings)), np.random.default_rng(0)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1 and not weight.shape[-1] % _BLOCK:
                weight.copy_(torch.from_numpy(_in_four_bits(weight.shape, rng)))
            else:
                centre = float((weight == 1).all())  # a norm's scale
                weight.copy_(torch.from_numpy(rng.normal(centre, 0.2, weight.shape)))
            if weight.shape[:1] == (VOCABULARY,):
                weight[: len(_SPECIAL)] = 0  # so that a greedy text has only plain words
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def _in_four_bits(shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """Weights that quantizing does not change: it maps each block's largest to the level -8."""
    levels = rng.integers(-7, 8, shape)
    levels[..., _BLOCK - 1 :: _BLOCK] = -8
    return levels / 2 ** np.ceil(np.log2(4 * shape[-1] ** 0.5))


def write_tokenizer(folder: Path) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [*_SPECIAL.values(), *map(str, range(len(_SPECIAL), VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<pad>", **_SPECIAL)
    wrapped.save_pretrained(folder)


def built(name: str, form: str, source: Path, folder: Path) -> Path:
    """`folder`, as the builder's command writes it."""
    from onnxruntime_genai.models import builder

    how = FORMS[form]
    with tempfile.TemporaryDirectory() as cache:
        arguments = None, str(source), str(folder), how.precision, how.provider, cache
        options = builder.parse_extra_options(*arguments, ["hf_token=false", *how.options.split()])
        with FAMILIES[name].building(options["hf_details"]["hf_config"]):
            builder.create_model(*arguments, **options)
    write_tokenizer(folder)  # Transformers has made a byte-level one of it for Qwen
    return folder


def network(name: str, source: Path) -> Any:
    """The model in PyTorch."""
    import torch
    import transformers

    kind = getattr(transformers, FAMILIES[name].architecture)
    model = kind.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    for path, module in list(model.named_modules()):
        if type(module).__name__ == "OlmoLayerNorm":  # which the builder writes as an RMSNorm
            rms = torch.nn.RMSNorm(module.normalized_shape, 1e-6, elementwise_affine=False)
            model.set_submodule(path, rms)
    return model.eval()


def served_logits(folder: Path, ids: Sequence[int]) -> np.ndarray:
    """Those after `ids`, from onnxruntime-genai on the CPU. The last token is a step of its own."""
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.clear_providers()
    one_thread = {"session_options": {"intra_op_num_threads": 1}}
    config.overlay(json.dumps({"model": {"decoder": one_thread}}))
    model = genai.Model(config)
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(ids) + 1)
    generator = genai.Generator(model, settings)
    generator.append_tokens(ids[:-1])
    generator.append_tokens(ids[-1:])
    return np.array(generator.get_logits(), np.float32).reshape(-1, VOCABULARY)[-1]
