"""Thrift over a socket: plain, in frames, or in the frames of SASL with Kerberos."""

import io
import socket
import struct

from yarn_bootstrap.storage.gssapi import Context

MAX_FRAME_BYTES = 1 << 30
_START, _OK, _COMPLETE = 1, 2, 5
_NO_LAYER, _INTEGRITY, _PRIVACY = 1, 2, 4


class Transport:
    """It has the methods that a Thrift protocol calls. Failures are OSErrors."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._input = connected, connected.makefile("rb")
        self._frame, self._output = io.BytesIO(), bytearray()
        self._security: tuple[Context, bool] | None = None  # with whether it encrypts
        self.is_framed = self.has_sasl = False

    def set_timeout(self, seconds: float) -> None:
        self._socket.settimeout(seconds)

    def authenticate(self, principal: str) -> None:
        """By RFC 4752, with the ticket of this process."""
        context = Context(principal)
        self._negotiate(_START, b"GSSAPI", expects_answer=False)
        answer = self._negotiate(_OK, context.step(b""))
        while not context.is_established:
            answer = self._negotiate(_OK, context.step(answer))
        offer = context.unwrap(answer)
        layer = next(each for each in (_PRIVACY, _INTEGRITY, _NO_LAYER) if offer[0] & each or each == _NO_LAYER)
        self._negotiate(_COMPLETE, context.wrap(bytes([layer]) + b"\xff\xff\xff", encrypts=False))
        self._security = None if layer == _NO_LAYER else (context, layer == _PRIVACY)
        self.is_framed = self.has_sasl = True

    def _negotiate(self, status: int, data: bytes, expects_answer: bool = True) -> bytes:
        self._socket.sendall(struct.pack(">BI", status, len(data)) + data)
        if not expects_answer:
            return b""
        status, answer = self._exactly(1)[0], self._next_frame()
        if status not in (_OK, _COMPLETE):
            raise PermissionError(f"it refuses our Kerberos ticket: {answer.decode(errors='replace'):.300}")
        return answer

    def _exactly(self, count: int) -> bytes:
        if not 0 <= count <= MAX_FRAME_BYTES:
            raise ConnectionError("it does not speak Thrift in the way that hive-site.xml says")
        if len(data := self._input.read(count)) < count:
            raise ConnectionResetError("it closed the connection")
        return data

    def _next_frame(self) -> bytes:
        return self._exactly(int.from_bytes(self._exactly(4)))

    def read(self, count: int) -> bytes:
        if not self.is_framed:
            return self._exactly(count)
        data = self._frame.read(count)
        while len(data) < count:
            frame = self._next_frame()
            self._frame = io.BytesIO(self._security[0].unwrap(frame) if self._security else frame)
            data += self._frame.read(count - len(data))
        return data

    def write(self, data: bytes) -> None:
        self._output += data

    def flush(self) -> None:
        data, self._output = bytes(self._output), bytearray()
        data = self._security[0].wrap(data, self._security[1]) if self._security else data
        self._socket.sendall(len(data).to_bytes(4) + data if self.is_framed else data)

    def close(self) -> None:
        self._input.close()
        self._socket.close()
