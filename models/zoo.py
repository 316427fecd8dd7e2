"""Small configurations of real architectures, by name.

architecture = ARCHITECTURES["gpt2"]
architecture.export("dynamo")             # the path of an ONNX file
architecture.inputs(batch=3, length=9)    # arrays to feed it
architecture.module()                     # the same network in PyTorch
"""

from models.architecture import EXPORTERS, Architecture, Input

TOKENS = 53


def images(size: int, name: str = "x") -> Input:
    return Input(name, ("batch", 3, size, size))


def token_ids(tokens: int = TOKENS, name: str = "input_ids") -> Input:
    return Input(name, ("batch", "length"), tokens)


MASK = token_ids(2, "attention_mask")


def transformer(kind: str, *inputs: Input, optimize: bool = True, **config: object) -> Architecture:
    config = {"kind": kind, "inputs": [i.name for i in inputs], **config}
    return Architecture("transformer.Transformer", inputs, config, optimize=optimize)


def _resnet(folded: bool = False, training: bool = False) -> Architecture:
    config = {"widths": (8, 16), "depth": 1, "classes": 10, "folded": folded}
    # The dynamo exporter writes BatchNorm's inference form even for a module in training mode.
    exporters = ("torchscript",) if training else EXPORTERS
    return Architecture("networks.resnet", (images(32),), config, training, folded, exporters)


_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_SPECIAL_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}

ARCHITECTURES = {
    "mlp": Architecture("networks.mlp", (Input("x", ("batch", 20)),), {"widths": (20, 32, 16, 10)}),
    "resnet_training": _resnet(training=True),
    "resnet_inference": _resnet(),
    "resnet_folded": _resnet(folded=True),
    "mobilenet_v2": Architecture(
        "networks.mobilenet_v2",
        (images(32),),
        {
            "stem": 8,
            "stages": ((1, 4, 1, 1), (6, 8, 2, 2)),
            "features": 24,
            "classes": 10,
            "folded": True,
        },
    ),
    "unet": Architecture("networks.UNet", (images(16),), {"width": 4, "classes": 5}),
    "lstm_tagger": Architecture(
        "networks.LstmTagger",
        (token_ids(),),
        {"tokens": TOKENS, "width": 12, "hidden": 16, "classes": 9},
    ),
    "vit": transformer(
        "ViTForImageClassification",
        images(16, "pixel_values"),
        image_size=16,
        patch_size=4,
        num_labels=10,
        **_ENCODER,
    ),
    "bert": transformer(
        "BertForSequenceClassification",
        token_ids(),
        MASK,
        token_ids(2, "token_type_ids"),
        vocab_size=TOKENS,
        max_position_embeddings=128,
        num_labels=3,
        **_ENCODER,
    ),
    "gpt2": transformer(
        "GPT2LMHeadModel",
        token_ids(),
        MASK,
        vocab_size=TOKENS,
        n_positions=128,
        n_embd=32,
        n_layer=2,
        n_head=4,
        **_SPECIAL_TOKENS,
    ),
    "llama": transformer(
        "LlamaForCausalLM",
        token_ids(),
        MASK,
        vocab_size=TOKENS,
        num_key_value_heads=2,
        **_ENCODER,
    ),
    "t5": transformer(
        "T5ForConditionalGeneration",
        token_ids(),
        MASK,
        token_ids(name="decoder_input_ids"),
        vocab_size=TOKENS,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=1,
        num_heads=4,
        feed_forward_proj="gated-gelu",
        attn_implementation="eager",  # the dynamo exporter fails on T5's fused attention
    ),
    "whisper": transformer(
        "WhisperForConditionalGeneration",
        Input("input_features", ("batch", 8, 20)),
        token_ids(name="decoder_input_ids"),
        token_ids(2, "decoder_attention_mask"),
        vocab_size=TOKENS,
        num_mel_bins=8,
        max_source_positions=10,
        max_target_positions=128,
        d_model=32,
        encoder_layers=1,
        decoder_layers=1,
        encoder_attention_heads=4,
        decoder_attention_heads=4,
        encoder_ffn_dim=48,
        decoder_ffn_dim=48,
        decoder_start_token_id=1,
        init_std=0.1,  # with the default, a query's gradient is too small to judge
        **_SPECIAL_TOKENS,
    ),
}
