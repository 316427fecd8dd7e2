import weakref

import numpy as np
import pytest

from gradient_builders.errors import OrtgradError
from ortgrad.runtime import Buffer, Session
from tests.runtime.graphs import ADD, parse


def floats(*values):
    return np.array(values, np.float32)


@pytest.fixture
def add(place):
    return Session(ADD, place, threads=1)


def test_views_are_updated_in_place_from_their_present_contents(add, place):
    flat, (a, b) = Buffer.joined([(2,), (2,)], np.float32, place)
    binding = add.bind({"a": a, "b": b}, {"y": a})
    for step in (floats(1, 2), floats(10, 20)):
        b.copy_from(step)
        assert binding.run() == {}
    assert flat.numpy().tolist() == [11, 22, 10, 20]


def test_a_bound_array_is_read_at_each_run(add):
    a = floats(1)
    binding = add.bind({"a": a, "b": floats(1)}, {"y": None})
    a[0] = 5
    assert binding.run()["y"].item() == 6


def test_new_outputs_are_never_reused(add):
    binding = add.bind({"a": floats(1), "b": floats(1)}, {"y": None})
    results = [binding.run()["y"]]
    for a in (floats(2), floats(3, 4)):
        binding.bind_inputs({"a": a})
        results.append(binding.run()["y"])
    assert [y.numpy().tolist() for y in results] == [[2], [3], [4, 5]]


def test_a_result_outlives_its_session_and_holds_no_input(place):
    a = floats(1, 2)
    alive = weakref.ref(a)
    y = Session(ADD, place, threads=1).run_on_device({"a": a, "b": a})["y"]
    del a
    assert alive() is None
    assert y.numpy().tolist() == [2, 4]


def test_outputs_that_no_node_computes_are_still_copies(place):
    text = "(float[1] x) => (float[1] x, float[1] w, float[1] y) { y = Identity(x) }"
    session = Session(parse(text, w=floats(7)), place, threads=1)
    x = floats(3)
    for _ in range(2):
        bound = {name: Buffer.zeros([1], np.float32, place) for name in session.outputs}
        session.bind({"x": x}, bound).run()
        for results in (bound, session.run_on_device({"x": x}), session.run({"x": x})):
            assert {name: r.item() for name, r in results.items()} == {"x": 3, "w": 7, "y": 3}
            for result in results.values():
                result.copy_from(floats(0)) if isinstance(result, Buffer) else result.fill(0)


def test_mistakes_are_named_and_the_binding_still_works(add, place):
    with pytest.raises(OrtgradError, match='"y" must be float32'):
        add.bind({}, {"y": Buffer.zeros([1], np.int64, place)})
    y = Buffer.zeros([1], np.float32, place)
    binding = add.bind({"a": floats(1)}, {"y": y})
    with pytest.raises(OrtgradError, match='needs a value for "b"'):
        binding.run()
    binding.bind_inputs({"b": floats(1, 2)})
    with pytest.raises(OrtgradError, match=r"(?i)shape"):
        binding.run()
    binding.bind_inputs({"b": floats(2)})
    binding.run()
    assert y.item() == 3
