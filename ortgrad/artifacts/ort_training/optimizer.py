"""The optimizer model. The API knows it by its operator, and insists on its inputs' names."""

from dataclasses import dataclass, replace

import onnx
from onnx import TensorProto, helper

from gradient_builders.core import schemas
from gradient_builders.errors import OrtgradError
from ortgrad import optim

DOMAIN = "com.microsoft"
ADAMW, SGD, CLIP = "AdamWOptimizer", "SGDOptimizerV2", "InplaceClipGradNorm"


@dataclass(frozen=True)
class AdamWSettings:
    """The operator's attributes. `alpha` and `beta` are the two betas."""

    alpha: float = 0.9
    beta: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    correct_bias: int = 1
    adam_mode: int = 0  # PyTorch's arithmetic; 1 is Hugging Face's


def optimizer_model(adamw: AdamWSettings | None, clip_norm: float | None) -> onnx.ModelProto:
    """AdamW, or without its settings plain SGD."""
    moments = ["first_order_moments", *["second_order_moments"] * bool(adamw)]
    inputs = [
        helper.make_tensor_value_info("learning_rate", TensorProto.FLOAT, [1]),
        helper.make_tensor_value_info("step", TensorProto.INT64, [1]),
        *map(_tensors, ["params", "gradients", *moments]),
    ]
    nodes, gradients = [], "clipped" if clip_norm else "gradients"
    if clip_norm:
        nodes.append(helper.make_node(CLIP, ["gradients"], [gradients], max_norm=float(clip_norm)))
    if adamw:
        operands = ["learning_rate", "step", "params", gradients, *moments]
        settings = {k: type(getattr(AdamWSettings, k))(v) for k, v in vars(adamw).items()}
        nodes.append(helper.make_node(ADAMW, operands, ["updated"], **settings))
    else:
        nodes.append(helper.make_node(SGD, ["learning_rate", "params", gradients], ["updated"]))
    for node in nodes:
        node.domain = DOMAIN
    updated = helper.make_tensor_value_info("updated", TensorProto.BOOL, [1])
    return helper.make_model(
        helper.make_graph(nodes, "optimizer", inputs, [updated]),
        opset_imports=[helper.make_opsetid("", schemas.OPSET), helper.make_opsetid(DOMAIN, 1)],
        ir_version=schemas.IR_VERSION,
        producer_name="ortgrad",
    )


def equivalent_model(optimizer: optim.Optimizer) -> onnx.ModelProto:
    """The model that updates as `optimizer` does, but for the learning rate, which is an input."""
    plain = replace(optimizer, lr=optim.Optimizer.lr, clip_norm=None)
    if plain == optim.SGD():
        return optimizer_model(None, optimizer.clip_norm)
    if isinstance(plain, optim.Adam):
        betas, eps, decay = plain.betas, plain.eps, plain.weight_decay
        if plain in (optim.Adam(betas=betas, eps=eps), optim.AdamW(plain.lr, betas, eps, decay)):
            return optimizer_model(AdamWSettings(*betas, eps, decay), optimizer.clip_norm)
    raise OrtgradError(
        "onnxruntime-training has only plain sgd, adamw, and adam without weight decay, each with "
        "clip_norm, and its schedules are set in the app. Choose one of those with no other "
        "setting than betas and eps, or convert to the default format."
    )


def _tensors(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None)
