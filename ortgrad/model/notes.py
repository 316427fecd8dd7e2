"""What an exporter did to a model that changes how it trains."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from gradient_builders.core.spec import FLOATS
from gradient_builders.errors import quoted
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import listing
from ortgrad.graph.traversal import is_standard
from ortgrad.model.batch_norms import has_folded_batch_norm
from ortgrad.model.contents import is_uniform
from ortgrad.model.parameters import is_made_up
from ortgrad.model.provenance import aten_call
from ortgrad.model.roles import roles

_SAMPLED = 16  # rows and columns


@dataclass(frozen=True)
class Copy:
    """A matrix that is stored a second time."""

    name: str
    original: str
    transposed: bool


def exporter_notes(graph: Graph) -> list[str]:
    """Each names what was found, and the remedy."""
    assert graph.source is not None
    notes = [
        f"{quoted(copy.name)} looks like a{' transposed' * copy.transposed} copy of "
        f"{quoted(copy.original)}: the exporter stored a tied matrix twice, and the two will drift "
        "apart. Pass tie=True (--tie) to train them as one."
        for copy in copies(graph, exactly=False)
    ]
    if merged := [x.name or "" for x in merged_initializers(graph.source)]:
        notes.append(
            f"Several layers read {listing(merged)}: the exporter seems to have merged weights "
            "that were equal. Pass untie=True (--untie) to give each layer its own."
        )
    if has_folded_batch_norm(graph.source):
        notes.append(
            "The exporter seems to have folded BatchNorm into the layers before it, so its "
            "statistics stay frozen. Use a small learning rate. Or export again with "
            "optimize=False (with dynamo=False, do_constant_folding=False), and pass "
            'batch_norm="update" (--batch-norm update).'
        )
    if (images := _images_of_open_size(graph)) is not None:
        notes.append(
            f"The input {quoted(images)} leaves its height and width open, so without native "
            "kernels convolutions take slower gradients. If all images have one size, pass "
            "input_shapes (--input-shape)."
        )
    return notes


def missing_option_notes(graph: Graph, *, batch_norm: bool = True, stop: bool = True) -> list[str]:
    """What the file records of PyTorch's behaviour, and only these options would bring back."""
    assert graph.source is not None
    notes, calls = [], {node: aten_call(node) for node in graph.source.graph}
    if batch_norm and any(
        is_standard(node, "BatchNormalization")
        and not node.attributes.get_int("training_mode")
        and call.arguments[5:6] == ["True"]
        for node, call in calls.items()
    ):
        notes.append(
            "BatchNorm was in training mode, but the exporter wrote it in inference mode, so its "
            'statistics stay frozen. Pass batch_norm="update" (--batch-norm update) or "frozen".'
        )
    results = (node.outputs[0] for node, call in calls.items() if call.name == "detach")
    if stop and (detached := [y.name or "" for y in results if y.dtype in FLOATS]):
        notes.append(
            f"PyTorch detached {listing(detached)}, but in ONNX the gradient flows on. "
            "Name such tensors in stop (--stop)."
        )
    return notes


def _images_of_open_size(graph: Graph) -> str | None:
    for name, x in graph.inputs.items():
        # Axis 2 is spatial, whether the channels come first or last.
        if len(shape := x.spec.shape or ()) == 4 and not isinstance(shape[2], int):
            return name if any(node.op_type == "Conv" for node in graph.nodes) else None
    return None


def copies(graph: Graph, *, exactly: bool) -> list[Copy]:
    """Matrices equal to an embedding, or to its transpose. Unless `exactly`, a sample decides."""
    assert graph.source is not None
    by_sizes: defaultdict[object, dict[str, ir.TensorProtocol]] = defaultdict(dict)
    for name, x in graph.weights.items():
        if x.is_float and x.rank == 2 and x.data is not None and x.data.size:
            by_sizes[x.dtype, frozenset(x.shape)][name] = x.data
    found: dict[str, Copy] = {}
    for group in by_sizes.values():
        for original, table in group.items():
            origin = graph.origins.get(original)
            if len(group) == 1 or original in found or not isinstance(origin, ir.Value):
                continue
            if not any(role.kind == "table" for role in roles(origin, graph.source)):
                continue
            a = table.numpy()
            for name in [name for name in group if name != original and name not in found]:
                b = group[name].numpy()
                for transposed in (True, False):
                    if _are_equal(a, b.T if transposed else b, exactly):
                        found[name] = Copy(name, original, transposed)
    return list(found.values())


def _are_equal(a: np.ndarray, b: np.ndarray, exactly: bool) -> bool:
    sample = tuple(slice(None, None, max(1, size // _SAMPLED)) for size in a.shape)
    if a.shape != b.shape or is_uniform(a[sample]) or not np.array_equal(a[sample], b[sample]):
        return False
    return not exactly or np.array_equal(a, b)


def merged_initializers(model: ir.Model) -> list[ir.Value]:
    """Weights that several layers read only because they happened to be equal."""
    return [
        x
        for x in model.graph.initializers.values()
        if x.const_value is not None and x.const_value.dtype.is_floating_point() and _is_merged(x)
    ]


def _is_merged(x: ir.Value) -> bool:
    readers, data = x.consumers(), x.const_value
    if len(x.uses()) < 2 or data is None or data.size < 2:
        return False
    # PyTorch's older exporter leaves an Identity under the name of each weight that it dropped.
    if any(is_standard(n, "Identity") and not is_made_up(n.outputs[0].name or "") for n in readers):
        return True
    is_vector = data.size in data.shape.numpy()
    return is_vector and not is_made_up(x.name or "") and is_uniform(data.numpy())
