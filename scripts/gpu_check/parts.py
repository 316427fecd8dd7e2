"""What the check runs, most telling first."""

from dataclasses import dataclass

from scripts.benchmark.workloads import GPU_SIZED


@dataclass(frozen=True)
class Part:
    title: str
    seconds: int  # its share of the whole; what it leaves goes to the next
    tests: tuple[str, ...] = ()  # of these, those that take the `device` fixture
    kernels: str = "portable"


PARTS = {
    "steps": Part(
        "Steps of small models, with each loss, optimizer and precision",
        50,
        ("tests/gpu/test_steps.py",),
    ),
    "networks": Part(
        "Each network's gradients and replayed steps, against the CPU's",
        70,
        ("tests/regression/test_device.py", "tests/gpu/test_networks.py"),
    ),
    "kernels": Part(
        "Native kernels against their definitions, and the steps and networks with them",
        100,
        (
            "tests/compiler/test_cuda_kernels.py",
            "tests/gpu/test_steps.py",
            "tests/regression/test_device.py",
            "tests/gpu/test_networks.py",
        ),
        kernels="native",
    ),
    "jobs": Part("`ortgrad train`, from file to file", 60, ("tests/gpu/test_jobs.py",)),
    "operators": Part(
        "Every operator, against finite differences on the CPU",
        60,
        ("tests/gradient_builders/test_samples.py",),
    ),
    "speed": Part("Speed beside PyTorch", 220),
    "edges": Part(
        "Buffers, kinks, and operators in float16 and float64",
        20,
        (
            "tests/runtime",
            "tests/function",
            "tests/gradient_builders/test_dropout.py",
            "tests/gradient_builders/test_kinks.py",
            "tests/gradient_builders/test_precisions.py",
        ),
    ),
}
WORKLOADS = [*GPU_SIZED, "minilm"]  # on that one, launching kernels should take most of the time
# In pairs, so that a run that is cut short still compares.
ENGINES = ["native-bf16", "eager-bf16", "native", "eager", "ortgrad-bf16", "ortgrad"]
