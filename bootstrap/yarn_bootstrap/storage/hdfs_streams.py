"""Python file objects over HDFS files."""

import io
import os
from collections.abc import Callable

import hdfs_native

from yarn_bootstrap.storage import hdfs_errors
from yarn_bootstrap.storage.hdfs_client import Client
from yarn_bootstrap.storage.patience import BrokenWrite, bounded, timeout

_PIECE = 4 << 20  # The deadline is for one piece, so that a large transfer is not taken for a silent server.


class Reader(io.RawIOBase):
    """Seekable, and as long as the file was when it was opened."""

    def __init__(self, client: Client, path: str) -> None:
        self._client, self._path = client, path
        self._file: hdfs_native.FileReader | None = client.call(path, lambda native: native.read(path))
        self._size = self._file.size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = self._size if size < 0 else min(self._size, self._position + size)  # past the end, the client panics
        pieces = [self._piece(start, min(_PIECE, end - start)) for start in range(self._position, end, _PIECE)]
        self._position = max(self._position, end)
        return b"".join(pieces)

    def _piece(self, start: int, size: int) -> bytes:
        def attempt(native: hdfs_native.Client) -> bytes:
            # After a failure the file is opened again, since its blocks may have moved.
            file, self._file = self._file, None
            if file is None:
                file = native.read(self._path)
            data = file.read_range(start, size)
            self._file = file
            return data

        return self._client.call(self._path, attempt)


class Writer(io.RawIOBase):
    """Once a call has failed, every later one fails with the same cause."""

    def __init__(self, client: Client, path: str, file: hdfs_native.FileWriter) -> None:
        self._client, self._uri = client, client.root + path
        self._file = file.inner  # the wrapper would close it when collected, with no deadline
        self._wrapper = file
        self._failure: OSError | None = None
        self._position = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: bytes) -> int:  # type: ignore[override]
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _PIECE):
            piece = bytes(view[start : start + _PIECE])
            self._send(lambda: self._file.write(piece))  # noqa: B023
        self._position += len(view)
        return len(view)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._send(self._file.close)

    def _send(self, action: Callable[[], object]) -> None:
        if not self._failure:
            try:
                bounded(action, timeout())
                return
            except (OSError, RuntimeError) as error:
                self._failure = BrokenWrite(f"the write to {self._uri} broke off: {hdfs_errors.summary(error)}")
        raise self._failure
