"""What a model's outputs tell of its settings, and which of its files' settings they rule out."""

from dataclasses import replace

from ortgrad.graph.graph import Graph
from ortgrad.graph.lookups import origin
from ortgrad.settings import Files, Job, Settings, read_settings
from ortgrad.settings.record import Outputs


def fitted_settings(graph: Graph, files: Files, new_head: int | None) -> Settings:
    """A config describes the model that was exported, perhaps without its head or with another."""
    outputs = Outputs((), new_head) if new_head else Outputs(_class_counts(graph))
    found = read_settings(files, graph.metadata, outputs)
    if new_head:
        return replace(
            found, classes=None, pooling=None, normalize=False, unpoolable=None, job=Job()
        )
    is_headless = next(iter(graph.outputs), None) == "last_hidden_state"
    if is_headless and not (found.pooling or found.unpoolable or found.run):
        found = replace(found, job=Job())
    return replace(found, classes=found.classes or _own_labels(graph))


def _class_counts(graph: Graph) -> set[int] | None:
    counts: set[int] = set()
    for output in graph.outputs.values():
        if not (shape := output.spec.shape if output.spec.kind == "tensor" else None):
            return None
        sizes = shape[1:] or (1, *shape)
        if not isinstance(sizes[0 if len(sizes) > 2 else -1], int):
            return None
        counts |= {size for size in sizes if isinstance(size, int)}
    return counts | {2} if 1 in counts else counts  # one score tells two classes apart


def _own_labels(model: Graph) -> list[str] | None:
    """What a classifier that outputs a label, as scikit-learn's do, calls its columns."""
    for output in model.outputs.values():
        node = origin(output).node
        if node is None or node.op_type != "Gather":
            continue
        table, index = node.inputs
        assert table is not None and index is not None
        labels = table.spec.value if table.data is None else table.data.numpy()
        picker = origin(index).node
        if labels is not None and labels.ndim == 1 and picker and picker.op_type == "ArgMax":
            names = [x.decode() if isinstance(x, bytes) else str(x) for x in labels.tolist()]
            return None if labels.tolist() == list(range(len(labels))) else names
    return None
