"""Letting a step finish before Ctrl-C or SIGTERM takes effect."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the signals that have come. The first acts when the block ends, a second at once."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    handlers = {n: h for n, h in handlers.items() if h not in (None, signal.SIG_IGN)}

    def act(number: int) -> None:
        if not callable(handler := handlers.get(signal.Signals(number))):
            raise SystemExit(128 + number)
        handler(number, None)

    def note(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) > 1:
            act(number)

    try:
        for number in handlers:
            signal.signal(number, note)
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        act(received[0])
