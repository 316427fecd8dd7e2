"""Where a sample's forward model runs on the device without a copy, so does its gradient."""

from fnmatch import fnmatchcase

import numpy as np
import pytest

import ortgrad
from ortgrad import OrtgradError
from ortgrad.graph.normalize import load
from ortgrad.runtime import Buffer, Session, SessionOptions
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.program import Program
from tests.cuda.observe import placement, trace
from tests.gradient_builders.samples import all_samples
from tests.oracle import is_float

SAMPLES = all_samples()

# The exceptions, by cause. These may have copies whatever the shapes.
ALWAYS = {
    "The host decides how often a loop runs, and indexes the sequences that it saves.": (
        "Loop-* Scan-7 Scan-9 SequenceInsert-* SequenceConstruct-0"
    ),
    "A setting is an input, which both the host and the device must read.": (
        "Dropout-1 Pad-2 Slice-8 Slice-9 Slice-10 Tile-1 "
        "Resize-12 Resize-13 Resize-14 Resize-15 Resize-16"
    ),
    "The number of samples depends on the boxes, which are on the device.": "RoiAlign-1",
}
# These may have them only where no size at all is known, not even a width.
WITHOUT_SIZES = {
    "A subgraph finds the axes of a broadcast from captured sizes, which are on the device.": (
        "If-2 Scan-* SequenceConstruct-* LinearAttention-0 RNN-1 GRU-2 LSTM-2"
    ),
    "Slicing a shape by the length of an index tuple puts it on the device.": (
        "GatherND-* ScatterND-*"
    ),
    "The runtime puts arithmetic on a setting that is an input on the device.": (
        "CenterCropPad-* Pad-3"
    ),
}


def excuse(name, dynamic):
    for cause, globs in (ALWAYS | WITHOUT_SIZES if dynamic else ALWAYS).items():
        if any(fnmatchcase(name, glob) for glob in globs.split()):
            return cause
    return None


def stays_on_the_device(model):
    try:
        placed = placement(model)
    except OrtgradError:  # a form that only ortgrad can run
        return False
    return placed.cuda and not placed.copies


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", SAMPLES)
def test_the_gradient_adds_no_copy(name, dynamic):
    sample = SAMPLES[name]
    if not stays_on_the_device(model := sample.model(dynamic)):
        pytest.skip("the forward model does not stay on the device")
    wrt = [name for name, x in sample.feed().items() if is_float(x)]
    placed = placement(ortgrad.gradient_graph(model, wrt=wrt, target="cuda").to_ir())
    if placed.copies and (cause := excuse(name, dynamic)):
        pytest.xfail(cause)
    assert not placed.copies, placed


@pytest.mark.parametrize("name", [name for name in SAMPLES if name.endswith("-0")])
def test_what_is_captured_does_nothing_that_a_replay_would_leave_out(name, cuda, caplog):
    """The driver lets some such calls pass, so they must be foreseen."""
    sample, wrt = SAMPLES[name], [n for n, x in SAMPLES[name].feed().items() if is_float(x)]
    built = ortgrad.gradient_graph(sample.model(), wrt=wrt, seed_with_ones=True, target="cuda")
    try:
        expected = Session(built.to_ir(), threads=1).run(sample.feed())
    except OrtgradError:
        pytest.skip("the runtime cannot run it")
    outputs = {n: Buffer.from_numpy(np.asarray(y), cuda) for n, y in expected.items()}
    program = Program(
        load(built.to_ir()), Backend(SessionOptions(cuda, 1)).session, outputs, outputs, replay=True
    )
    if program.session.cuda_graph:
        with trace() as seen:
            program.run(sample.feed())
        assert seen.fault == []
    assert "without a CUDA graph" in caplog.text or seen.capture
