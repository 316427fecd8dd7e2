"""Taking a model's batch apart, so that each row can be differentiated alone."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from gradient_builders import traits
from gradient_builders.core import Node, Rewriter, Tensor, dims, topological
from gradient_builders.errors import OrtgradError


def row_inputs(inputs: Iterable[Tensor]) -> list[Tensor]:
    """The first input that has axes, and those whose first axis may be the same."""
    shaped = [x for x in inputs if x.spec.kind == "tensor" and x.spec.shape]
    if not shaped:
        raise OrtgradError(
            "No input of the model has a first axis to hold the examples. Give the shapes of the "
            "inputs with input_shapes (--input-shape)."
        )
    rows = shaped[0].shape[0]
    if isinstance(rows, int) and rows != 1:
        raise OrtgradError(
            f"{shaped[0].label} always has {rows} rows, so the model cannot run on one example. "
            "Export it with a dynamic batch size, or with a batch size of 1."
        )
    return [x for x in shaped if x.shape[0] == rows or dims.is_vague(x.shape[0])]


def one_row(rows: Mapping[Tensor, Tensor]) -> Rewriter:
    """What makes a graph for a batch into one for these shorter inputs."""
    pairs = (pair for x, new in rows.items() for pair in zip(x.shape, new.shape, strict=True))
    sizes: dict[dims.Dim, dims.Dim] = {
        old: new for old, new in pairs if old != new and not isinstance(old, int)
    }
    names = {atom for size in sizes for atom in _atoms(size)}

    def resized(size: dims.Dim) -> dims.Dim:
        return sizes.get(size, size if names.isdisjoint(_atoms(size)) else dims.fresh())

    def visit(node: Node, original: Node) -> None:
        if node is not original and not node.schema:  # its shapes were not inferred again
            for y in (y for y in node.outputs if y.has_rank):
                y.spec = replace(y.spec, shape=tuple(map(resized, y.shape)))
        _keep_what_is_fixed(node, original)

    return Rewriter(rows, visit)


def _keep_what_is_fixed(node: Node, original: Node) -> None:
    """Ranks and fixed sizes still hold, also where inference cannot find them again."""
    for new, old in zip(node.outputs, original.outputs, strict=True):
        if new is not old and old.has_rank and old.spec.kind == "tensor":
            found = new.shape if new.has_rank else dims.unknown(old.rank)
            pairs = zip(old.shape, found, strict=False)
            shape = tuple(n if isinstance(n, int) else m for n, m in pairs)
            new.spec = new.spec.refined(replace(old.spec, shape=shape))


def refuse_interacting_rows(
    outputs: Sequence[Tensor], inputs: Collection[Tensor], *, may_reduce: bool = False
) -> None:
    """Raise if shapes prove that a row of `outputs` reads another row of `inputs`.

    With `may_reduce`, as for a loss, what no longer has rows may be made of all of them.
    """
    names = {atom for x in inputs for atom in _atoms(x.shape[0])}
    data = set(inputs)
    reduced: dict[Tensor | None, Node] = {}
    for node in topological(outputs):
        if node.operator in traits.SHAPE_ONLY or data.isdisjoint(node.operands):
            continue
        data.update(node.outputs)
        cause = next((reduced[x] for x in node.operands if x in reduced), None)
        if (cause := cause or (node if _mixes_rows(node, names) else None)) is None:
            continue
        if not may_reduce or _row_axes(node.outputs[0].spec.shape or (), names):
            raise OrtgradError(
                f"The rows of a batch interact in {cause}, so no row has a derivative of its own. "
                "Export the model in inference mode and with a dynamic batch size, or use "
                "GroupNorm or LayerNorm in place of what reads the whole batch."
            )
        reduced |= dict.fromkeys(node.outputs, cause)


def _mixes_rows(node: Node, names: Collection[str]) -> bool:
    x, y = node.operands[0], node.outputs[0]
    if node.operator in ("BatchNormalization", "ortgrad::BatchNorm"):
        return node.op_type == "BatchNorm" or bool(node.attr("training_mode"))
    if node.bodies or x is None or not (x.is_float and x.has_rank and y.has_rank):
        return False
    if not _row_axes(x.shape, names) or y.spec.kind != "tensor":
        return False
    if (kept := _row_axes(y.shape, names)) > 1 or not (kept or any(map(dims.is_vague, y.shape))):
        return True
    return _row_axes((x.shape[axis] for axis in _axes_read_together(node)), names) > 0


def _row_axes(shape: Iterable[dims.Dim], names: Collection[str]) -> int:
    return sum(any(atom in names for atom in _atoms(size)) for size in shape)


def _atoms(size: dims.Dim) -> Sequence[str]:
    return size.atoms if isinstance(size, dims.Symbol) else ()


def _axes_read_together(node: Node) -> Iterable[int]:
    """Those of the first input along which one element of the output may read any."""
    match node.operator:
        case name if name in traits.ALONG_AXIS:
            return [node.attr("axis")]
        case "LayerNormalization":
            return range(node.attr("axis") % node.input().rank, node.input().rank)
        case "LSTM" | "GRU" | "RNN":
            return [node.attr("layout")]
        case "MatMul":
            return [-1]
        case "Gemm":
            return [1 - node.attr("transA")]
        case name if (name == "CumSum" or name in traits.REDUCTION) and len(node.inputs) > 1:
            return [] if (axes := node.input(1).value) is None else axes.ravel().tolist()
        case "Slice" if len(node.inputs) < 4 or node.input(3).value is not None:
            pairs = enumerate(zip(node.input().shape, node.outputs[0].shape, strict=True))
            return [axis for axis, (before, after) in pairs if before != after]
    return []
