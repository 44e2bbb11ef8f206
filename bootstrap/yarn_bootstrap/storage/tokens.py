"""What a file of Hadoop's delegation tokens says of them. Their passwords are never kept."""

import io
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from yarn_bootstrap.errors import UsageError

VARIABLE = "HADOOP_TOKEN_FILE_LOCATION"
HDFS, YARN = "HDFS_DELEGATION_TOKEN", "RM_DELEGATION_TOKEN"
_READ = (HDFS, "kms-dt")  # those that tasks use. Of any other kind we know only that it is there


class Token(NamedTuple):
    kind: str
    service: str
    owner: str
    end: float  # of its life, however often it is renewed, in seconds since 1970


def current() -> list[Token]:
    if not (path := os.environ.get(VARIABLE)):
        return []
    try:
        return parse(Path(path).read_bytes())
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"{VARIABLE} names {path}, which is no readable token file: {error}") from error


def parse(data: bytes) -> list[Token]:
    if data[:5] not in (b"HDTS\0", b"HDTS\1"):
        raise ValueError("it does not start as one")
    stream, tokens = io.BytesIO(data[5:]), []
    for identifier, _, kind, service in _protobuf_tokens(stream) if data[4] else _writable_tokens(stream):
        if kind.decode() in _READ:
            fields = io.BytesIO(identifier[1:])
            owner, _, _ = (_sized(fields) for _ in range(3))
            _, end = _writable_number(fields), _writable_number(fields)
            tokens.append(Token(kind.decode(), service.decode(), owner.decode(), end / 1000))
        else:
            tokens.append(Token(kind.decode(), service.decode(), "", math.inf))
    return tokens


def _take(stream: io.BytesIO, size: int) -> bytes:
    if not 0 <= size <= len(stream.getbuffer()) - stream.tell():
        raise EOFError("it is cut off")
    return stream.read(size)


def _writable_number(stream: io.BytesIO) -> int:
    first = int.from_bytes(_take(stream, 1), signed=True)
    if first >= -112:
        return first
    return (
        int.from_bytes(_take(stream, -112 - first)) if first >= -120 else ~int.from_bytes(_take(stream, -120 - first))
    )


def _sized(stream: io.BytesIO) -> bytes:
    return _take(stream, _writable_number(stream))


def _writable_tokens(stream: io.BytesIO) -> Iterator[list[bytes]]:
    for _ in range(_writable_number(stream)):
        yield [_sized(stream) for _ in range(5)][1:]  # after the name that it is filed under


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        value |= ((byte := _take(stream, 1)[0]) & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number in it has no end")


def _fields(message: bytes, number: int) -> list[bytes]:
    """Every field of these messages is one of bytes."""
    stream, found = io.BytesIO(message), []
    while stream.tell() < len(message):
        tag, value = _varint(stream), _take(stream, _varint(stream))
        found += [value] * (tag >> 3 == number)
    return found


def _protobuf_tokens(stream: io.BytesIO) -> Iterator[list[bytes]]:
    for entry in _fields(_take(stream, _varint(stream)), 1):
        for token in _fields(entry, 2):
            yield [b"".join(_fields(token, number)) for number in (1, 2, 3, 4)]
