"""Networks of Transformers as the folders that Optimum exports, which needs an older Transformers.

The files, their inputs and outputs, and the `If` of the merged decoder follow Optimum 2.1.
"""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel

_STATES = "encoder_hidden_states"


def export_encoder(network: PreTrainedModel, folder: Path) -> None:
    """BERT and its kin, without a head."""
    ones = torch.ones(2, 5, dtype=torch.int64)
    inputs = {"input_ids": ones, "attention_mask": ones.tril(3), "token_type_ids": 0 * ones}
    network.config.save_pretrained(folder)
    path = folder / "model.onnx"
    _export(network, lambda **x: network(**x)[0], inputs, ["last_hidden_state"], path)


def export_ctc(network: PreTrainedModel, folder: Path) -> None:
    """wav2vec2 and its kin. Those that normalise each frame apart also take a mask."""
    inputs = {"input_values": torch.randn(2, 4000)}
    if network.config.feat_extract_norm == "layer":
        inputs["attention_mask"] = (torch.arange(4000) < torch.tensor([[4000], [3000]])).long()
    network.config.save_pretrained(folder)
    _export(network, lambda **x: network(**x).logits, inputs, ["logits"], folder / "model.onnx")


def export_decoder(network: PreTrainedModel, folder: Path) -> None:
    """A causal language model without and with its KV cache, and those two merged."""
    network.set_attn_implementation("eager")
    network.config.save_pretrained(folder)

    def decode(**given: Tensor) -> list[Tensor]:
        past, cache = [given.pop(name) for name in list(given) if "past" in name], DynamicCache()
        for layer, at in enumerate(range(0, len(past), 2)):
            cache.update(*past[at : at + 2], layer)
        logits = network(**given, past_key_values=cache, use_cache=True).logits
        return [logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))]

    ones = torch.ones(2, 6, dtype=torch.int64)
    inputs = {"input_ids": ones[:, :3], "attention_mask": ones[:, :3]}
    inputs["position_ids"] = ones[:, :3].cumsum(1) - 1
    with torch.no_grad():
        _, *present = decode(**inputs)
    _export_decoders(
        network, decode, inputs, present, ("key", "value"), folder, attention_mask=ones
    )


def export_seq2seq(network: PreTrainedModel, folder: Path) -> None:
    """The encoder, the decoder without and with its KV cache, and those two merged."""
    config, encoder = network.config, network.get_encoder()
    network.set_attn_implementation("eager")  # the other traces no mask where none is needed
    config.save_pretrained(folder)
    if network.main_input_name == "input_features":
        frames = 2 * config.max_source_positions
        inputs, masks = {"input_features": torch.randn(2, config.num_mel_bins, frames)}, {}
    else:
        ones = torch.ones(2, 5, dtype=torch.int64)
        inputs = {"input_ids": ones, "attention_mask": ones.tril(3)}
        masks = {"encoder_attention_mask": ones.tril(3)}

    def encode(**given: Tensor) -> Tensor:
        return encoder(**given).last_hidden_state

    def decode(**given: Tensor) -> list[Tensor]:
        own, cross = DynamicCache(), DynamicCache()
        past = [x for name, x in given.items() if name.startswith("past")]
        for layer, at in enumerate(range(0, len(past), 4)):
            own.update(*past[at : at + 2], layer)
            cross.update(*past[at + 2 : at + 4], layer)
        logits = network(
            decoder_input_ids=given["input_ids"],
            encoder_outputs=(given[_STATES],),
            attention_mask=given.get("encoder_attention_mask"),
            past_key_values=EncoderDecoderCache(own, cross),
            use_cache=True,
        ).logits
        layers = zip(own.layers, cross.layers, strict=True)
        return [logits, *(x for pair in layers for c in pair for x in (c.keys, c.values))]

    _export(encoder, encode, inputs, ["last_hidden_state"], folder / "encoder_model.onnx")
    with torch.no_grad():
        ids = torch.ones(2, 3, dtype=torch.int64)
        inputs = {**masks, "input_ids": ids, _STATES: encode(**inputs)}
        _, *present = decode(**inputs)
    kinds = "decoder.key", "decoder.value", "encoder.key", "encoder.value"
    _export_decoders(network, decode, inputs, present, kinds, folder)


def _export_decoders(
    network: nn.Module,
    decode: Callable[..., object],
    inputs: dict[str, Tensor],
    present: Sequence[Tensor],
    kinds: Sequence[str],
    folder: Path,
    **with_past: Tensor,
) -> None:
    """`with_past` are the inputs that differ when the cache is given."""
    names = [f"{layer}.{kind}" for layer in range(len(present) // len(kinds)) for kind in kinds]
    past = {f"past_key_values.{name}": x for name, x in zip(names, present, strict=True)}
    outputs = ["logits", *(f"present.{name}" for name in names)]
    first, later = folder / "decoder_model.onnx", folder / "decoder_with_past_model.onnx"
    _export(network, decode, inputs, outputs, first)
    _export(network, decode, inputs | with_past | past, outputs, later)
    ir.save(_merged(ir.load(first), ir.load(later)), folder / "decoder_model_merged.onnx")


def _export(
    network: nn.Module,
    run: Callable[..., object],
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    path: Path,
) -> None:
    stand_in = copy.copy(network.eval())  # with the same layers, so their names stay
    stand_in.forward = lambda *tensors: run(**dict(zip(inputs, tensors, strict=True)))
    axes = {name: _dynamic_axes(name) for name in (*inputs, *outputs)}
    if "position_ids" in inputs:  # a decoder, whose mask covers the cache too
        axes["attention_mask"][1] = "past_sequence_length + sequence_length"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            stand_in,
            tuple(inputs.values()),
            str(path),
            dynamo=False,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=18,
        )


def _dynamic_axes(name: str) -> dict[int, str]:
    if name == "input_features":
        return {0: "batch_size"}
    length = "encoder_sequence_length" if "encoder" in name else "sequence_length"
    if name.endswith((".key", ".value")):
        return {0: "batch_size", 2: f"{name.partition('.')[0]}_{length}"}
    return {0: "batch_size", 1: length}


def _merged(first: ir.Model, later: ir.Model) -> ir.Model:
    """One file, in which `use_cache_branch` chooses between the two, and each weight is once."""
    inputs: dict[str | None, ir.Value] = {}
    weights: dict[object, ir.Value] = {}
    for number, graph in enumerate((first.graph, later.graph)):
        for x in graph.inputs:
            outer = ir.Value(name=x.name, type=x.type, shape=x.shape)
            x.replace_all_uses_with(inputs.setdefault(x.name, outer))
        for x in graph.initializers.values():
            outer = ir.Value(name=f"{x.name}_merged_{number}", const_value=x.const_value)
            contents = str(x.shape), hash(x.const_value.tobytes())
            x.replace_all_uses_with(weights.setdefault(contents, outer))
        graph.inputs.clear()
        graph.initializers.clear()
    switch = ir.val("use_cache_branch", ir.DataType.BOOL, [1])
    outputs = [ir.Value(name=y.name, type=y.type, shape=y.shape) for y in first.graph.outputs]
    branches = {"then_branch": later.graph, "else_branch": first.graph}
    graph = ir.Graph(
        [*inputs.values(), switch],
        outputs,
        nodes=[ir.node("If", [switch], branches, outputs=outputs, name="optimum::if")],
        initializers=list(weights.values()),
        opset_imports=first.opset_imports,
        name="merged",
    )
    return ir.Model(graph, ir_version=first.ir_version, producer_name="optimum-onnx")
