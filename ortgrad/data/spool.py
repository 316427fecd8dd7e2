"""An array that is built a piece at a time, and may be larger than memory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gradient_builders.errors import OrtgradError
from ortgrad.data import dataset
from ortgrad.data.fields import Array


class Spool:
    """Rows of numbers, all of one type and shape. Past a window, a file without a name has them."""

    def __init__(self, like: Array) -> None:
        self.dtype, self.row_shape = like.dtype, like.shape[1:]
        self._file = tempfile.SpooledTemporaryFile(dataset.WINDOW_BYTES)  # noqa: SIM115

    def append(self, rows: Array) -> None:
        with _errors():
            self._file.write(rows.tobytes())

    def close(self) -> None:
        self._file.close()

    def array(self) -> Array:
        """It stays valid after `close`."""
        with _errors():
            size = self._file.tell()
            self._file.seek(0)
            if size > dataset.WINDOW_BYTES:
                values: Array = np.asarray(np.memmap(self._file, self.dtype, "r"))
            else:
                values = np.frombuffer(self._file.read(), self.dtype)
        return values.reshape(-1, *self.row_shape)


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OrtgradError(
            f"Cannot keep the table's numbers in a temporary file: {error.strerror}. "
            "Set TMPDIR to a folder with more room."
        ) from error
