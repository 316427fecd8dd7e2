"""Attention in tiles: c/attention.c."""

from gradient_builders.core import COMPOSITE, Node, Tensor
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions

_FUNCTIONS = {"Attention": "attention", "AttentionGradient": "attention_gradient"}


@form(*(f"{COMPOSITE}::{name}" for name in _FUNCTIONS), kernels="cpu")
def in_tiles(node: Node, options: CompileOptions) -> tuple[Tensor, ...] | None:
    if options.half:
        return None
    has = [name in node.attrs["names"] for name in ("allowed", "bias", "row_draws")]
    wants_bias_gradient = len(node.outputs) == 4
    arguments = [*has, node.attrs["is_safe"], wants_bias_gradient]
    return kernels.launch_for(node, "attention.c", _FUNCTIONS[node.op_type], arguments)
