import math

import pytest
from safetensors.numpy import load_file

from ortgrad import optim
from ortgrad.step.layout import GRADIENTS, Layout
from ortgrad.step.options import TaskOptions
from ortgrad.step.step import Step
from ortgrad.step.task import Task
from ortgrad.step.update import WEIGHT
from tests.released import runs


def step_of(optimizer, accumulate=1, **arguments):
    options = TaskOptions(**arguments)
    task = Task(options.load(runs.model()), "cross_entropy", options)
    return Step(task, optimizer, accumulate=accumulate)


def test_it_declares_what_a_released_checkpoint_holds(request):
    stored = load_file(request.config.rootpath / "tests/released/6846fe9/cut_short.safetensors")
    optimizer = optim.AdamW(0.01, schedule=optim.Schedule("linear"))
    layout = Layout(step_of(optimizer, 2, precision="fp16", freeze="shift"))
    shapes = {name: x.shape for name, x in stored.items() if not name.endswith(".best")}
    assert {name: entry.shape for name, entry in layout.saved.items()} == shapes
    assert "shift" in layout.names("frozen") and layout.names("statistic") == ["mean", "variance"]


@pytest.mark.parametrize("alignment", [1, 256])
def test_a_segments_buffers_line_up_with_its_gradients(alignment):
    groups = {"table": optim.SparseAdam(), "b2": optim.Adam()}
    step = step_of(optim.SGD(0.1, momentum=0.9, groups=groups))
    layout = Layout(step, alignment)
    assert [s.parameters for s in layout.segments if s.start is None] == [["table"]]
    for segment in layout.segments:
        for name in segment.parameters:
            offset = layout.entries[name].offset
            slots = {layout.entries[step.state_name(name, s)].offset for s in segment.buffers}
            assert slots == {offset} and offset * 4 % alignment == 0
            assert offset + math.prod(runs.SHAPES[name]) <= layout.sizes[segment.buffers[WEIGHT]]
            if segment.start is not None:
                gradient = layout.entries[step.gradient_name(name)]
                assert (gradient.buffer, gradient.offset) == (GRADIENTS, segment.start + offset)
