"""The real cuDNN builds every graph of the zoo and of the benchmark, for described cards."""

import itertools
from unittest import mock

import numpy as np
import pytest

from gradient_builders import traits
from gradient_builders.core import DataType, Spec, placeholder
from gradient_builders.core.ops import emit_like
from gradient_builders.core.targets import Gpu
from models.zoo import ARCHITECTURES
from ortgrad import OrtgradError
from ortgrad.compiler import kernels
from ortgrad.compiler.kernels import cudnn
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import Compiled
from ortgrad.graph.graph import Graph
from ortgrad.runtime import session_options
from ortgrad.sessions import open_session
from scripts import described_card
from scripts.benchmark.workloads import WORKLOADS, Workload
from scripts.estimate import steps
from tests.compiler.emulation import emulated_cuda

pytestmark = pytest.mark.slow

CARDS = (80, 89, 90, 120)
LABELS = {"unet": (16, 16), **dict.fromkeys(["gpt2", "llama", "t5", "whisper"], (9,))}
NETWORKS = {
    **{
        f"zoo {name}": Workload(name, network, 2, (3, *LABELS.get(name, ())), length=9)
        for name, network in ARCHITECTURES.items()
        if name not in ("mlp", "lstm_tagger")
    },
    **{
        name: steps.shallow(w)
        for name, w in WORKLOADS.items()
        if "mlp" not in name and name != "lstm"
    },
}
PLANS = {}  # networks share many


def problems_of(workload):
    """What the step's kernels ask for. Each gets as far as planning, so no memory is touched."""
    asked = {}

    def record(host, problem, *_, **__):
        asked[repr(problem)] = host, problem
        raise NotImplementedError("only the problem is wanted")

    with emulated_cuda(), mock.patch.object(cudnn, "plan", record):
        step = steps.compiled_step(workload, Gpu(90, cuda_version=0, tf32=True))
        launches = {}
        for node in step.nodes:
            if node.domain == traits.KERNELS and isinstance(
                kernels.kernel_of(node).helpers, cudnn.Functions
            ):
                launches[(*node.attrs.values(), *map(step.shape, node.inputs))] = node
        for node in launches.values():
            feeds = {
                f"x{i}": np.zeros(step.shape(x), x.dtype.numpy()) for i, x in enumerate(node.inputs)
            }
            inputs = {
                n: placeholder(Spec(DataType.from_numpy(x.dtype), x.shape), n)
                for n, x in feeds.items()
            }
            graph = Graph(inputs, {"y": emit_like(node, [*inputs.values()]).outputs[0]})
            session = open_session(Compiled(graph, CompileOptions()), session_options("cpu"))
            with pytest.raises(OrtgradError, match="only the problem is wanted"):
                session.run(feeds)
    return list(asked.values())


def built(host, problem, card):
    if (key := repr((problem, card))) not in PLANS:
        PLANS[key] = described_card.plan(host, problem, card)
    return PLANS[key]


@pytest.mark.parametrize("name", NETWORKS)
def test_every_graph_is_built_for_each_card(name):
    problems = problems_of(NETWORKS[name])
    assert problems
    for (host, problem), card in itertools.product(problems, CARDS):
        plan = built(host, problem, card)
        assert cudnn._recipe(plan, kernels.cuda_source(host))["count"] >= 3
        if name in ("bert-base", "gpt2", "llama-1b-lora"):
            scores = problem["batch"] * problem["heads"] * problem["queries"] * problem["keys"]
            assert plan["workspace_size"] < 2 * scores
        # No room for a transposed copy. Smaller cards split the sums, and 3 channels are padded.
        if name == "resnet50" and card == 90 and problem["x"][3] > 3:
            assert plan["workspace_size"] < max(np.prod(problem[x][:4]) for x in "xy")


def test_the_other_types_and_options_are_built():
    """The networks are in bf16, and have neither dropout nor windows nor wide heads."""
    for host, problem in problems_of(NETWORKS["zoo unet"]):
        for dtype, tf32, card in [
            (DataType.FLOAT16, 1, 75),
            (DataType.FLOAT, 0, 89),
            (DataType.FLOAT, 1, 120),
        ]:
            layer = problem["layer"] | {"allows_tf32": tf32}
            assert built(host, problem | {"type": int(dtype), "layer": layer}, card)
    for (host, problem), card in itertools.product(problems_of(NETWORKS["zoo llama"]), CARDS):
        layer = problem["layer"] | {"dropout": kernels.to_bits(0.1), "behind": 20, "ahead": 3}
        sizes = dict.fromkeys(["size", "value_size"], 256 if card == 90 else 128)
        assert built(host, problem | sizes | {"type": int(DataType.FLOAT16), "layer": layer}, card)


def test_cudnn_can_refuse():
    host, problem = problems_of(NETWORKS["zoo vit"])[0]
    with pytest.raises(OrtgradError, match="NotSupported"):
        built(host, problem, 75)
