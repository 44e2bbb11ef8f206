"""The secret and the deadline of a call."""

import socket

import pytest

from yarn_bootstrap.protocol import rpc
from yarn_bootstrap.protocol.store import MemoryStore, connect_store


def test_the_embedded_store_wants_its_secret():
    server = rpc.Server("127.0.0.1:0", MemoryStore().methods(), "the secret")
    with pytest.raises(rpc.Unreachable, match="another run"):
        connect_store(f"127.0.0.1:{server.port}", "a guess").get("key")
    server.close()


def test_a_server_that_never_answers_is_named_by_the_deadline():
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        pytest.raises(rpc.Unreachable, match=r"the coordinator at .* in 0\.3 s"),
    ):
        rpc.Client(f"127.0.0.1:{mute.getsockname()[1]}", "the coordinator").call("confirm", seconds=0.3)
