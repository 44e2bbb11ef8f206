"""An open data file."""

import io
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO, cast

from yarn_bootstrap import storage
from yarn_bootstrap.data import changes
from yarn_bootstrap.data.files import DataFile
from yarn_bootstrap.data.formats import compression
from yarn_bootstrap.errors import DataError
from yarn_bootstrap.storage import uris

HEAD_BYTES = 4096
MOST_DEFLATED = 1032  # the highest ratio that gzip reaches


class Source(io.RawIOBase):
    """A data file as long as it was when it was listed. Read it from one thread."""

    def __init__(self, file: DataFile) -> None:
        self.file, self.size = file, file.size
        self.codec: str | None = None
        self.columns: Collection[str] | None = None  # with no wanted features, these are enough
        self.kind = ""  # the name of its format
        self.failure: OSError | DataError | None = None
        self._position, self._head = 0, b""
        self._input, self._is_local = None, uris.split(file.uri)[0] in ("", "file")
        try:
            self._input = storage.open_input(file.uri)
        except FileNotFoundError as error:
            raise changes.changed(file, "was removed") from error
        changes.check(file)

    @property
    def stream(self) -> BinaryIO:
        return cast(BinaryIO, self)

    @property
    def note(self) -> str:
        return " after decompression" if self.codec else ""

    @property
    def is_hive_text(self) -> bool:
        """For plain text that has been identified. Hive text has no quoting, so any line end is a row's end."""
        return b"\x01" in self._head.partition(b"\n")[0] and b"\0" not in self._head

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        assert self._input is not None
        left = max(0, self.size - self._position)
        size = left if size < 0 else min(size, left)
        data = self._head[self._position : self._position + size]
        try:
            if len(data) < size:
                self._input.seek(self._position + len(data))
                data += self._input.read(size - len(data))
                if self._is_local:  # an open file on HDFS keeps its blocks, and one here can be written over
                    changes.check(self.file)
            if len(data) < size:
                raise changes.changed(self.file, "became shorter")
        except (OSError, DataError) as error:
            self.failure = error
            raise
        self._position += size
        return data

    def close(self) -> None:
        if self._input is not None:
            self._input.close()
        super().close()

    def blame(self, error: Exception) -> str:
        """The text of an error from a decoder. If the file system was at fault and not the data, raise that."""
        if self.failure:
            raise self.failure
        return str(error)

    def pieces(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """The whole content of a compressed file, or a range of a plain one."""
        self.seek(start)
        if self.codec:
            yield from compression.decompress(self.stream, self.codec)
        else:
            end = self.size if end is None else end
            for offset in range(start, end, compression.PIECE_BYTES):
                self.seek(offset)
                yield self.read(min(compression.PIECE_BYTES, end - offset))

    def records_after(self, records: int, offset: int, cause: str) -> int:
        """About how many follow damage in a compressed file, by the `records` in its first `offset` bytes."""
        if not (self.codec and offset) or compression.CUT_OFF in cause:
            return 0
        ahead = 0 if self.codec == "hadoop" else min(self._position, compression.PIECE_BYTES)  # it lies in there
        read = self._position - ahead / 2
        content = offset * self.size / max(1, read)
        if self.codec == "gzip":  # it ends with the size of its last member, which is mostly its only one
            self.seek(-4, io.SEEK_END)
            stated = int.from_bytes(self.read(4), "little")
            content = stated if max(offset, self.size / 2) <= stated <= MOST_DEFLATED * self.size else content
        return round(records * (content - offset) / offset)

    def read_head(self) -> bytes:
        self.seek(0)
        self._head = self.read(HEAD_BYTES)
        return self._head


class Content(io.RawIOBase):
    """Pieces as a file. Wrap it in a BufferedReader."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._piece = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._piece = self._piece or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._piece))
        buffer[:size], self._piece = self._piece[:size], self._piece[size:]
        return size
