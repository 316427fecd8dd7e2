"""Where a sample's forward model runs on the device without a copy, so does its gradient.

The lists of exceptions are exact: a listed sample that starts to work fails its test.
"""

from fnmatch import fnmatchcase

import numpy as np
import pytest

import ortgrad
from ortgrad import OrtgradError
from ortgrad.graph.normalize import load
from ortgrad.runtime import Buffer, Session, SessionOptions
from ortgrad.runtime.binding import RECORDINGS_SURVIVE_OTHER_RUNS
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.program import Program
from tests.cuda.observe import placement, trace
from tests.gradient_builders.samples import all_samples
from tests.oracle import is_float

SAMPLES = all_samples()
FIRST_SAMPLES = [name for name in SAMPLES if name.endswith("-0")]
ON_CUDA_12 = not RECORDINGS_SURVIVE_OTHER_RUNS  # the wheel of CUDA12=1

# The runtime runs some of the forward model on the host, or cannot load it as it is.
FORWARD_ON_THE_HOST = """
    Acos-* Acosh-* AffineGrid-* ArrayFeatureExtractor-* Asin-* Asinh-* Atan-* Atanh-* Attention-16
    BatchNormalization-[23] Binarizer-* Celu-* Col2Im-* ConvTranspose-[145] Cosh-* CumProd-* DFT-*
    Det-* Expm1-* FeatureVectorizer-* FusedConv-* FusedGemm-* GRU-[0134567] GatherND-3 GeGLU-*
    Gemm-4 GlobalLpPool-* GroupQueryAttention-* GroupedMatMul-* Hardmax-* Imputer-* LSTM-[13456]
    LinearClassifier-* LinearRegressor-* Log1p-* LogCumSumExp-* Loop-7 LpPool-* MaxRoiPool-*
    MaxUnpool-* Mean-* MeanVarianceNormalization-* Normalizer-* Optional-* RNN-[2345] STFT-*
    Scaler-* ScatterElements-6 ScatterND-5 SequenceAt-* SequenceInsert-[23] SequenceMap-* Sinh-*
    QMoE-* SplitToSequence-* SwiGLU-* Tan-* Unique-*
"""
FORWARD_ON_THE_HOST_WITHOUT_SIZES = "EmbedLayerNormalization-*"

# Gradients that have copies whatever the shapes, by cause.
ALWAYS = {
    "The host decides how often a loop runs, and indexes the sequences that it saves.": (
        "Loop-[0125689] Scan-[79] SequenceInsert-[14] SequenceConstruct-0"
    ),
    "A setting is an input, which both the host and the device must read.": (
        "Dropout-1 Pad-2 Slice-8 Slice-9 Slice-10 Tile-1 "
        "Resize-12 Resize-13 Resize-14 Resize-15 Resize-16"
    ),
    "The host reads where each expert's tokens lie, to slice them.": "MoE-*",
    "The number of samples depends on the boxes, which are on the device.": "RoiAlign-1",
}
# Gradients that have copies only where no size at all is known, not even a width.
WITHOUT_SIZES = {
    "A subgraph finds the axes of a broadcast from captured sizes, which are on the device.": (
        "If-2 Loop-[34] Scan-[012468] SequenceConstruct-[12] RNN-1 GRU-2 LSTM-2 "
        "LinearAttention-[0124] GatedDeltaNet-0"
    ),
    "Slicing a shape by the length of an index tuple puts it on the device.": (
        "GatherND-[01] ScatterND-[01234]"
    ),
    "The runtime puts arithmetic on a setting that is an input on the device.": (
        "CenterCropPad-* Pad-3"
    ),
}
# Gradients that no CUDA graph records, by the words of the warning that says so.
NOT_CAPTURED = {
    "the host runs the subgraph": (
        "If-0 Loop-0 Scan-0 CumProd-0 LinearAttention-0 LogCumSumExp-0 RNN-0 GRU-0 LSTM-0 "
        "SequenceConstruct-0 GatedDeltaNet-0"
    ),
    "some of its nodes run on the host": (
        "Sinh-0 Cosh-0 Tan-0 Asin-0 Acos-0 Atan-0 Asinh-0 Acosh-0 Atanh-0 Celu-0 Det-0 STFT-0 "
        "MaxRoiPool-0 LpPool-0 GlobalLpPool-0 MaxUnpool-0"
    ),
    "is copied between host and device": "Hardmax-0 Mean-0 AffineGrid-0 Col2Im-0 DFT-0",
    "depends on the data": "Compress-0 Unique-0 MoE-0 QMoE-0",
}
if ON_CUDA_12:
    FORWARD_ON_THE_HOST += """
        CausalConvWithState-0 LinearAttention-0 LpNormalization-[01] Mod-1 ReduceMax-[1234]
        ReduceMin-0 NegativeLogLikelihoodLoss-1 SoftmaxCrossEntropyLoss-1 SpaceToDepth-1 Swish-0
    """
    ALWAYS["This wheel runs a node of the gradient on the host."] = "ReduceMax-0"
    NOT_CAPTURED["needs onnxruntime-gpu 1.32"] = "GatherND-0 ScatterND-0"


