"""Reads IDX, the format of the original MNIST files: `image` from a file of images, `label` from its partner."""

import contextlib
import functools
import io
import math
import struct
from collections.abc import Callable, Iterator

import numpy as np

from yarn_bootstrap.data.blocks import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    MAX_RECORD_BYTES,
    Block,
    Cells,
    Damage,
    Decoded,
    Place,
    ReadOptions,
    Unreadable,
    Wanted,
)
from yarn_bootstrap.data.files import Split, even_splits
from yarn_bootstrap.data.formats import compression
from yarn_bootstrap.data.formats.compression import CUT_OFF
from yarn_bootstrap.data.formats.source import HEAD_BYTES, Content, Source

IDX_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def size_of(head: bytes) -> int | None:
    """How long an IDX file with this header is, or None if it is not such a header."""
    if len(head) < 8 or head[:2] != b"\0\0" or head[2] not in IDX_TYPES or not 0 < head[3] <= min(4, len(head) / 4 - 1):
        return None
    return 4 + 4 * head[3] + math.prod(struct.unpack_from(f">{head[3]}I", head, 4)) * int(IDX_TYPES[head[2]][-1])


def cut(source: Source, target: int, searched: int | None) -> list[Split]:
    return even_splits(source.size, source.size // target)


def scanner(options: ReadOptions, wanted: Wanted) -> Callable[[Source, Split], Iterator[Block | Damage]]:
    return _blocks


class _Array:
    """An IDX file, read from front to back."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._content = io.BufferedReader(Content(source.pieces()))
        _, _, code, rank = self._content.read(4)
        self.rows, *self.shape = struct.unpack(f">{rank}I", self._content.read(4 * rank))
        self._dtype, self._header = np.dtype(IDX_TYPES[code]), 4 + 4 * rank
        self.row_bytes = math.prod(self.shape) * self._dtype.itemsize
        if not 0 < self.row_bytes <= MAX_RECORD_BYTES:
            raise Unreadable(f"Its records claim {self.row_bytes:,} bytes each, and the limit is {MAX_RECORD_BYTES:,}.")

    def place(self, row: int) -> Place:
        return Place(row + 1, self._header + row * self.row_bytes, note=self.source.note)

    def skip(self, rows: int) -> None:
        if not self.source.codec:
            self._content = io.BufferedReader(Content(self.source.pieces(self.place(rows).offset)))
            return
        for start in range(0, rows, BLOCK_ROWS):
            self.read(min(BLOCK_ROWS, rows - start))

    def read(self, rows: int) -> np.ndarray:
        """The next rows, or as many as are whole."""
        data = self._content.read(rows * self.row_bytes)
        values = np.frombuffer(data, self._dtype, len(data) // self.row_bytes * math.prod(self.shape))
        return values.astype(self._dtype.newbyteorder("=")).reshape(-1, *self.shape)

    def finish(self) -> None:
        """Read to the end, which is also where a codec compares its checksum."""
        if self._content.read(1):
            raise Unreadable(f"More bytes follow the {self.rows:,} records that the IDX header counts.")


def _blocks(source: Source, split: Split) -> Iterator[Block | Damage]:
    with contextlib.ExitStack() as stack:
        images = _Array(source)
        arrays = {"image" if images.shape else "label": images}
        if source.file.labels:
            arrays["label"] = _labels(stack.enter_context(Source(source.file.labels)), images.rows)
        share = range(images.rows) if source.codec else split.share(images.rows, source.size)
        row, step = share.start, max(1, min(BLOCK_ROWS, BLOCK_BYTES // images.row_bytes))
        array = images
        try:
            for array in arrays.values():
                array.skip(row)
            while row < share.stop:
                count, read = min(step, share.stop - row), {}
                for name, array in arrays.items():
                    read[name] = array.read(count)
                shortest = min(read, key=lambda name: len(read[name]))
                array, rows = arrays[shortest], len(read[shortest])
                if rows:
                    yield Block(rows, functools.partial(_decode, read, rows), functools.partial(_place, images, row))
                row += rows
                if rows < count:
                    raise Unreadable(f"The file ends before the {images.rows:,} records that it counts. {CUT_OFF}")
            for array in arrays.values() if split.end == source.size or source.codec else ():
                array.finish()
        except Unreadable as error:
            cause = array.source.blame(error)
            cause = cause if array is images else f"In {array.source.file.uri}: {cause}"
            yield Damage(array.place(row), cause, max(1, share.stop - row))


def _labels(source: Source, rows: int) -> _Array:
    try:
        head = source.read_head()
        source.codec = None if size_of(head) else compression.codec_of(head)
        if not size_of(io.BufferedReader(Content(source.pieces())).read(HEAD_BYTES)):
            raise Unreadable("It is no IDX file.")
        labels = _Array(source)
        if labels.rows != rows:
            raise Unreadable(f"It counts {labels.rows:,} labels for {rows:,} images.")
    except Unreadable as error:
        raise Unreadable(f"Its labels are in {source.file.uri}. {source.blame(error)}") from error
    return labels


def _place(array: _Array, first: int, row: int) -> Place:
    return array.place(first + row)


def _decode(read: dict[str, np.ndarray], rows: int) -> Decoded:
    return Decoded({n: Cells(a[:rows].ravel(), np.full(rows, a[0].size), a.shape[1:]) for n, a in read.items()})
