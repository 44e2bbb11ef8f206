"""HDFS as a pyarrow file system, with no JVM."""

import errno
import posixpath
from typing import Any

import hdfs_native
import pyarrow
from pyarrow.fs import FileInfo, FileSelector, FileSystemHandler, FileType

from yarn_bootstrap.storage import uris
from yarn_bootstrap.storage.hdfs_client import Client
from yarn_bootstrap.storage.hdfs_streams import Reader, Writer


class HdfsHandler(FileSystemHandler):
    def __init__(self, scheme: str, authority: str) -> None:
        self._client = Client(scheme, authority)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HdfsHandler) and other._client.root == self._client.root

    def get_type_name(self) -> str:
        return "hdfs-native"

    def normalize_path(self, path: str) -> str:
        return uris.normalize(path)

    def get_file_info(self, paths: list[str]) -> list[FileInfo]:
        return [self._info(path) for path in paths]

    def get_file_info_selector(self, selector: FileSelector) -> list[FileInfo]:
        path = selector.base_dir
        try:
            found = self._client.call(path, lambda native: list(native.list_status(path, selector.recursive)))
        except FileNotFoundError:
            if selector.allow_not_found:
                return []
            raise
        return [_describe(status.path, status) for status in found]

    def create_dir(self, path: str, recursive: bool) -> None:
        self._client.call(path, lambda native: native.mkdirs(path, 0o755, recursive))

    def delete_file(self, path: str) -> None:
        self.delete(path, recursive=False)

    def delete_dir(self, path: str) -> None:
        self.delete(path, recursive=True)

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        for info in self.get_file_info_selector(FileSelector(path, allow_not_found=missing_dir_ok)):
            self.delete_dir(info.path)

    def delete_root_dir_contents(self) -> None:
        raise PermissionError(errno.EPERM, "Refusing to empty a whole file system", self._client.root)

    def delete(self, path: str, recursive: bool) -> None:
        if not self._client.call(path, lambda native: native.delete(path, recursive), destructive=True):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", self._client.root + path)

    def move(self, src: str, dest: str) -> None:
        self.rename(src, dest, overwrite=True)

    def rename(self, src: str, dest: str, overwrite: bool) -> None:
        self._client.call(src, lambda native: native.rename(src, dest, overwrite), destructive=True)

    def copy_file(self, src: str, dest: str) -> None:
        with self.open_input_stream(src) as source, self.open_output_stream(dest, None) as target:
            target.upload(source)

    def open_input_file(self, path: str) -> pyarrow.NativeFile:
        return pyarrow.PythonFile(Reader(self._client, path), mode="r")

    open_input_stream = open_input_file

    def open_output_stream(self, path: str, metadata: Any) -> pyarrow.NativeFile:
        options = hdfs_native.WriteOptions(overwrite=True, create_parent=True)
        file = self._client.call(path, lambda native: native.create(path, options))
        return pyarrow.PythonFile(Writer(self._client, path, file), mode="w")

    def open_append_stream(self, path: str, metadata: Any) -> pyarrow.NativeFile:
        file = self._client.call(path, lambda native: native.append(path))
        return pyarrow.PythonFile(Writer(self._client, path, file), mode="w")

    def _info(self, path: str) -> FileInfo:
        try:
            return _describe(path, self._client.call(path, lambda native: native.get_file_info(path)))
        except (FileNotFoundError, NotADirectoryError):
            return FileInfo(path, FileType.NotFound)


def _describe(path: str, status: hdfs_native.FileStatus) -> FileInfo:
    kind = FileType.Directory if status.isdir else FileType.File
    return FileInfo(posixpath.normpath(path), kind, size=status.length, mtime_ns=status.modification_time * 1_000_000)
