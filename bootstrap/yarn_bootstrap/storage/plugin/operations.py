"""What each of TensorFlow's file system calls does."""

import ctypes
import errno
import itertools
import re
from collections.abc import Iterable
from typing import TypeVar

from yarn_bootstrap import storage
from yarn_bootstrap.storage import files, uris
from yarn_bootstrap.storage.plugin.open_files import BlockReader, BufferedWriter

File = TypeVar("File", BlockReader, BufferedWriter)

_FNM_PATHNAME = 1
_libc = ctypes.PyDLL(None)
_libc.malloc.restype = ctypes.c_void_p


class Call(ctypes.Structure):
    """One request and its answer, as in shim.c."""

    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("operation", "path", "target")),
        *((name, ctypes.c_int64) for name in ("handle", "offset", "size", "mtime_ns")),
        ("data", ctypes.c_void_p),
        ("is_directory", ctypes.c_int),
        ("code", ctypes.c_int),
        ("message", ctypes.c_char * 2048),
    )


class Operations:
    """shim.c names the method to call."""

    def __init__(self) -> None:
        self._files: dict[int, BlockReader | BufferedWriter] = {}
        self._disowned: list[object] = []
        self._handles = itertools.count(1)
        self.was_used = False

    def serve(self, call: Call) -> None:
        self.was_used = True
        getattr(self, call.operation.decode())(call)

    def open_reader(self, call: Call) -> None:
        self._add(call, BlockReader(call.path.decode()))

    def open_writer(self, call: Call) -> None:
        self._add(call, BufferedWriter(call.path.decode(), append=False))

    def open_appender(self, call: Call) -> None:
        self._add(call, BufferedWriter(call.path.decode(), append=True))

    def lend(self, call: Call) -> None:
        block = self._file(call, BlockReader).block_at(call.offset, call.size)
        call.data, call.size = block.address, block.size

    def read_into(self, call: Call) -> None:
        block = self._file(call, BlockReader).read(call.offset, call.size)
        ctypes.memmove(call.data, block.address, block.size)
        call.size = block.size

    def write(self, call: Call) -> None:
        if call.size:
            self._file(call, BufferedWriter).write(memoryview((ctypes.c_char * call.size).from_address(call.data)))

    def tell(self, call: Call) -> None:
        call.offset = self._file(call, BufferedWriter).tell()

    def flush(self, call: Call) -> None:
        self._file(call, BufferedWriter).flush()

    def release(self, call: Call) -> None:
        if isinstance(file := self._files.pop(call.handle, None), BufferedWriter):
            file.release()

    def stat(self, call: Call) -> None:
        entry = _entry(call.path.decode())
        call.size, call.mtime_ns, call.is_directory = entry.size, round(entry.mtime * 1e3) * 10**6, entry.is_dir

    def create_dir(self, call: Call) -> None:
        if storage.stat(call.path.decode()):
            raise files.error(errno.EEXIST, call.path.decode())
        self.create_dirs(call)

    def create_dirs(self, call: Call) -> None:
        storage.makedirs(call.path.decode())

    def delete_file(self, call: Call) -> None:
        if _entry(call.path.decode()).is_dir:
            raise files.error(errno.EISDIR, call.path.decode())
        storage.remove(call.path.decode())

    def delete_dir(self, call: Call) -> None:
        if not _entry(call.path.decode()).is_dir:
            raise files.error(errno.ENOTDIR, call.path.decode())
        storage.remove(call.path.decode())

    def delete_tree(self, call: Call) -> None:
        storage.remove(call.path.decode(), recursive=True)

    def rename(self, call: Call) -> None:
        storage.rename(call.path.decode(), call.target.decode(), overwrite=True)

    def children(self, call: Call) -> None:
        _answer(call, _names(call.path.decode()))

    def matches(self, call: Call) -> None:
        _answer(call, _glob(call.path.decode()))

    def files(self) -> list[BlockReader | BufferedWriter]:
        return list(self._files.values())

    def uri(self, call: Call) -> str:
        file = self._files.get(call.handle)
        return file.uri if file else (call.path or b"hdfs://").decode(errors="replace")

    def disown_files(self) -> None:
        """In a forked child. The files stay the parent's to write, and shim.c may still point into their blocks."""
        self._disowned.append(self._files)
        self._files, self.was_used = {}, False
        BlockReader.reading_ahead.clear()

    def _add(self, call: Call, file: BlockReader | BufferedWriter) -> None:
        call.handle = next(self._handles)
        self._files[call.handle] = file

    def _file(self, call: Call, kind: type[File]) -> File:
        if isinstance(file := self._files.get(call.handle), kind):
            return file
        raise OSError(errno.EBADF, "This hdfs:// file was opened before the process forked. Open it again")


def _entry(uri: str) -> storage.Entry:
    if entry := storage.stat(uri):
        return entry
    raise files.error(errno.ENOENT, uri)


def _names(folder: str) -> list[str]:
    names = (storage.name(entry.uri) for entry in storage.listdir(folder))
    return [name for name in names if not files.TEMPORARY_NAME.fullmatch(name)]


def _glob(pattern: str) -> list[str]:
    """Match as TensorFlow does on local disk: with the C library's fnmatch, one folder level at a time."""
    path = uris.split(pattern)[2]
    found, listed = [pattern.removesuffix(path) + "/"], False
    for part in filter(None, path.split("/")):
        listed = bool(re.search(r"[*?\[\\]", part))
        found = [storage.join(uri, name) for uri in found for name in (_matching(uri, part) if listed else [part])]
    return found if listed else [uri for uri in found if storage.stat(uri)]


def _matching(folder: str, pattern: str) -> list[str]:
    try:
        names = _names(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [name for name in names if _libc.fnmatch(pattern.encode(), name.encode(), _FNM_PATHNAME) == 0]


def _answer(call: Call, strings: Iterable[str]) -> None:
    packed = b"".join(string.encode() + b"\0" for string in strings)
    call.data = _libc.malloc(ctypes.c_size_t(len(packed) + 1))
    if not call.data:
        raise MemoryError
    ctypes.memmove(call.data, packed, len(packed))
    call.size = packed.count(b"\0")
