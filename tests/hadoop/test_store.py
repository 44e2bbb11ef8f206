"""One contract for Skein's store and the embedded one."""

import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.yarn import idle_application
from yarn_bootstrap.errors import ClusterError
from yarn_bootstrap.protocol import rpc
from yarn_bootstrap.protocol.skein_app import SkeinStore
from yarn_bootstrap.protocol.store import MemoryStore, claim_slot, connect_store


@pytest.fixture(scope="module", params=["embedded", "skein"])
def backend(request):
    """A store, with a way to make an owner of keys and to end one."""
    if request.param == "embedded":
        memory, names = MemoryStore(), (f"worker_{n}" for n in range(999))
        server = rpc.Server("127.0.0.1:0", memory.methods(), "the secret")
        store = connect_store(f"127.0.0.1:{server.port}", "the secret")
        yield types.SimpleNamespace(store=store, new_owner=names.__next__, end=memory.release)
        server.close()
    else:
        request.getfixturevalue("hadoop")
        with idle_application() as app:
            new_owner = lambda: app.add_container("worker").id  # noqa: E731
            yield types.SimpleNamespace(store=SkeinStore(app), new_owner=new_owner, end=app.kill_container)


def test_values_come_back_by_key_and_by_prefix(backend):
    store, value = backend.store, {"text": "naïve <b>\n", "numbers": [1, 2.5, None]}
    for key in ("a/1", "a/2", "a", "a0", "b/1"):
        store.put(key, value)
    store.put("a/2", 0)
    store.delete("b/1")
    store.delete("b/1")

    assert store.get_prefix("a/") == {"1": value, "2": 0}
    assert (store.get("a"), store.get("b/1"), store.get_prefix("b/")) == (value, None, {})


def test_a_reply_may_be_over_4_mib(backend):
    for number in range(5):
        backend.store.put(f"large/{number}", "x" * 2**20)
    assert sum(map(len, backend.store.get_prefix("large/").values())) == 5 * 2**20


def test_racing_tasks_get_the_lowest_slots_and_an_ended_ones_slot_is_free_again(backend):
    owners = [backend.new_owner() for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        slots = list(pool.map(lambda owner: claim_slot(backend.store, "worker", owner), owners))
    assert sorted(slots) == list(range(8))

    backend.end(ended := owners[slots.index(3)])
    with pytest.raises(ClusterError):
        claim_slot(backend.store, "worker", ended)
    assert claim_slot(backend.store, "worker", backend.new_owner()) == 3
