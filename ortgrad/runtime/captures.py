"""Keeping this process's other threads off CUDA while one of them captures a graph.

The runtime captures in CUDA's global mode, in which an allocation or a wait on any thread breaks
the capture, and fails too.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ortgrad.graph.collector import collector_paused


class CaptureLock:
    """A readers-writer lock. A thread may take it again, in either way, while it holds it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._users: dict[int, int] = {}  # by thread, how often it holds the lock
        self._capturing: int | None = None
        self._waiting = 0  # threads that want to capture

    @contextmanager
    def shared(self) -> Iterator[None]:
        """For any use of CUDA."""
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: self._admits(thread))
            self._users[thread] = self._users.get(thread, 0) + 1
        try:
            yield
        finally:
            with self._changed:
                if depth := self._users.pop(thread) - 1:
                    self._users[thread] = depth
                self._changed.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """For a capture. The collector is paused, since finalizers free device memory."""
        thread = threading.get_ident()
        with collector_paused():
            with self._changed:
                depth = self._users.pop(thread, 0)  # or two threads could wait for each other
                self._waiting += 1
                try:
                    self._changed.wait_for(lambda: not self._users and self._capturing is None)
                    self._capturing = thread
                finally:
                    self._waiting -= 1
                    self._users |= {thread: depth} if depth else {}
                    self._changed.notify_all()
            try:
                yield
            finally:
                with self._changed:
                    self._capturing = None
                    self._changed.notify_all()

    def _admits(self, thread: int) -> bool:
        if self._capturing is not None:
            return self._capturing == thread
        # A waiting capture goes next, but not before a thread that a user may be waiting for.
        return bool(self._users) or not self._waiting
