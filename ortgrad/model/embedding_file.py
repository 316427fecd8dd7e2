"""A decoder that takes `inputs_embeds` from a second file, as in a vision-language model.

That file is put before the decoder, for text alone. It is not trained, and is exported as it is.
"""

from dataclasses import replace

from gradient_builders.core import Rewriter, Spec, Tensor, emitting, full, op, placeholder, weight
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.graph import Graph

_IDS, _EMBEDS = "input_ids", "inputs_embeds"


def reading_tokens(decoder: Graph, embedding: Graph) -> Graph:
    """`decoder`, with the tokens' ids in place of each input that `embedding` makes."""
    if _EMBEDS not in decoder.inputs:
        return decoder
    if _IDS not in embedding.inputs or _EMBEDS not in embedding.outputs:
        raise OrtgradError(
            f"The embedding's file does not make {quoted(_EMBEDS)} from {quoted(_IDS)}. "
            "Name the decoder's .onnx file, and give the data as arrays."
        )
    spec = Spec(embedding.inputs[_IDS].dtype, decoder.inputs[_EMBEDS].shape[:2])
    ids = decoder.inputs.get(_IDS, placeholder(spec, _IDS))
    with emitting(name="embedding"):
        given = {
            x: ids.cast(x.dtype) if name == _IDS else _empty(x)
            for name, x in embedding.inputs.items()
        }
        for name, x in embedding.weights.items():
            assert x.data is not None
            given[x] = weight(f"embedding/{name}", x.data)
        made = embedding.rewritten(Rewriter(given)).outputs
        fed = {
            x: op.Identity(made[name].cast(x.dtype)).assume(x.spec.shape)
            for name, x in decoder.inputs.items()
            if name in made
        }
    graph = decoder.rewritten(Rewriter(fed))
    others = {name: x for name, x in decoder.inputs.items() if x not in fed}
    return replace(graph, inputs={_IDS: ids} | others, tensors={**graph.tensors, _IDS: ids})


def _empty(features: Tensor) -> Tensor:
    """Those of no image and no sound."""
    sizes = [size if isinstance(size, int) else 0 for size in features.shape]
    if 0 not in sizes:
        raise OrtgradError(
            f"The embedding's file always needs {features.label}, which a text does not have. "
            "Export that input with a dynamic first axis."
        )
    return full(sizes, 0, features.dtype)
