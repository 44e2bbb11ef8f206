"""A Kerberos client's side of GSSAPI, by the system's library. Its Python bindings would need a compiler."""

import ctypes
import weakref
from typing import Any

from yarn_bootstrap.errors import UsageError

_CONTINUE, _FAILED = 1, 0xFFFF0000
_FLAGS = 2 | 16 | 32  # mutual authentication, privacy and integrity
_GENERAL, _OF_KERBEROS = 1, 2  # kinds of status


class _Buffer(ctypes.Structure):
    _fields_ = (("length", ctypes.c_size_t), ("value", ctypes.POINTER(ctypes.c_char)))


def _given(data: bytes) -> Any:
    return ctypes.byref(_Buffer(len(data), ctypes.create_string_buffer(data, len(data) + 1)))


class Context:
    """With the service of that principal. Call `step` with each of its tokens until `is_established`."""

    def __init__(self, principal: str) -> None:
        try:
            self._library = library = ctypes.CDLL("libgssapi_krb5.so.2")
        except OSError as error:
            raise UsageError(f"Kerberos needs the system's GSSAPI library: {error}") from error
        self._principal, self._name, self._context = principal, ctypes.c_void_p(), ctypes.c_void_p()
        self.is_established, minor = False, ctypes.byref(ctypes.c_uint32())
        self._call("gss_import_name", _given(principal.encode()), None, ctypes.byref(self._name))
        weakref.finalize(self, library.gss_release_name, minor, ctypes.byref(self._name))
        weakref.finalize(self, library.gss_delete_sec_context, minor, ctypes.byref(self._context), None)

    def step(self, token: bytes) -> bytes:
        found, own = _Buffer(), (None, ctypes.byref(self._context), self._name, None, _FLAGS, 0, None)
        status = self._call("gss_init_sec_context", *own, _given(token), None, ctypes.byref(found), None, None)
        self.is_established = not status & _CONTINUE
        return self._taken(found)

    def wrap(self, data: bytes, encrypts: bool) -> bytes:
        self._call("gss_wrap", self._context, int(encrypts), 0, _given(data), None, ctypes.byref(found := _Buffer()))
        return self._taken(found)

    def unwrap(self, data: bytes) -> bytes:
        self._call("gss_unwrap", self._context, _given(data), ctypes.byref(found := _Buffer()), None, None)
        return self._taken(found)

    def _call(self, function: str, *args: Any) -> int:
        minor = ctypes.c_uint32()
        if (status := getattr(self._library, function)(ctypes.byref(minor), *args)) & _FAILED:
            cause = self._text(minor.value, _OF_KERBEROS) if minor.value else self._text(status, _GENERAL)
            raise UsageError(f"cannot authenticate to {self._principal}: {cause}.\n  Run `kinit`, or give a keytab.")
        return status

    def _text(self, status: int, kind: int) -> str:
        minor, more, found = ctypes.c_uint32(), ctypes.c_uint32(), _Buffer()
        how = ctypes.c_uint32(status), kind, None, ctypes.byref(more), ctypes.byref(found)
        self._library.gss_display_status(ctypes.byref(minor), *how)
        return self._taken(found).decode(errors="replace")

    def _taken(self, buffer: _Buffer) -> bytes:
        data = ctypes.string_at(buffer.value, buffer.length) if buffer.length else b""
        self._library.gss_release_buffer(ctypes.byref(ctypes.c_uint32()), ctypes.byref(buffer))
        return data
