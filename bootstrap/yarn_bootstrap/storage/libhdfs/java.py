"""Calls into the JVM that libhdfs has started. Numbers are places in JNI's table of functions, which never change."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_int64, c_uint8, c_void_p
from pathlib import Path
from typing import Any

_JNI_1_6 = 0x10006
_KINDS = {"L": (0, c_void_p), "[": (0, c_void_p), "Z": (3, c_uint8), "J": (18, c_int64), "V": (27, None)}


class JavaError(RuntimeError):
    """Its text is the class and the message of a Java exception."""


def _function(owner: c_void_p, number: int, result: Any, *args: Any) -> Any:
    table = ctypes.cast(owner, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0]
    return ctypes.CFUNCTYPE(result, c_void_p, *map(type, args))(table[number])(owner, *args)


class Java:
    """One thread's way into the JVM. Objects are numbers, which hold while it is attached, unless they are kept."""

    def __init__(self, env: c_void_p) -> None:
        self._env = env

    def _jni(self, number: int, result: Any, *args: Any) -> Any:
        value = _function(self._env, number, result, *args)
        if thrown := _function(self._env, 15, c_void_p):
            _function(self._env, 17, None)
            raise JavaError(self.text(self.call(thrown, "toString", "()Ljava/lang/String;")))
        return value

    def _class(self, name: str) -> c_void_p:
        return c_void_p(self._jni(6, c_void_p, c_char_p(name.encode())))

    def _member(self, number: int, owner: c_void_p, name: str, signature: str) -> c_void_p:
        return c_void_p(self._jni(number, c_void_p, owner, c_char_p(name.encode()), c_char_p(signature.encode())))

    def _invoke(self, number: int, result: Any, owner: c_void_p, method: c_void_p, args: tuple[int | str, ...]) -> Any:
        values = (c_int64 * len(args))(*(self.string(arg) if isinstance(arg, str) else arg for arg in args))
        return self._jni(number, result, owner, method, ctypes.cast(values, c_void_p))

    def new(self, name: str, signature: str, *args: int | str) -> int:
        kind = self._class(name)
        return int(self._invoke(30, c_void_p, kind, self._member(33, kind, "<init>", signature), args))

    def call(self, target: int, name: str, signature: str, *args: int | str) -> Any:
        offset, result = _KINDS[signature.rpartition(")")[2][0]]
        method = self._member(33, c_void_p(self._jni(31, c_void_p, c_void_p(target))), name, signature)
        return self._invoke(36 + offset, result, c_void_p(target), method, args)

    def call_static(self, owner: str, name: str, signature: str, *args: int | str) -> int:
        kind = self._class(owner)
        return int(self._invoke(116, c_void_p, kind, self._member(113, kind, name, signature), args))

    def string(self, text: str) -> int:
        data = text.encode("utf-16-le")
        return int(self._jni(163, c_void_p, c_char_p(data), c_int(len(data) // 2)))

    def text(self, string: int) -> str:
        size = self._jni(164, c_int, c_void_p(string))
        buffer = ctypes.create_string_buffer(2 * size)
        self._jni(220, None, c_void_p(string), c_int(0), c_int(size), ctypes.cast(buffer, c_void_p))
        return buffer.raw.decode("utf-16-le", "replace")

    def array_of(self, kind: str, item: int) -> int:
        return int(self._jni(172, c_void_p, c_int(1), self._class(kind), c_void_p(item)))

    def items(self, array: int) -> Iterator[int]:
        """All that is made of one item holds only until the next."""
        for place in range(self._jni(171, c_int, c_void_p(array))):
            self._jni(19, c_int, c_int(32))
            yield self._jni(173, c_void_p, c_void_p(array), c_int(place))
            self._jni(20, c_void_p, c_void_p())

    def keep(self, target: int) -> int:
        return int(self._jni(21, c_void_p, c_void_p(target)))


@contextlib.contextmanager
def attached(libjvm: Path) -> Iterator[Java]:
    """A thread that libhdfs has attached stays so, since libhdfs remembers that."""
    machine, env = c_void_p(), c_void_p()
    ctypes.CDLL(str(libjvm)).JNI_GetCreatedJavaVMs(ctypes.byref(machine), 1, ctypes.byref(c_int()))
    is_new = machine and _function(machine, 6, c_int, c_void_p(ctypes.addressof(env)), c_int(_JNI_1_6))
    if not machine or (is_new and _function(machine, 7, c_int, c_void_p(ctypes.addressof(env)), c_void_p())):
        raise JavaError("libhdfs has no running JVM")
    try:
        yield Java(env)
    finally:
        if is_new:
            _function(machine, 5, c_int)
