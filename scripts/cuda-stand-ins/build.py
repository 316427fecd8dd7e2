"""Usage: python scripts/cuda-stand-ins/build.py FOLDER

Builds libraries that let the real CUDA provider of this Python's onnxruntime-gpu load with no GPU.
With FOLDER on LD_LIBRARY_PATH, placement, fusions, copies and allocations are real. Kernels do
nothing, so values and times are not. Conv, ConvTranspose and NonZero are placed but cannot run,
and recurrent layers may fail to load.

Needs Linux, cc, nm, and the headers of CUDA 13 in $CUDA_HOME/include (default /usr/local/cuda).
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

DEVICE = Path(__file__).with_name("device.c")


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


def functions_by_library(provider: Path) -> dict[str, set[str]]:
    """What the providers call, and ortgrad's own question to the driver."""
    wanted = defaultdict(set, {"libcuda.so.1": {"cuDeviceGetCount"}})
    wanted |= {"libcurand.so.10": set(), "libnvonnxparser.so.10": set()}  # linked, not called
    # Listing the kernels loads every provider, so TensorRT's must load too.
    tensorrt = provider.with_name("libonnxruntime_providers_tensorrt.so")
    for file, unversioned in ((provider, "libcuda.so.1"), (tensorrt, "libnvinfer.so.10")):
        imports = subprocess.check_output(["nm", "--dynamic", "--undefined-only", file], text=True)
        for name, library in re.findall(r" U ((?:_*cu|create|get[A-Z])\w+)(?:@(\S+))?", imports):
            wanted[library or unversioned].add(name)
    # cuDNN is opened later and searched by name, so its functions appear only as strings.
    with provider.open("rb") as f, mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ) as binary:
        wanted["libcudnn.so.9"] |= {n.decode() for n in re.findall(rb"cudnn[A-Z]\w+(?=\0)", binary)}
    return wanted


def default_definition(name: str) -> str:
    """Weak, so that a definition in device.c wins."""
    if re.fullmatch(r"cu[a-z]\w*(Error|Status)(String|Name)", name):
        definition = f"const char *{name}(void) {{ return error_text(); }}"
    elif "Create" in name:
        definition = f"int {name}(void **handle) {{ return new_handle(handle); }}"
    else:
        definition = f"int {name}(void) {{ return 0; }}"
    return f"__attribute__((weak)) {definition}\n"


def build(folder: Path) -> None:
    provider, headers = find_provider(), find_headers()
    for tool in ("cc", "nm"):
        if not shutil.which(tool):
            sys.exit(f"The stand-ins need {tool}: install a C compiler and binutils.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        device, defaults, exports = (Path(scratch, n) for n in ("device.o", "rest.c", "exports"))
        subprocess.run(["cc", "-c", "-fPIC", f"-I{headers}", DEVICE, "-o", device], check=True)
        for library, names in functions_by_library(provider).items():
            declarations = "int new_handle(void **); const char *error_text(void);\n"
            defaults.write_text(declarations + "".join(map(default_definition, sorted(names))))
            public = "global: " + "".join(f"{name}; " for name in names) if names else ""
            exports.write_text(f"{library} {{ {public} local: *; }};")
            link = ["-shared", "-fPIC", f"-Wl,-soname,{library},--version-script,{exports}"]
            subprocess.run(["cc", *link, device, defaults, "-o", folder / library], check=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    build(Path(sys.argv[1]))
