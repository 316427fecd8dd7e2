"""Running part of a test in a forked child."""

import gc
import multiprocessing
import warnings

PATIENCE = 120  # seconds, after which the child is taken to hang


def in_a_fork(function):
    """What `function` returns there. The child prints its own traceback."""
    gc.collect()  # a child would hang in destroying a plain session that an earlier test dropped
    context = multiprocessing.get_context("fork")
    results, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function()))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()  # Python warns of forking a process that has threads
    sender.close()
    try:
        assert results.poll(PATIENCE), "The child hangs."
        return results.recv()
    finally:
        child.kill()
        child.join()
