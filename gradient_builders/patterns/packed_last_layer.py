"""A quantized layer whose many logits only a cross entropy reads."""

from gradient_builders.core import COMPOSITE, PatternContext, Tensor, pattern
from gradient_builders.core.schemas import MICROSOFT
from gradient_builders.packed import Packing
from gradient_builders.patterns.last_layer import before_reshaping, last_layer


@pattern("CrossEntropy", domain=COMPOSITE, kernels=["cpu"])
def packed_last_layer(
    ctx: PatternContext, logits: Tensor, *per_row: Tensor, axis: int
) -> Tensor | None:
    """Unpacked at once, its weight takes less memory than the logits and their gradient would."""
    passed = ctx.sole_producer(before_reshaping(ctx, logits), "StraightThrough", domain=COMPOSITE)
    layer = passed and ctx.producer(passed.input(), "MatMulNBits", domain=MICROSOFT)
    if not layer or not (packing := Packing.of(layer)) or axis not in (-1, logits.rank - 1):
        return None
    in_floats = packing.product(*layer.inputs, at_once=True)  # type: ignore[arg-type]
    return last_layer(ctx, in_floats, *per_row, axis=-1)
