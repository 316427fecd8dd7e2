"""Taking a model's batch apart, so that each row can be differentiated alone."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gradient_builders.core import Node, Rewriter, Tensor, dims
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


def _atoms(size: dims.Dim) -> Sequence[str]:
    return size.atoms if isinstance(size, dims.Symbol) else ()
