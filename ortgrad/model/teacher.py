"""A second model, which is only run."""

from gradient_builders.core import Rewriter, weight
from ortgrad.graph.graph import Graph
from ortgrad.graph.normalize import normalize
from ortgrad.graph.read import ModelLike
from ortgrad.model.edits.caches import with_empty_caches
from ortgrad.model.folder import read_with_folder
from ortgrad.model.modes import inference_mode


def load_teacher(model: ModelLike) -> Graph:
    """In inference mode, on whole sequences, and with weights whose names are not the student's."""
    source, folder = read_with_folder(model)
    graph = normalize(source)
    if folder and folder.joined:
        graph = folder.joined.trained_part(graph)
    graph = inference_mode(with_empty_caches(graph))
    stored = ((name, x, x.data) for name, x in graph.weights.items())
    renamed = {x: weight(f"teacher/{name}", data) for name, x, data in stored if data is not None}
    return graph.rewritten(Rewriter(renamed, exact=True))
