"""Running pieces of a training graph without a `Trainer`."""

from dataclasses import replace

import onnx

from gradient_builders.catalogue import RuleBook
from gradient_builders.core import constant
from ortgrad.autodiff.prepare import runnable
from ortgrad.autodiff.reverse import differentiate
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import compile
from ortgrad.graph.serde import to_proto
from tests.oracle import session


def built(graph, outputs, *more_inputs):
    """A model with the inputs of `graph`, and further placeholders, that gives `outputs`."""
    inputs = {**graph.inputs, **{x.name: x for x in more_inputs}}
    graph = runnable(replace(graph, inputs=inputs, outputs=outputs, tensors={}), RuleBook())
    return to_proto(compile(graph, CompileOptions()).to_ir())


def with_gradients(graph, objective, wrt, *more_inputs, metrics=True):
    """A model that gives `loss`, `weight`, `d_<name>` for each of `wrt`, and the metrics."""
    extras = {"weight": objective.weight}
    if metrics:
        extras |= {name: total / count for name, (total, count) in objective.metrics.items()}
    derivative = differentiate(
        [objective.loss],
        [constant(1, objective.loss.dtype)],
        [graph.tensors[name] for name in wrt],
        keep=extras.values(),
    )
    outputs = {
        name: derivative.forward[y] for name, y in {"loss": objective.loss, **extras}.items()
    }
    outputs |= {f"d_{name}": grad for name, grad in zip(wrt, derivative.grads, strict=True)}
    return built(graph, outputs, *(t.tensor for t in objective.targets.values()), *more_inputs)


def predict(model, feed):
    """The first output of an exported model, which must pass ONNX's checker."""
    proto = model if isinstance(model, onnx.ModelProto) else to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    return session(proto)(feed)[proto.graph.output[0].name]