def is_listed(name, globs):
    return any(fnmatchcase(name, glob) for glob in globs.split())


def cause_of(name, causes):
    return next((cause for cause, globs in causes.items() if is_listed(name, globs)), None)


def stays_on_the_device(model):
    try:
        placed = placement(model)
    except OrtgradError:  # a form that only ortgrad can run
        return False
    return bool(placed.cuda) and not placed.copies


def test_every_exception_names_a_sample():
    lists = [FORWARD_ON_THE_HOST, FORWARD_ON_THE_HOST_WITHOUT_SIZES]
    lists += [*ALWAYS.values(), *WITHOUT_SIZES.values(), *NOT_CAPTURED.values()]
    globs = " ".join(lists).split()
    assert [glob for glob in globs if not any(fnmatchcase(n, glob) for n in SAMPLES)] == []


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", SAMPLES)
def test_the_gradient_adds_no_copy(name, dynamic, request):
    sample = SAMPLES[name]
    on_the_host = is_listed(name, FORWARD_ON_THE_HOST) or (
        dynamic and is_listed(name, FORWARD_ON_THE_HOST_WITHOUT_SIZES)
    )
    model = sample.model(dynamic)
    assert stays_on_the_device(model) != on_the_host
    if on_the_host:
        pytest.skip("the forward model does not stay on the device")
    wrt = [name for name, x in sample.feed().items() if is_float(x)]
    placed = placement(ortgrad.gradient_graph(model, wrt=wrt, target="cuda").to_ir())
    if cause := cause_of(name, ALWAYS | WITHOUT_SIZES if dynamic else ALWAYS):
        request.applymarker(pytest.mark.xfail(reason=cause, strict=True))
    assert not placed.copies, placed


@pytest.mark.parametrize("name", FIRST_SAMPLES)
def test_what_is_captured_does_nothing_that_a_replay_would_leave_out(name, cuda, caplog):
    """The driver lets some such calls pass, so they must be foreseen."""
    sample, wrt = SAMPLES[name], [n for n, x in SAMPLES[name].feed().items() if is_float(x)]
    built = ortgrad.gradient_graph(sample.model(), wrt=wrt, seed_with_ones=True, target="cuda")
    expected = Session(built.to_ir(), threads=1).run(sample.feed())
    outputs = {n: Buffer.from_numpy(np.asarray(y), cuda) for n, y in expected.items()}
    program = Program(
        load(built.to_ir()), Backend(SessionOptions(cuda, 1)).session, outputs, outputs, replay=True
    )
    with trace() as seen:
        if program.session.cuda_graph:
            program.run(sample.feed())
    assert seen.fault == []
    if cause := cause_of(name, NOT_CAPTURED):
        assert not seen.capture
        assert "without a CUDA graph" in caplog.text and cause in caplog.text
    else:
        assert seen.capture, caplog.text
        assert "without a CUDA graph" not in caplog.text
