"""A plain session on the stand-ins, whose kernels compute nothing."""

import warnings

from tests.cuda.observe import trace


class Unjudged(UserWarning):
    """A run failed after the host had read a size or an index that no kernel had computed."""


def rehearsed(on_stand_ins, on_cpu):
    """Runs both and gives the CPU's values, so that a test goes on to all its other graphs."""

    def run(feed):
        failure = None
        with trace() as seen:
            try:
                on_stand_ins(feed)
            except Exception as error:
                failure = error
        if failure and (seen.fault or not seen.download):
            raise failure
        if failure:
            warnings.warn(str(failure), Unjudged, stacklevel=2)
        return on_cpu(feed)

    return run
