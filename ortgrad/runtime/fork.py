"""What a forked child inherits: its parent's memory, but neither its threads nor its GPU."""

import ctypes
import os
import weakref
from collections.abc import Callable

_with_threads: weakref.WeakSet[object] = weakref.WeakSet()


def in_child(function: Callable[[], None]) -> Callable[[], None]:
    """Have every forked child call `function` first."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)
    return function


def never_destroy_in_child(session: object) -> None:
    """A session runs without its threads, but its destructor would wait for them for ever."""
    _with_threads.add(session)


@in_child
def _leak() -> None:
    for session in _with_threads:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))  # outlasts the interpreter's exit
