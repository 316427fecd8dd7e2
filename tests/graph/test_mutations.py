"""Whatever is done to a model, the result is a gradient graph or an `OrtgradError`."""

import contextlib
import random

import numpy as np
import onnx
import pytest

import ortgrad
from tests.graph.test_save import EVERYWHERE
from tests.graphs import normal, parse

OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})
NUMBERS = [-(2**62), -3, -1, 0, 1, 2, 3, 7, 2**31, 2**62]
MODELS = {
    "functions": onnx.parser.parse_model(EVERYWHERE.replace("@", "0.75")),
    "images": parse(
        """m (float[n,2,6,6] x) => (float[n,8] y) {
            c = Conv<pads = [1, 1, 1, 1], strides = [1, 1]>(x, w, b)
            d = BatchNormalization<epsilon = 0.01>(c, b, b, mean, mean)
            e = MaxPool<kernel_shape = [3, 3], strides = [3, 3]>(d)
            f = Flatten<axis = 1>(e) y = Softmax<axis = 1>(f) }""",
        11,
        w=normal(2, 2, 3, 3),
        b=normal(2),
        mean=normal(2) ** 2,
    ),
    "tokens": parse(
        """m (int64[n,t] ids) => (float[n,4] y) {
            e = Gather<axis = 0>(table, ids) l = LayerNormalization<axis = -1>(e, scale)
            a, b = Split<axis = 2, num_outputs = 2>(l) c = Concat<axis = 2>(b, a)
            r = Reshape(c, shape) s = Transpose<perm = [1, 0, 2]>(r)
            first = ReduceMean<keepdims = 0>(r, axes)
            y = Scan<num_scan_inputs = 1, body = g (float[n,4] h, float[n,4] i) => (float[n,4] o) {
                p = Mul(h, i) o = Tanh(p) }>(first, s) }""",
        table=normal(5, 4),
        scale=normal(4),
        shape=np.array([0, -1, 4]),
        axes=np.array([1]),
    ),
}


def fields(message):
    """Every place in a protobuf that holds something: the message, and its field."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from fields(child)


def mutate_field(model, rng):
    places = list(fields(model))
    message, field = rng.choice(places)
    old = getattr(message, field.name)
    texts = [getattr(m, f.name) for m, f in places if f.name in ("input", "output")]
    names = [name for listed in texts for name in listed if isinstance(name, str)]

    def changed(value):
        if isinstance(value, str):
            return rng.choice(OPERATORS if field.name == "op_type" else ["", *names])
        if isinstance(value, bytes):
            return np.resize(rng.choices(NUMBERS, k=3), len(value) // 8).tobytes()
        return type(value)(rng.choice(NUMBERS))

    with contextlib.suppress(ValueError):  # the number does not fit the field
        if isinstance(old, str | bytes | int | float):
            setattr(message, field.name, changed(old))
        elif hasattr(old, "ListFields"):
            message.ClearField(field.name)
        elif field.message_type or rng.random() < 0.3:
            del old[rng.randrange(len(old))]
        else:
            old[rng.randrange(len(old))] = changed(old[0])


def mutant(name, seed):
    rng = random.Random(f"{name} {seed}")
    data = bytearray(MODELS[name].SerializeToString())
    if seed % 4 == 0:
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        return bytes(data)
    model = onnx.load_from_string(bytes(data))
    for _ in range(rng.randint(1, 2)):
        mutate_field(model, rng)
    return model.SerializeToString()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_mutated_model_is_differentiated_or_refused(name):
    assert ortgrad.gradient_graph(MODELS[name]).grads
    outcomes = set()
    for seed in range(250):
        try:
            outcomes.add(bool(ortgrad.gradient_graph(mutant(name, seed)).model.graph.output))
        except ortgrad.OrtgradError:
            outcomes.add(False)
    assert outcomes == {True, False}
