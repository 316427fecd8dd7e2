"""Seeded random programs of nested If, Loop and Scan, against finite differences.

Bodies return their inputs, outer tensors and one tensor twice, and leave other things unused.
"""

import itertools
import random

import numpy as np
import onnx
import pytest

from tests.gradient_builders.sample import floats
from tests.oracle import assert_gradients

MATRIX = "double[?,?]"
PLAIN = [
    "Tanh({0})",
    "Sigmoid({0})",
    "Transpose({0})",
    "Reshape({0}, square)",
    "Mul({0}, {1})",
    "Mul({0}, {1})",
    "Sub({0}, {1})",
    "MatMul({0}, w)",
    "Gemm<transA = 1>(w, {0})",
    "Gemm<transB = 1, alpha = 0.5>({0}, {1})",
]


class Program:
    """Its matrices are 2 by 2, and its stacks hold two of them."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), itertools.count()

    def names(self, count):
        return [f"t{next(self.numbers)}" for _ in range(count)]

    def pick(self, names, count):
        return self.random.choices(names, [(i + 1) ** 2 for i in range(len(names))], k=count)

    def block(self, matrices, stacks, depth, count):
        """Some nodes, and the names of `count` results."""
        matrices, stacks, lines = list(matrices), list(stacks), []
        nested_at = self.random.randrange(3) if depth else None
        for position in range(4):
            if position == nested_at or (depth == 2 and position == 3):
                line, new, stacked = self.nested(matrices, stacks, depth - 1)
                matrices += [*new, *(total := self.names(len(stacked)))]
                stacks += stacked
                pairs = zip(total, stacked, strict=True)
                lines += [line, *(f"{t} = Gather({s}, last)" for t, s in pairs)]
            else:
                formula = self.random.choice(PLAIN).format(*self.pick(matrices, 2))
                matrices += self.names(1)
                lines.append(f"{matrices[-1]} = {formula}")
        results = self.names(count)
        pairs = zip(results, self.pick(matrices, count), strict=True)
        return "\n".join([*lines, *(f"{y} = Identity({x})" for y, x in pairs)]), results

    def body(self, formals, matrices, stacks, depth, count, loop=False):
        text, results = self.block([*matrices, *formals], stacks, depth, count)
        inputs, outputs = ([f"{MATRIX} {name}" for name in part] for part in (formals, results))
        if loop:
            index, going, on, row = self.names(4)
            inputs, outputs = [f"int64 {index}", f"bool {going}", *inputs], [f"bool {on}", *outputs]
            text = f"{on} = Identity({going}) {row} = Gather({stacks[-1]}, {index}) " + (
                text.replace(f"({formals[0]},", f"({row},", 1)
            )
        return f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {text} }}"

    def nested(self, matrices, stacks, depth):
        kind = self.random.choice(["If", "Loop", "Scan", "Scan"])
        new, stacked = self.names(2), self.names(kind != "If")
        results, state = ", ".join(new + stacked), ", ".join(self.pick(matrices, 2))
        if kind == "If":
            then, otherwise = (self.body([], matrices, stacks, depth, 2) for _ in range(2))
            condition = self.random.choice(["yes", "no"])
            call = f"If({condition}) <then_branch = {then}, else_branch = {otherwise}>"
        elif kind == "Loop":
            body = self.body(self.names(2), matrices, stacks, depth, 3, loop=True)
            call = f'Loop(two, "", {state}) <body = {body}>'
        else:
            ways = self.random.choices([0, 1], k=3)
            call = (
                f"Scan({state}, {', '.join(self.pick(stacks, 2))}) <num_scan_inputs = 2, "
                f"scan_input_directions = {ways[:2]}, scan_output_directions = {ways[2:]}, "
                f"body = {self.body(self.names(4), matrices, stacks, depth, 3)}>"
            )
        return f"{results} = {call}", new, stacked


def assert_program(seed, depth, order):
    text, (y, z) = Program(seed).block(["w", "x"], ["xs"], depth, 2)
    models = [
        onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
            g (double[{n},{n}] x, double[2,2] w, double[{n},{n},{n}] xs, bool yes, bool no, int64
                two)
            => ({MATRIX} {y}, {MATRIX} {z}) <int64[2] square = {{2, 2}}, int64 last = {{-1}}>
            {{ {text} }}""")
        for n in ("2", "?")
    ]
    shapes = {"x": (2, 2), "w": (2, 2), "xs": (2, 2, 2)}
    feed = {
        name: floats(*shape, low=-0.9, high=0.9, salt=len(name) + ord(name[0])).astype(float)
        for name, shape in shapes.items()
    }
    feed |= {"yes": np.array(True), "no": np.array(False), "two": np.array(2)}
    assert_gradients(models, feed, order=order)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "depth", "order"), [*((seed, 1, 2) for seed in range(10)), (10, 2, 1), (11, 2, 1)]
)
def test_random_program(seed, depth, order):
    assert_program(seed, depth, order)
