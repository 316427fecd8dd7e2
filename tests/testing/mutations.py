"""Seeded faults in a network, each at a known node."""

from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import numpy_helper

from gradient_builders.core.registry import RULES, invoke
from ortgrad.autodiff.activity import Activity
from ortgrad.autodiff.options import GradientOptions
from ortgrad.autodiff.request import Request
from tests.oracle import session


def padded_at_the_end(pads):
    before, after = np.split(np.array(pads or [0] * 4), 2)
    return [*(0 * before).tolist(), *(before + after).tolist()]


SWAPS = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Add",
    "Div": "Mul",
    "Relu": "LeakyRelu",
    "Sigmoid": "HardSigmoid",
    "Tanh": "Softsign",
    "Erf": "Tanh",
    "Gelu": "Relu",
    "Cos": "Sin",
    "Neg": "Identity",
    "Sqrt": "Abs",
    "Softmax": "LogSoftmax",
    "ReduceMean": "ReduceMax",
    "GlobalAveragePool": "GlobalMaxPool",
}
ATTRIBUTES = {  # by operator: the attribute, and its new value given the old one or None
    "Gemm": ("alpha", lambda _: 1.01),
    "Softmax": ("axis", lambda _: -2),
    "Conv": ("pads", padded_at_the_end),
    "MaxPool": ("pads", padded_at_the_end),
    "LayerNormalization": ("epsilon", lambda _: 1e-3),
    "BatchNormalization": ("epsilon", lambda _: 1e-3),
    "InstanceNormalization": ("epsilon", lambda _: 1e-3),
    "Resize": ("coordinate_transformation_mode", lambda _: "align_corners"),
    "Gelu": ("approximate", lambda old: "none" if old == b"tanh" else "tanh"),
    "LSTM": ("clip", lambda _: 0.5),
}


@dataclass(frozen=True)
class Mutant:
    kind: str
    node: str
    model: onnx.ModelProto
    options: dict = field(default_factory=dict)

    @property
    def direction(self):
        return "backward" if self.kind == "rule" else "forward"


def mutants(path, inputs, each, seed=0):
    """Up to `each` of every kind. Edits that fail to run or change no output are no faults."""
    model, rng = onnx.load(path), np.random.default_rng(seed)
    request = Request.resolve(model, None, None, GradientOptions(), with_inputs=True)
    outputs = session(model, False)(inputs)

    def is_fault(mutant):
        try:
            changed = session(mutant.model, False)(inputs)
        except Exception:
            return False
        return mutant.options or any(not np.array_equal(changed[n], y) for n, y in outputs.items())

    nodes = list(model.graph.node)
    ends = request.tensors(request.of), request.tensors(request.wrt)
    on_path = {node.name for node in Activity(request.graph.nodes, *ends, (), request.rules).path}
    for make, choices in (
        (attribute, [node for node in nodes if node.op_type in ATTRIBUTES]),
        (weight, [x for x in model.graph.initializer if x.name in request.parameters]),
        (operator, [node for node in nodes if node.op_type in SWAPS]),
        (rule, [node for node in nodes if node.name in on_path and ("", node.op_type) in RULES]),
    ):
        made = (make(deepcopy(model), choices[i].name) for i in rng.permutation(len(choices)))
        yield from (mutant for _, mutant in zip(range(each), filter(is_fault, made), strict=False))


def named(things, name):
    return next(thing for thing in things if thing.name == name)


def attribute(model, name):
    node = named(model.graph.node, name)
    key, change = ATTRIBUTES[node.op_type]
    values = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    values[key] = change(values.get(key))
    del node.attribute[:]
    node.attribute.extend(onnx.helper.make_attribute(*item) for item in values.items())
    return Mutant("attribute", name, model)


def weight(model, name):
    tensor = named(model.graph.initializer, name)
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(1.01), name))
    return Mutant("weight", next(n.name for n in model.graph.node if name in n.input), model)


def operator(model, name):
    node = named(model.graph.node, name)
    node.op_type = SWAPS[node.op_type]
    if node.op_type == "Relu":  # Gelu's
        del node.attribute[:]
    return Mutant("operator", name, model)


def rule(model, name):
    return Mutant("rule", name, model, {"node_rules": {name: off(named(model.graph.node, name))}})


def off(node):
    """The built-in rule, with results that are 1 % too large."""
    right = RULES["", node.op_type]

    def wrong(ctx, *seeds):
        unwritten = [None] * (right.required_seeds - len(seeds))  # such as MaxPool's indices
        scaled = [None if g is None else g * 1.01 for g in seeds]
        return invoke(right.function, ctx, scaled + unwritten)

    return replace(right, function=wrong)
