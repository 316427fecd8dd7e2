"""Every constant, struct, slot and function that we declare by hand, against its maker's header."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda.headers import in_c, in_python, names
from tests.cuda.headers.compiler import failed

ROOT = Path(__file__).parents[2]
FOLDERS = [ROOT / name for name in ("ortgrad", "scripts", "tests/compiler/emulation")]
C_SOURCES = [
    path
    for folder in FOLDERS
    for path in sorted(folder.rglob("*"))
    if path.suffix in (".c", ".cc", ".cu", ".cuh", ".h")
]
MODULES = [
    path
    for path in sorted((ROOT / "ortgrad").rglob("*.py"))
    if re.search(r"^(import|from) ctypes\b", path.read_text(), re.M)
]


@pytest.fixture(scope="module", autouse=True)
def headers():
    if "REAL_HEADERS" not in os.environ:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("The headers come with CUDA 13's wheels, and from conda-forge through micromamba.")


@pytest.fixture(scope="module")
def calls():
    command = [sys.executable, "-m", "tests.cuda.headers.calls"]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


def namespace(path):
    """What a module defines, and not what it imports."""
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    imports = " ".join(re.findall(r"^from \S+ import (\([^)]*|.*)", path.read_text(), re.M))
    return {name: x for name, x in vars(module).items() if name not in re.findall(r"\w+", imports)}


def enumerators():
    pairs = ((path, name) for path in MODULES for name in in_python.numbers(namespace(path)))
    return {names.theirs(path.name, name) for path, name in pairs}


def assert_hold(assertions):
    if wrong := failed(assertions):
        pytest.fail(f"These differ from the headers: {', '.join(sorted(wrong))}")


def test_every_declaration_is_the_header_s():
    """A number of our own that fails here belongs in headers/names.py."""
    found = [a for path in C_SOURCES for a in in_c.assertions(path.name, path.read_text())]
    found += [a for path in MODULES for a in in_python.assertions(path.name, namespace(path))]
    assert_hold(found)


def test_every_call_from_python_passes_what_the_header_asks_for(calls):
    named = set().union(*(in_python.functions_named(path.read_text()) for path in MODULES))
    for_kernels = {"cuLaunchKernel", "cublasGemmEx", "cublasCreate_v2"}  # only their addresses
    assert named - {function for function, *_ in calls} <= for_kernels, "extend calls.exercise"
    assert_hold([*in_python.call_assertions(calls, enumerators())])


def edited(file, old, new):
    (text,) = (
        text
        for path in (*C_SOURCES, *MODULES)
        if path.name == file and old in (text := path.read_text())
    )
    return text.replace(old, new)


def test_wrong_declarations_are_caught():
    in_c_files = {
        "operator.c: GetDimensions": ("GetDimensions = 62", "GetDimensions = 63"),
        "operator.c: AllocatorFree": ("tasks->run->allocator, memory", "memory"),
        "operator.c: cudnn_handle_t": ("cudnn_handle_t = 10001", "cudnn_handle_t = 10002"),
        "operator.c: UNHEARD_OF": ("MAX_SCRATCH = 32", "MAX_SCRATCH = 32, UNHEARD_OF = 5"),
        "operator.c: OrtCustomOp.KernelDestroy": ("void *KernelCompute;", ""),
        "operator.c: OrtCustomOp.GetInputTypeCount": ("size_t (*GetInputT", "int (*GetInputT"),
        "kernel.h: BFLOAT": ("BFLOAT = 16", "BFLOAT = 17"),
        "launch.h: LaunchKernel": ("unsigned shared_bytes", "size_t shared_bytes"),
        "cublas.h: CUBLAS_OP_T": ("CUBLAS_OP_T = 1", "CUBLAS_OP_T = 2"),
        "cublas.h: CublasGemmEx": ("int Atype, int lda", "int lda, int Atype"),
        "cudnn.h: CUDNN_TYPE_INT64": ("CUDNN_TYPE_INT64 = 3", "CUDNN_TYPE_INT64 = 4"),
        "cudnn.h: cudnnBackendSetAttribute": ("int64_t count,\n", "int count,\n"),
        "device.c: cuDeviceGetCount": ("cuDeviceGetCount(int *", "cuDeviceGetCount(long *"),
    }
    in_modules = {
        "cudart.py: HOST_TO_DEVICE": ("= 1, 2, 3", "= 2, 1, 3"),
        "dlpack.py: _PINNED_HOST": ("_PINNED_HOST = 3", "_PINNED_HOST = 4"),
        "dlpack.py: _DLTensor.lanes": ('"lanes", ctypes.c_uint16', '"lanes", ctypes.c_uint8'),
    }
    found = []
    for subject, change in (in_c_files | in_modules).items():
        text = edited(file := subject.partition(":")[0], *change)
        if subject in in_modules:
            exec(text, defined := {"__name__": __name__})
        made = (
            in_python.assertions(file, defined)
            if subject in in_modules
            else in_c.assertions(file, text)
        )
        found += [a for a in made if a.subject == subject]
    assert failed(found) == {*in_c_files, *in_modules}


def test_wrong_calls_are_caught():
    pointer, number = ("void *", None), ("int", 75)
    wrong = [
        ("cudaMalloc", "int", [pointer, ("int", 4)]),  # a size needs 64 bits
        ("cudaMemset", "int", [pointer, number]),
        ("cudaDeviceGetAttribute", "int", [("int32_t *", None), ("int", 77), number]),
        ("nvrtcGetCUBINSize", "int", [pointer, ("int32_t *", None)]),
        ("cudaGetErrorString", "int", [("int", 2)]),
        ("cuMemAlloc", "int", [("int64_t *", None), ("int64_t", None)]),  # it is cuMemAlloc_v2
    ]
    caught = failed([*in_python.call_assertions(wrong, enumerators())])
    assert caught == {f"a call of {function}" for function, *_ in wrong}
