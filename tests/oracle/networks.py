"""Tiny networks of Transformers, saved beside their ONNX files, and run from those files."""

import copy
import tempfile
import warnings
from functools import cache
from pathlib import Path

import onnx
import torch
import transformers

from models.optimum import export_ctc, export_encoder, export_seq2seq
from tests.oracle import session

VOCABULARY, WIDTH, MEL_BINS, FRAMES = 200, 16, 12, 50

# Large weights, so that a wrong input shows in the loss.
_ENCODER = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "initializer_range": 0.3}
_ENCODER |= {"num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": VOCABULARY}
_BOTH = {"d_model": WIDTH, "init_std": 0.3, "vocab_size": VOCABULARY} | {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": WIDTH}.items()
}
_SIZES = {
    "bert": _ENCODER,
    "roberta": _ENCODER | {"type_vocab_size": 1},
    "bart": _BOTH,
    "llama": _ENCODER | {"num_key_value_heads": 1, "use_cache": False},
    "t5": {"d_model": WIDTH, "d_ff": WIDTH, "d_kv": 8, "num_heads": 2, "num_layers": 1}
    | {"vocab_size": VOCABULARY},
    "m2m_100": _BOTH,
    "mbart": _BOTH,
    "whisper": _BOTH
    | {"num_mel_bins": MEL_BINS, "max_source_positions": FRAMES // 2}
    | {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 0}
    | {"begin_suppress_tokens": None},
    "wav2vec2": _ENCODER
    | {"conv_dim": (8, 8), "conv_kernel": (20, 8), "conv_stride": (10, 8), "mask_time_prob": 0.0}
    | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "classifier_proj_size": 8},
    "vit": _ENCODER | {"image_size": 24, "patch_size": 8},
    "convnext": {"num_stages": 1, "hidden_sizes": [8], "depths": [1], "initializer_range": 0.3},
    "segformer": {"num_encoder_blocks": 1, "hidden_sizes": [8], "depths": [1], "sr_ratios": [1]}
    | {"patch_sizes": [7], "strides": [4], "num_attention_heads": [1], "mlp_ratios": [1]}
    | {"decoder_hidden_size": 8, "initializer_range": 0.3},
}


def save(folder, architecture, traced=None, **settings):
    """`traced` is the part of the config that shapes the graph, and `settings` is the rest."""
    network, files = _exported(architecture, **traced or {})
    network = copy.deepcopy(network)
    network.config.update(settings)
    if network.can_generate():
        network.generation_config = transformers.GenerationConfig.from_model_config(network.config)
    network.save_pretrained(folder)
    for name, contents in files.items():
        (folder / name).write_bytes(contents)


@cache
def _exported(architecture, **traced):
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    config = kind.config_class(**_SIZES[kind.config_class.model_type] | traced)
    network = kind._from_config(config, attn_implementation="eager").eval()
    others = {"BertModel": export_encoder, "Wav2Vec2ForCTC": export_ctc}
    export = (
        export_seq2seq if config.is_encoder_decoder else others.get(architecture, export_logits)
    )
    with tempfile.TemporaryDirectory() as folder:
        export(network, Path(folder))
        return network.eval(), {x.name: x.read_bytes() for x in Path(folder).glob("*.onnx")}


def export_logits(network, folder):
    """A network with a head, with the inputs and the dynamic axes that Optimum gives it."""
    if network.main_input_name == "pixel_values":
        side = getattr(network.config, "image_size", 24)
        inputs = {"pixel_values": torch.randn(2, 3, side, side)}
        axes = {0: "batch_size", 1: "num_channels", 2: "height", 3: "width"}
    elif network.main_input_name == "input_values":
        mask = torch.ones(2, 4000, dtype=torch.int64).tril(3000)
        inputs = {"input_values": torch.randn(2, 4000), "attention_mask": mask}
        axes = {0: "batch_size", 1: "sequence_length"}
    else:
        ones = torch.ones(2, 5, dtype=torch.int64)
        inputs = {"input_ids": ones, "attention_mask": ones.tril(3)}
        if network.config.model_type == "bert":
            inputs["token_type_ids"] = 0 * ones
        axes = {0: "batch_size", 1: "sequence_length"}
    stand_in = copy.copy(network)  # with the same layers, so their names stay
    stand_in.forward = lambda *tensors: network(**dict(zip(inputs, tensors, strict=True))).logits
    of_logits = {
        2: {0: "batch_size"},
        3: axes,
        4: {0: "batch_size", 2: "output_height", 3: "output_width"},
    }[stand_in(*inputs.values()).ndim]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            stand_in,
            tuple(inputs.values()),
            str(folder / "model.onnx"),
            dynamo=False,
            input_names=list(inputs),
            output_names=["logits"],
            dynamic_axes=dict.fromkeys(inputs, axes) | {"logits": of_logits},
            opset_version=18,
        )


def serve(network, folder):
    """Replace what the network's last layer computes by what the folder's ONNX files do.

    The library's own code then goes on to pool it and to compute its loss.
    """
    given = {}

    def replace(layer, arguments, result):
        output = _run(folder, given)
        if isinstance(result, dict):
            return type(result)(last_hidden_state=output)
        # A decoder scores every token, and then picks one as the ONNX file already has.
        return (output if output.ndim == result.ndim else output[:, None]).expand_as(result)

    names = "classifier", "score", "lm_head", "proj_out", "decode_head", "encoder"
    last = next(getattr(network, name) for name in names if hasattr(network, name))
    last.register_forward_hook(replace)
    forward = network.forward  # Sentence Transformers calls this, and so passes by any hook

    def remember(**inputs):
        given.update(inputs)
        return forward(**inputs)

    network.forward = remember


def _run(folder, inputs):
    def run(name, **more):
        model, given = onnx.load(folder / name), inputs | more
        feed = {x.name: given[x.name] for x in model.graph.input}
        feed = {
            name: (x if x.is_floating_point() else x.long()).numpy() for name, x in feed.items()
        }
        outputs = session(model)(feed)
        return torch.from_numpy(outputs[model.graph.output[0].name])

    if "decoder_input_ids" not in inputs:
        return run("model.onnx")
    return run(
        "decoder_model.onnx",
        input_ids=inputs["decoder_input_ids"],
        encoder_hidden_states=run("encoder_model.onnx"),
        encoder_attention_mask=inputs.get("attention_mask"),
    )
