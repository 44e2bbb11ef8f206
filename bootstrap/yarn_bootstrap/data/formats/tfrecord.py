"""TFRecord framing: writing it, reading it, and finding where a record starts in the middle of a file."""

import functools
import itertools
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np
from google_crc32c import value as crc32c

from yarn_bootstrap.data.blocks import BLOCK_BYTES, BLOCK_ROWS, MAX_RECORD_BYTES, Unreadable
from yarn_bootstrap.data.formats.compression import CUT_OFF, PIECE_BYTES

HEADER_BYTES = 12
FRAME_BYTES = 16
LOOK_AHEAD_BYTES = 2 << 20

_HEADER = struct.Struct("<QI")
_MASK_DELTA = 0xA282EAD8


def _checksum(data: bytes) -> int:
    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def _masked(crcs: np.ndarray) -> np.ndarray:
    return (crcs >> 15 | crcs << 17) + np.uint32(_MASK_DELTA)


def frame(payload: bytes) -> bytes:
    length = len(payload).to_bytes(8, "little")
    return b"".join([length, struct.pack("<I", _checksum(length)), payload, struct.pack("<I", _checksum(payload))])


@functools.lru_cache(4096)
def length_in(header: bytes) -> int | None:
    """The payload length that a header gives, or None if these are not the 12 bytes of a header."""
    if len(header) != HEADER_BYTES:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if checksum == _checksum(header[:8]) else None


@dataclass
class Run:
    """Records that follow each other."""

    offset: int
    payloads: list[bytes] = field(default_factory=list)
    checksums: list[bytes] = field(default_factory=list)

    def offset_of(self, row: int) -> int:
        return self.offset + sum(map(len, self.payloads[:row])) + row * FRAME_BYTES

    def corrupt_rows(self) -> list[int]:
        found = _masked(np.fromiter(map(crc32c, self.payloads), np.uint32, len(self.payloads)))
        return np.flatnonzero(found != np.frombuffer(b"".join(self.checksums), "<u4")).tolist()


def read_runs(pieces: Iterable[bytes], offset: int = 0) -> Iterator[Run]:
    """Cut a stream into records. Raises Unreadable after the last record whose frame is whole."""
    run, size = Run(offset), 0
    held: list[bytes] = []
    held_bytes, needed = 0, HEADER_BYTES
    try:
        for piece in pieces:
            held.append(piece)
            held_bytes += len(piece)
            if held_bytes < needed:
                continue
            data, at = b"".join(held), 0
            held.clear()
            while (needed := HEADER_BYTES) <= held_bytes - at:
                length = length_in(data[at : at + HEADER_BYTES])
                if length is None:
                    raise Unreadable("The checksum of the record's length is wrong.")
                if length > MAX_RECORD_BYTES:
                    raise Unreadable(f"The record claims {length:,} bytes, and the limit is {MAX_RECORD_BYTES:,}.")
                needed = length + FRAME_BYTES
                if at + needed > held_bytes:
                    break
                run.payloads.append(data[at + HEADER_BYTES : at + needed - 4])
                at += needed
                run.checksums.append(data[at - 4 : at])
                size += needed
                if size >= BLOCK_BYTES or len(run.payloads) == BLOCK_ROWS:
                    yield run
                    run, size = Run(run.offset + size), 0
            held, held_bytes = [data[at:]], held_bytes - at
        if held_bytes:
            raise Unreadable(f"The file ends inside this record. {CUT_OFF}")
    except Unreadable:
        if run.payloads:
            yield run
        raise
    if run.payloads:
        yield run


def walk(file: BinaryIO, offset: int, size: int) -> Iterator[int]:
    """Where the record at `offset` and those after it start, up to a bad header. Ends with `size` if all fit."""
    data, base = b"", offset
    while offset < size:
        if offset + HEADER_BYTES > base + len(data):
            file.seek(offset)
            data, base = file.read(PIECE_BYTES), offset
        length = length_in(data[offset - base : offset - base + HEADER_BYTES])
        if length is None:
            return
        yield offset
        offset += length + FRAME_BYTES
    if offset == size:
        yield size


def search(file: BinaryIO, offset: int, size: int) -> int:
    """The first place from `offset` on where headers form a chain to the end, or over the look-ahead; else `size`.

    Records inside a payload form a chain too, but it breaks where that payload ends. So only a payload longer than
    the look-ahead can mislead this, and whoever reads up to the answer from a true record finds that out.
    """
    ahead, broken = _look_ahead(file, size), set[int]()
    for base in range(offset, size, PIECE_BYTES):
        file.seek(base)
        for start in (_headers_in(file.read(PIECE_BYTES + HEADER_BYTES - 1)) + base).tolist():
            if start in broken:
                continue
            for reached in walk(file, start, size):
                if reached == size or reached - start >= ahead:
                    return start
                broken.add(reached)
    return size


def _look_ahead(file: BinaryIO, size: int) -> int:
    """LOOK_AHEAD_BYTES, or several times the longest of the file's first records, if that is more."""
    longest = 0
    for start, end in itertools.pairwise(walk(file, 0, size)):
        longest = max(longest, end - start)
        if end >= LOOK_AHEAD_BYTES // 4:
            break
    return max(LOOK_AHEAD_BYTES, 8 * longest)


@functools.cache
def _crc_tables() -> np.ndarray:
    """A CRC is affine, so that of a length under 2**32 is an XOR of one entry for each of its four bytes."""
    rows = [[crc32c((byte << shift).to_bytes(8, "little")) for byte in range(256)] for shift in (0, 8, 16, 24)]
    tables = np.array(rows, np.uint32)
    tables[1:] ^= np.uint32(crc32c(bytes(8)))
    return tables


def _headers_in(data: bytes) -> np.ndarray:
    if len(data) < HEADER_BYTES:
        return np.empty(0, np.int64)
    words = np.ndarray((len(data) - 3,), "<u4", data, strides=(1,))
    starts = np.flatnonzero(words[4:-4] == 0)
    octets, crcs = np.frombuffer(data, np.uint8), np.zeros(len(starts), np.uint32)
    for index, table in enumerate(_crc_tables()):
        crcs ^= table[octets[starts + index]]
    return starts[_masked(crcs) == words[starts + 8]]
