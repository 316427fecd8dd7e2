"""What ortgrad makes of a model, and of each operator, before anything is trained."""

from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from gradient_builders.catalogue import RuleBook, Rules
from gradient_builders.core import placeholder
from gradient_builders.errors import OrtgradError
from gradient_builders.status import OperatorStatus, statuses
from ortgrad.autodiff.options import GradientOptions
from ortgrad.autodiff.prepare import Scope
from ortgrad.autodiff.request import floats_among
from ortgrad.autodiff.reverse import differentiate
from ortgrad.autodiff.rule_call import MissingRules
from ortgrad.graph.graph import Graph
from ortgrad.graph.normalize import InputShapes
from ortgrad.graph.read import ModelLike
from ortgrad.model.detach import with_detaches
from ortgrad.model.notes import exporter_notes, repair_notes
from ortgrad.model.padding import padded_tables
from ortgrad.model.parameters import decide


@dataclass(frozen=True)
class WeightInfo:
    """A float weight's type and size, and the reason why it is a parameter or is not."""

    type: str
    elements: int
    bytes: int
    reason: str


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found. The gradient is by the parameters, or else by the float inputs.

    Attributes:
        inputs, outputs: The type and shape of each.
        parameters, constants: The float weights that are trained by default, and the others.
        padding_idx: For embedding tables, the row that gets no gradient.
        notes: What the export has lost, and which of that is brought back.
        unreached: The parameters that get no gradient.
        missing_rules: The `node` and the `operator` of each that needs a custom rule.
        blocked: Why there is no gradient, or None.
    """

    inputs: dict[str, str]
    outputs: dict[str, str]
    parameters: dict[str, WeightInfo]
    constants: dict[str, WeightInfo]
    padding_idx: dict[str, int]
    notes: list[str]
    unreached: list[str] = field(default_factory=list)
    missing_rules: list[dict[str, str]] = field(default_factory=list)
    blocked: str | None = None


def inspect(
    model: ModelLike,
    *,
    rules: Rules | None = None,
    node_rules: Rules | None = None,
    input_shapes: InputShapes | None = None,
) -> Inspection:
    """A model's inputs, outputs and parameters, and whatever blocks a gradient.

    The arguments are those of `gradient_graph`.
    """
    options = GradientOptions(rules=rules, node_rules=node_rules, input_shapes=input_shapes)
    loaded, obstacle = options.load(model, statistics=True), None
    try:
        graph, detached = with_detaches(loaded.graph)
    except OrtgradError as error:
        graph, detached, obstacle = loaded.graph, [], str(error)
    found = Inspection(
        inputs={name: str(x.spec) for name, x in graph.inputs.items()},
        outputs={name: str(y.spec) for name, y in graph.outputs.items()},
        parameters={},
        constants={},
        padding_idx=padded_tables(graph),
        notes=[*repair_notes(graph, loaded.tied, loaded.parted, detached), *exporter_notes(graph)],
    )
    for name, decision in decide(graph).items():
        x = graph.tensors[name]
        assert x.data is not None
        weights = found.parameters if decision.is_parameter else found.constants
        weights[name] = WeightInfo(str(x.spec), x.data.size, x.data.nbytes, decision.reason)
    if obstacle:
        return replace(found, blocked=obstacle)
    return _with_obstacles(found, graph, detached, options.book)


def operators(pattern: str = "*") -> list[OperatorStatus]:
    """How each operator that matches a name or a glob, in any case, is differentiated."""
    return [entry for entry in statuses() if fnmatchcase(entry.operator.lower(), pattern.lower())]


def _with_obstacles(
    found: Inspection, graph: Graph, stop: list[str], rules: RuleBook
) -> Inspection:
    ys = [graph.outputs[name] for name in floats_among(graph.outputs)]
    xs = [graph.tensors[name] for name in found.parameters or floats_among(graph.inputs)]
    if not ys or not xs:
        lacking = "parameter or float input" if ys else "float output"
        return replace(found, blocked=f"The model has no {lacking}. Name inner tensors instead.")
    try:
        seeds, stopped = [placeholder(y.spec) for y in ys], [graph.tensors[name] for name in stop]
        grads = differentiate(ys, seeds, xs, Scope(rules, stopped)).grads
    except OrtgradError as error:
        nodes = error.nodes if isinstance(error, MissingRules) else []
        missing = [{"node": node.name, "operator": node.operator} for node in nodes]
        return replace(found, missing_rules=missing, blocked=str(error))
    pairs = zip(found.parameters, grads, strict=False)
    return replace(found, unreached=[name for name, gradient in pairs if gradient is None])
