"""Usage: python scripts/cuda-stand-ins/build.py FOLDER

Builds libraries that let the real CUDA provider of this Python's onnxruntime-gpu load with no GPU.
With FOLDER on LD_LIBRARY_PATH, placement, fusions, copies and allocations are real. Kernels do
nothing, so values and times are not. There are two devices. A call fails where the driver's would:
on a bad grid, on another device's stream, and on what a capture forbids or would leave out.

Needs Linux, cc, binutils, and the headers of the wheel's CUDA in $CUDA_HOME/include.
"""

import importlib.util
import mmap
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

CORE = "libstand-ins.so"
SOURCES = sorted(Path(__file__).parent.glob("*.c"))
COMPUTES = (
    r"cublas(?!Lt)\w*([gG]emm|geam|copy|scal)\w*|cudnn(\w+Forward\w*|\w+Execute|(Add|Reduce)Tensor)"
)
DECLARATIONS = """
int new_handle(void **), library_call(const char *, void *);
const char *error_text(unsigned);
"""


def find_provider() -> Path:
    spec = importlib.util.find_spec("onnxruntime")
    package = Path(spec.origin).parent if spec and spec.origin else Path()
    provider = package / "capi" / "libonnxruntime_providers_cuda.so"
    if not provider.is_file():
        sys.exit("The stand-ins need the onnxruntime-gpu wheel for Linux.")
    return provider


def find_headers() -> Path:
    headers = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    if not (headers / "cuda_runtime_api.h").is_file():
        sys.exit(f"The stand-ins need the CUDA headers, which are not in {headers}: set CUDA_HOME.")
    return headers


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def functions_by_library(provider: Path) -> dict[str, set[str]]:
    """What the providers link with, and what they call in each."""
    wanted = defaultdict(set, {"libcuda.so.1": set()})
    # Listing the kernels loads every provider, so TensorRT's must load too.
    tensorrt = provider.with_name("libonnxruntime_providers_tensorrt.so")
    for file, unversioned in ((provider, "libcuda.so.1"), (tensorrt, "libnvinfer.so.10")):
        for library in re.findall(r"NEEDED +(lib(?:cu|nv)\S+)", output("objdump", "-p", file)):
            wanted.setdefault(library, set())
        imports = output("nm", "--dynamic", "--undefined-only", file)
        for name, library in re.findall(r" U ((?:_*cu|create|get[A-Z])\w+)(?:@(\S+))?", imports):
            wanted[library or unversioned].add(name)
    # cuDNN is opened later and searched by name, so its functions appear only as strings.
    with provider.open("rb") as f, mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ) as binary:
        wanted["libcudnn.so.9"] |= {n.decode() for n in re.findall(rb"cudnn[A-Z]\w+(?=\0)", binary)}
    return wanted


def default_definition(name: str) -> str:
    """Weak, so that a definition in the C files wins."""
    if re.fullmatch(r"cu[a-z]\w*(Error|Status)(String|Name)", name):
        definition = f"const char *{name}(int code) {{ return error_text(code); }}"
    elif "Create" in name:
        definition = f"int {name}(void **handle) {{ return new_handle(handle); }}"
    elif re.fullmatch(COMPUTES, name) and not re.match("cudnn(Get|Find)", name):
        definition = f'int {name}(void *handle) {{ return library_call("{name}", handle); }}'
    else:
        definition = f"int {name}(void) {{ return 0; }}"
    return f"__attribute__((weak)) {definition}\n"


def build(folder: Path) -> None:
    provider, headers = find_provider(), find_headers()
    for tool in ("cc", "nm", "objdump"):
        if not shutil.which(tool):
            sys.exit(f"The stand-ins need {tool}: install a C compiler and binutils.")
    folder.mkdir(parents=True, exist_ok=True)
    libraries = functions_by_library(provider)
    with tempfile.TemporaryDirectory() as scratch:
        defaults, version = Path(scratch, "defaults.c"), Path(scratch, "version")
        names = sorted(set().union(*libraries.values()))
        defaults.write_text(DECLARATIONS + "".join(map(default_definition, names)))
        # All code is in one library, since it shares its state. The others only lead to it.
        link(folder / CORE, f"-I{headers}", "-pthread", "-Wl,-Bsymbolic", *SOURCES, defaults)
        for library in libraries:
            version.write_text(f"{library} {{}};")
            options = f"-Wl,--version-script,{version},-rpath,$ORIGIN,--no-as-needed"
            link(folder / library, options, folder / CORE)


def link(library: Path, *arguments: str | Path) -> None:
    output("cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", *arguments, "-o", library)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    build(Path(sys.argv[1]))
