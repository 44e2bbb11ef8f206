"""Opens a data file, and tells its format and codec from its content."""

import io
import math
import re
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

from yarn_bootstrap import storage
from yarn_bootstrap.data.blocks import Unreadable
from yarn_bootstrap.data.files import DataFile
from yarn_bootstrap.data.formats import compression, tfrecord
from yarn_bootstrap.errors import DataError

HEAD_BYTES = 4096
IDX_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}

_OTHER_FORMATS = {
    rb"Obj\x01": "an Avro file",
    rb"SEQ[\x01-\x06]": "a Hadoop SequenceFile",
    rb"RCF\x01": "a Hive RCFile",
    rb"PK\x03\x04": "a zip archive, such as an Excel workbook",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"\xfd7zXZ": "compressed with xz",
    rb"\x89LZO": "compressed with LZO",
    rb"\xff\x06\x00\x00sNaPpY": "in snappy's framing format, not in Hadoop's",
    rb"\x1f\x8b\x08": "compressed twice",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x89HDF": "an HDF5 file",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb"ARROW1": "an Arrow file",
    rb"PARE.*\x00": "an encrypted Parquet file",
    rb".{257}ustar[ \x00]": "a tar archive",
    rb"\s*(\[\s*)?\{\s*\"": "JSON",
    rb"\s*<(\?xml|!DOCTYPE|!doctype|html)": "XML or HTML",
    rb"version https://git-lfs": "a Git LFS pointer",
}
_MAGICS = [b"PAR1", b"ORC", b"\xff\xfe", b"\xfe\xff", *_OTHER_FORMATS]


class Source(io.RawIOBase):
    """A data file as long as it was when it was listed. Read it from one thread."""

    def __init__(self, file: DataFile) -> None:
        self.file, self.size = file, file.size
        self.codec: str | None = None
        self.failure: OSError | None = None
        self._position, self._head = 0, b""
        self._input = None
        try:
            self._input = storage.open_input(file.uri)
        except FileNotFoundError as error:
            raise DataError(f"cannot read {file.uri}\n  It was removed after the files were listed.") from error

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
        except OSError as error:
            self.failure = error
            raise
        if len(data) < size:
            raise DataError(f"cannot read {self.file.uri}\n  It became shorter after the files were listed.")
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

    def identify(self) -> str:
        """Set `codec`, and return "TFRecord", "Parquet", "ORC", "IDX", "text" or "empty". Raises Unreadable."""
        self.seek(0)
        head = self._head = self.read(HEAD_BYTES)
        if tfrecord.length_in(head[: tfrecord.HEADER_BYTES]) is not None:
            return "TFRecord"
        if idx_size(head) == self.size:
            return "IDX"
        self.codec = compression.codec_of(head)
        if self.codec == "hadoop" and any(re.match(magic, head, re.S) for magic in _MAGICS):
            self.codec = None  # Hadoop's blocks have no magic, so anything that has one comes first
        if self.codec:
            try:
                head = self._decompressed_head()
            except Unreadable:
                if idx_size(head) is None or self.file.labels is None:
                    raise
                self.codec = None  # the header of a cut-off IDX file can pass for that of a Hadoop block
        return self._format_of(head)

    def _decompressed_head(self) -> bytes:
        head = b""
        try:
            for piece in self.pieces():
                head += piece[:HEAD_BYTES]
                if len(head) >= HEAD_BYTES:
                    break
        except Unreadable as error:
            self.blame(error)
            if len(head) < tfrecord.HEADER_BYTES:
                raise  # otherwise the reader meets it again, and can say at which record
        return head

    def _format_of(self, head: bytes) -> str:
        name = storage.name(self.file.uri).lower()
        if not head:
            return "empty"
        if tfrecord.length_in(head[: tfrecord.HEADER_BYTES]) is not None:
            return "TFRecord"
        for pattern, kind in ((rb"PAR1[\x00-\x1f]", "Parquet"), (rb"ORC.*[\x00\x02-\x08]", "ORC")):
            if re.match(pattern, head, re.S):
                if self.codec:
                    raise Unreadable(f"It is {kind} inside {self.codec}, which allows no seeking. Decompress it.")
                return kind
        if idx_size(head) is not None:
            return "IDX"
        for pattern, kind in _OTHER_FORMATS.items():
            if re.match(pattern, head, re.S):
                raise Unreadable(f"It is {kind}. The formats read are TFRecord, Parquet, ORC, CSV, Hive text and IDX.")
        if b"\0" not in head or re.match(rb"[\t -~]{4,}\r?\n", head) or head.startswith((b"\xff\xfe", b"\xfe\xff")):
            if ".tfrecord" not in name:
                return "text"
            if len(head) >= 4:
                raise Unreadable("It is CSV or other text, though named like a TFRecord file. Rename or remove it.")
        if head[4:8] == bytes(4) or len(head) < 8 or ".tfrecord" in name:
            return "TFRecord"  # with its first header damaged
        raise Unreadable(f"It starts with {head[:12].hex(' ')}, which is no TFRecord, Parquet, ORC, text or IDX file.")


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


def idx_size(head: bytes) -> int | None:
    """How long an IDX file with this header is, or None if it is not such a header."""
    if len(head) < 8 or head[:2] != b"\0\0" or head[2] not in IDX_TYPES or not 0 < head[3] <= min(4, len(head) / 4 - 1):
        return None
    return 4 + 4 * head[3] + math.prod(struct.unpack_from(f">{head[3]}I", head, 4)) * int(IDX_TYPES[head[2]][-1])


def is_empty(file: DataFile) -> bool:
    if not file.size:
        return True
    with Source(file) as source:
        try:
            return source.identify() == "empty"
        except Unreadable:
            return False  # the reader says what is wrong with it
