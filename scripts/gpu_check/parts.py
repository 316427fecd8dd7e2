"""What the check runs, most telling first."""

from dataclasses import dataclass

from scripts.benchmark.worker import ROOT


@dataclass(frozen=True)
class Part:
    """Some tests, or without any the benchmark.

    Attributes:
        seconds: Its share, among the parts that take turns. What it leaves goes to the next.
        tests: Of these, those that take the `device` fixture.
        kernels: "native" kernels skip their trials, so that a wrong one fails and is not replaced.
        workers: If given, it has no more, and runs beside the other parts from the start.
        patience: The seconds for one test, or for one answer of an engine.
        sanitizer: The tool of compute-sanitizer that watches it.
    """

    title: str
    seconds: int
    tests: tuple[str, ...] = ()
    kernels: str = "portable"
    workers: int = 0
    patience: int = 90
    sanitizer: str = ""


_STEPS = ("tests/gpu/test_steps.py",)
_NETWORKS = ("tests/regression/test_device.py", "tests/gpu/test_networks.py")
_TRIALS = ("tests/gpu/test_trials.py",)
_KERNELS = tuple(
    sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tests/compiler/test_cuda_*.py"))
)
# It takes 16 GB of the card, which three parts at once could not have beside `full-size`.
_LARGEST = "tests/compiler/test_cuda_loops.py::test_rows_may_lie_over_four_gigabytes_apart"


def _sanitized(subject: str, tool: str, *choice: str) -> Part:
    title = f"The native kernels' {subject}, under compute-sanitizer"
    return Part(title, 200, (*_KERNELS, *choice), "native", workers=3, patience=240, sanitizer=tool)


PARTS = {
    "steps": Part("Steps of small models, with each loss, optimizer and precision", 45, _STEPS),
    "networks": Part(
        "Each network's gradients and replayed steps, against the CPU's", 70, _NETWORKS
    ),
    "kernels": Part(
        "Native kernels: their trials, their tests, and the steps and networks with them",
        170,
        (*_TRIALS, *_KERNELS, *_STEPS, *_NETWORKS),
        "native",
    ),
    "jobs": Part(
        "`ortgrad train` from file to file, with the default kernels",
        125,
        ("tests/gpu/test_jobs.py", *_TRIALS),
        "auto",
        patience=180,
    ),
    "operators": Part(
        "Every operator, against finite differences on the CPU",
        110,
        ("tests/gradient_builders/test_samples.py",),
    ),
    "edges": Part(
        "Buffers, kinks, and operators in float16 and float64",
        50,
        (
            "tests/runtime",
            "tests/function",
            "tests/gradient_builders/test_dropout.py",
            "tests/gradient_builders/test_kinks.py",
            "tests/gradient_builders/test_precisions.py",
        ),
    ),
    "ranks": Part(
        "One rank, whose gradients go through NCCL",
        40,
        ("tests/gpu/test_ranks.py",),
        "native",
        workers=1,
    ),
    "full-size": Part(
        "Each tensor's gradient in the benchmark's rows, against PyTorch's",
        300,
        ("tests/gpu/test_full_size.py",),
        "native",
        workers=1,  # one row can need half of the card's memory
        patience=240,
    ),
    "memcheck": _sanitized("accesses to memory", "memcheck"),
    "racecheck": _sanitized("races in shared memory", "racecheck", "--deselect", _LARGEST),
    "speed": Part("Speed beside PyTorch", 400, kernels="native", patience=180),
}
VALUES = [name for name, part in PARTS.items() if part.tests]
WORKLOADS = ["resnet50", "bert-base", "llama-1b-lora"]
ENGINES = ["native-bf16", "eager-bf16", "compile-bf16"]  # the slowest to start comes last
