"""Loads shim.c into TensorFlow, turns exceptions into its status codes, and winds down before Python exits."""

import atexit
import ctypes
import errno
import gc
import logging
import os
import sys
from pathlib import Path
from types import FrameType
from typing import NoReturn

import tensorflow as tf

from yarn_bootstrap.errors import BootstrapError, ClusterError, StorageUnavailable, UsageError
from yarn_bootstrap.storage import retry
from yarn_bootstrap.storage.plugin.open_files import BlockReader, BufferedWriter
from yarn_bootstrap.storage.plugin.operations import Call, Operations
from yarn_bootstrap.waiting import wait_for

_LIBRARY = Path(__file__).with_name("shim.so")
_CODES = {
    errno.ENOENT: tf.errors.NOT_FOUND,
    errno.EEXIST: tf.errors.ALREADY_EXISTS,
    errno.EACCES: tf.errors.PERMISSION_DENIED,
    errno.EDQUOT: tf.errors.RESOURCE_EXHAUSTED,
    errno.EISDIR: tf.errors.FAILED_PRECONDITION,
    errno.ENOTDIR: tf.errors.FAILED_PRECONDITION,
    errno.ENOTEMPTY: tf.errors.FAILED_PRECONDITION,
}

_operations = Operations()


def install() -> None:
    if not _LIBRARY.exists():
        raise BootstrapError(f"{_LIBRARY} is missing. It is built during installation: install yarn-bootstrap again")
    shim = ctypes.CDLL(str(_LIBRARY))
    framework = ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")))
    shim.connect_python(_serve, framework.TF_SetStatus, ctypes.pythonapi.Py_IsInitialized)
    tf.experimental.register_filesystem_plugin(str(_LIBRARY))
    os.register_at_fork(after_in_child=shim.reset_gate)
    os.register_at_fork(after_in_child=_operations.disown_files)
    atexit.register(_leave, shim)


@ctypes.CFUNCTYPE(None, ctypes.POINTER(Call))
def _serve(pointer: "ctypes._Pointer[Call]") -> None:
    call = pointer.contents
    try:
        _operations.serve(call)
        call.code = tf.errors.OK
    except (KeyboardInterrupt, SystemExit) as signalled:
        _raise_in(sys._getframe().f_back, signalled)
    except Exception as error:  # noqa: BLE001 (TensorFlow raises it again, as a status)
        text = str(error) if isinstance(error, OSError | BootstrapError) else f"{error!r} in {_operations.uri(call)}"
        call.message = text.encode(errors="replace")[: Call.message.size - 1].decode(errors="ignore").encode()
        call.code = _code(error)


def _raise_in(caller: FrameType | None, signalled: BaseException) -> None:
    """What a signal handler raises cannot pass through TensorFlow, so raise it when its caller goes on."""

    def trace(*_: object) -> NoReturn:
        raise signalled  # which also turns tracing off

    if caller:
        caller.f_trace = trace
        sys.settrace(lambda *_: None)


def _code(error: BaseException) -> int:
    # Never UNAVAILABLE or ABORTED: a session takes those for a lost peer, and starts again for ever.
    if isinstance(error, StorageUnavailable):
        return tf.errors.DEADLINE_EXCEEDED
    if isinstance(error, UsageError | UnicodeError):
        return tf.errors.INVALID_ARGUMENT
    return _CODES.get(getattr(error, "errno", 0), tf.errors.UNKNOWN)


def _leave(shim: ctypes.CDLL) -> None:
    """Save what is unwritten, and see every other thread out of Python while it can still run."""
    try:
        if _operations.was_used:
            _drain_tensorflow()
    finally:
        shim.close_gate()
        BlockReader.may_read_ahead = False
        for file in _operations.files():
            if isinstance(file, BufferedWriter):
                file.release()
        try:
            wait_for(
                "TensorFlow's threads to finish with HDFS",
                lambda: not shim.close_gate() and not BlockReader.reading_ahead,
                retry.timeout() + 5,
                every=0.005,
            )
        except ClusterError as error:
            logging.warning("%s", error)


def _drain_tensorflow() -> None:
    """TensorFlow's writers hold data back until they are destroyed, which is after the gate has closed."""
    kinds = (tf.compat.v2.summary.SummaryWriter, tf.compat.v1.summary.FileWriter, tf.io.TFRecordWriter)
    # Not isinstance, which would wake lazy modules and proxies.
    things = gc.get_objects()
    wanted = {kind for kind in set(map(type, things)) if any(base in kinds for base in kind.__mro__)}
    for writer in [thing for thing in things if type(thing) in wanted]:
        try:
            if isinstance(writer, tf.io.TFRecordWriter):
                writer.close()
            elif isinstance(writer, tf.compat.v1.summary.FileWriter):
                writer.event_writer.flush()
            elif tf.executing_eagerly():
                writer.flush()
        except tf.errors.OpError as error:
            logging.warning("A writer that was left open could not be flushed: %s", error.message)
