"""A Llama with random 4-bit weights, of the operators that onnxruntime-genai's builder writes.

The builder needs the whole model in float32 first. This never holds more than the packed weights.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

BLOCK = 32
MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Decoder:
    """By default, the sizes of Llama 3.2 1B: 1.24 billion parameters, with a tied embedding."""

    layers: int = 16
    width: int = 2048
    inner: int = 8192
    heads: int = 32
    key_heads: int = 8
    tokens: int = 128_256
    positions: int = 2048

    def save(self, path: Path) -> None:
        """`input_ids` and `attention_mask` to `logits`, with the weights in a file beside it."""
        ir.save(_Writer(self).model(), path, external_data=f"{path.name}.data")


class _Writer:
    def __init__(self, sizes: Decoder) -> None:
        self.sizes, self.head_size = sizes, sizes.width // sizes.heads
        self.tape, self.random = ir.tape.Tape(), np.random.default_rng(0)
        rates = 1e4 ** -np.linspace(0, 1, self.head_size // 2, endpoint=False)
        angles = np.outer(range(sizes.positions), rates).astype("f")
        self.rotary = [self.weight(f"{f.__name__}_cache", f(angles)) for f in (np.cos, np.sin)]

    def model(self) -> ir.Model:
        sizes, op, rows = self.sizes, self.tape.op, ["batch", "length"]
        ids, mask = (ir.val(n, ir.DataType.INT64, rows) for n in ("input_ids", "attention_mask"))
        one = self.weight("one", np.array([1]))
        last = op("Sub", [op("ReduceSum", [mask, one], {"keepdims": 0}), one])
        total = op("Gather", [op("Shape", [mask]), self.weight("second", np.array(1))])
        lengths = [op("Cast", [x], {"to": ir.DataType.INT32}) for x in (last, total)]

        levels, scales = self.packed("lm_head", sizes.tokens, sizes.width)
        table = op("Reshape", [levels, self.weight("table", np.array([sizes.tokens, -1]))])
        lookup = {"bits": 4, "block_size": BLOCK, "gather_axis": 0, "quantize_axis": 1}
        x = op("GatherBlockQuantized", [table, ids, scales], lookup, domain=MICROSOFT)
        for layer in range(sizes.layers):
            x = op("Add", [x, self.attention(f"model.layers.{layer}.attn", x, lengths)])
            x = op("Add", [x, self.mlp(f"model.layers.{layer}.mlp", x)])
        logits = self.product("lm_head", self.norm("model.norm", x), levels, scales)
        logits.name, logits.dtype = "logits", ir.DataType.FLOAT
        logits.shape = ir.Shape([*rows, sizes.tokens])
        graph = ir.Graph(
            [ids, mask],
            [logits],
            nodes=self.tape.nodes,
            initializers=self.tape.initializers,
            opset_imports={"": 21, MICROSOFT: 1},
            name="decoder",
        )
        return ir.Model(graph, ir_version=10)

    def attention(self, name: str, x: ir.Value, lengths: list[ir.Value]) -> ir.Value:
        sizes = self.sizes
        outputs = sizes.width + 2 * sizes.key_heads * self.head_size
        qkv = self.linear(f"{name}.qkv_proj", self.norm(f"{name}.norm", x), sizes.width, outputs)
        y, _, _ = self.tape.op_multi_out(
            "GroupQueryAttention",
            [qkv, None, None, None, None, *lengths, *self.rotary],
            {"num_heads": sizes.heads, "kv_num_heads": sizes.key_heads, "do_rotary": 1},
            num_outputs=3,
            domain=MICROSOFT,
        )
        return self.linear(f"{name}.o_proj", y, sizes.width, sizes.width)

    def mlp(self, name: str, x: ir.Value) -> ir.Value:
        width, inner, op = self.sizes.width, self.sizes.inner, self.tape.op
        x = self.norm(f"{name}.norm", x)
        gate, up = (self.linear(f"{name}.{part}_proj", x, width, inner) for part in ("gate", "up"))
        product = op("Mul", [op("Mul", [gate, op("Sigmoid", [gate])]), up])
        return self.linear(f"{name}.down_proj", product, inner, width)

    def norm(self, name: str, x: ir.Value) -> ir.Value:
        scale = self.weight(f"{name}.weight", np.ones(self.sizes.width, "f"))
        return self.tape.op("SimplifiedLayerNormalization", [x, scale], {"epsilon": 1e-5})

    def linear(self, name: str, x: ir.Value, inputs: int, outputs: int) -> ir.Value:
        return self.product(name, x, *self.packed(name, outputs, inputs))

    def product(self, name: str, x: ir.Value, levels: ir.Value, scales: ir.Value) -> ir.Value:
        rows, blocks = scales.shape
        layout = {"N": rows, "K": blocks * BLOCK, "bits": 4, "block_size": BLOCK}
        node = f"/{name.replace('.', '/')}/MatMul_Q4"
        return self.tape.op("MatMulNBits", [x, levels, scales], layout, domain=MICROSOFT, name=node)

    def packed(self, name: str, rows: int, columns: int) -> tuple[ir.Value, ir.Value]:
        shape = rows, columns // BLOCK
        levels = self.random.integers(256, size=(*shape, BLOCK // 2), dtype=np.uint8)
        scales = self.random.standard_normal(shape, np.float32) * (0.1 / columns**0.5)
        prefix = f"{name}.MatMul.weight"
        return self.weight(f"{prefix}_Q4", levels), self.weight(f"{prefix}_scales", scales)

    def weight(self, name: str, array: np.ndarray) -> ir.Value:
        return self.tape.initializer(ir.tensor(array), name)
