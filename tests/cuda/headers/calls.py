"""Prints, as JSON, how ctypes is made to call NVIDIA's libraries in a run that reaches every call.

It needs a process of its own, in which no library has been opened yet.
"""

import ctypes
import json
import re
from contextlib import suppress

from tests.cuda.headers.names import FUNCTION

_SIMPLE = {"P": "void *", "z": "char *", "c": "char", "f": "float", "d": "double"}


def c_type(kind):
    if issubclass(kind, ctypes._Pointer | ctypes.Array):
        return f"{c_type(kind._type_)} *"
    return _SIMPLE.get(kind._type_) or f"int{8 * ctypes.sizeof(kind)}_t"


def described(argument):
    """The C type that ctypes passes it as, and its value if that is a plain int."""
    if isinstance(argument, int):
        return "int", int(argument)
    if argument is None or isinstance(argument, bytes):
        return "void *", None
    if hasattr(argument, "_obj"):  # from byref
        return f"{c_type(type(argument._obj))} *", None
    return c_type(type(argument)), None


def record(calls):
    class Recording(ctypes._CFuncPtr):
        _flags_ = ctypes._FUNCFLAG_CDECL

        def __init__(self, source=None, *_):
            self.symbol = source[0] if isinstance(source, tuple) else ""

        def __call__(self, *arguments):
            if re.fullmatch(FUNCTION, getattr(self, "symbol", "")):
                calls.add((self.symbol, c_type(self.restype), tuple(map(described, arguments))))
            return super().__call__(*arguments)

    ctypes._CFuncPtr = Recording
    ctypes._c_functype_cache.clear()


def exercise():
    import ortgrad
    from models import mlp
    from ortgrad.compiler.kernels import nvidia
    from ortgrad.runtime import cudart

    with ortgrad.Trainer(mlp.build(), device="cuda:1", kernels="native", accumulate=2) as trainer:
        trainer.fit(mlp.data(16), batch_size=4)
    with suppress(ortgrad.OrtgradError), cudart.current(99):
        pass
    nvrtc, _ = nvidia._nvrtc(cudart.wheel_version())
    for code in ("", "no program"):
        with suppress(ortgrad.OrtgradError):
            nvidia._compiled(nvrtc, code, ["--gpu-architecture=sm_80"])


if __name__ == "__main__":
    record(seen := set())
    exercise()
    print(json.dumps([*seen]))
