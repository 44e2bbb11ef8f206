"""How a job that was started directly finds its peers: through Skein, through given addresses, or not at all."""

import ipaddress
import json
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.job_flags import FLAGS
from yarn_bootstrap.protocol import addresses, job_args, messages, rpc
from yarn_bootstrap.protocol.addresses import LOCAL_HOST
from yarn_bootstrap.protocol.config import Limits
from yarn_bootstrap.protocol.messages import PS, SERVER_ROLES, WORKER, Container, Heartbeat
from yarn_bootstrap.protocol.status import Status
from yarn_bootstrap.protocol.store import MemoryStore, Store, claim_slot, connect_store
from yarn_bootstrap.supervisor.coordinator.service import Coordinator
from yarn_bootstrap.supervisor.loop import Containers
from yarn_bootstrap.task.port_guard import ServerBinding

Hosts = dict[str, list[str]]


@dataclass
class Leader:
    """One task, ps 0 or else the chief, also runs the supervisor."""

    run_id: str
    counts: dict[str, int]
    containers: Containers
    coordinator: Coordinator
    address: str
    server: rpc.Server
    announce: Callable[[Status], None] = lambda status: None


@dataclass
class Rendezvous:
    store: Store
    container: str
    role: str
    index: int
    host: str
    secret: str
    leader: Leader | None
    binding: ServerBinding = field(default_factory=ServerBinding)


def find_peers() -> Rendezvous:
    if given := _given_place():
        return _at_addresses(*given)
    if "SKEIN_CONTAINER_ID" in os.environ:
        return _through_skein()
    return alone()


def alone() -> Rendezvous:
    rendezvous = _host_store(WORKER, LOCAL_HOST, {PS: 0, WORKER: 1}, f"{LOCAL_HOST}:0")
    rendezvous.binding = ServerBinding(alone=True)
    return rendezvous


def _given_place() -> tuple[Hosts, str, int] | None:
    """Flags that were typed come first, then the variables, TF_CONFIG, and last a job's own defaults for the flags."""
    names = job_args.PLACE_FLAGS
    typed = {name: FLAGS[name].value for name in names if not FLAGS[name].using_default_value}
    values = {name: FLAGS[name].value for name in names}
    if "WORKER_HOSTS" in os.environ:  # JOB_NAME alone means nothing: Jenkins sets it
        values |= {name: os.environ[name.upper()] for name in names if name.upper() in os.environ}
    elif os.environ.get("TF_CONFIG") and "worker_hosts" not in typed:
        values |= _from_tf_config(os.environ["TF_CONFIG"])
    elif not typed and ("SKEIN_CONTAINER_ID" in os.environ or not (values["job_name"] and values["worker_hosts"])):
        return None
    values |= typed
    hosts = {role: _addresses(values[f"{role}_hosts"]) for role in SERVER_ROLES}
    role, index = values["job_name"], str(values["task_index"] or 0)
    if role not in SERVER_ROLES or not hosts[WORKER]:
        raise UsageError(
            f"a task that is started by hand needs --worker_hosts, and --job_name ps or worker, not {role!r}"
        )
    if not index.isdecimal() or int(index) >= len(hosts[role]):
        raise UsageError(f"--task_index is {index}, but --{role}_hosts names {len(hosts[role])} tasks")
    return hosts, role, int(index)


def _from_tf_config(text: str) -> dict[str, object]:
    """A `chief` there is worker 0 here, and the workers follow it."""
    try:
        config = json.loads(text)
        cluster, role, index = config["cluster"], config["task"]["type"], int(config["task"].get("index", 0))
        chief = cluster.get("chief") or cluster.get("master") or []
        workers = [*chief, *cluster.get(WORKER, [])]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"TF_CONFIG must be JSON with a cluster and a task ({error!r})") from error
    index += len(chief) if role == WORKER else 0
    role = WORKER if role in ("chief", "master") else role
    return {"job_name": role, "task_index": index, "ps_hosts": cluster.get(PS, []), "worker_hosts": workers}


def _addresses(value: str | list[str] | None) -> list[str]:
    found = [each.strip() for each in (value.split(",") if isinstance(value, str) else value or []) if each.strip()]
    for address in found:
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise UsageError(f"a task's address is HOST:PORT, not {address!r}")
    return found


def _at_addresses(hosts: Hosts, role: str, index: int) -> Rendezvous:
    """Until all have met, the leader answers on its TensorFlow port, and tells the others where its store is."""
    first = PS if hosts[PS] else WORKER
    host, _, port = hosts[role][index].rpartition(":")
    if (role, index) == (first, 0):
        rendezvous = _host_store(role, host, {name: len(tasks) for name, tasks in hosts.items()}, "[::]:0")
        assert rendezvous.leader
        directions = [hosts, rendezvous.leader.address, rendezvous.secret]
        coordinator = rpc.Server(
            f"[::]:{port}", {"where": lambda: directions}, admits=_among(hosts)
        )  # it gives the secret
        rendezvous.binding = ServerBinding(int(port), release=coordinator.close)
        return rendezvous
    client = rpc.Client(hosts[first][0], f"{first} 0, which must start too and not yet be training,")
    known, address, secret = client.call("where", seconds=Limits.allocation_timeout, wait_for_ready=True)
    client.close()
    if known != hosts:
        raise UsageError(f"every task needs the same hosts, but {first} 0 has {known} and this one {hosts}")
    store, container = connect_store(address, secret), f"{role}_{index}"
    if not store.claim(f"{messages.SLOT_PREFIX}{role}/{index}", container):
        raise UsageError(f"another process is already {role} {index}")
    return Rendezvous(store, container, role, index, host, secret, None, ServerBinding(int(port)))


def _among(hosts: Hosts) -> Callable[[str], bool] | None:
    if (networks := addresses.allowed()) is None:
        return None
    names = {address.rpartition(":")[0] for tasks in hosts.values() for address in tasks}
    networks += [ipaddress.ip_network(address) for name in names for address in addresses.resolve(name)]
    return lambda caller: addresses.is_within(caller, networks)


class _StartedByOthers:
    """Processes that someone else started. We know of those that send heartbeats, and can neither add nor end any."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def add(self, role: str, size: int) -> None:
        raise UsageError("tasks that were started by hand cannot be added to")

    def remove(self, container: str) -> None:
        """Its desired state tells it to leave."""

    def list(self) -> list[Container]:
        heartbeats = self._store.get_prefix(messages.HEARTBEAT_PREFIX)
        return [Container(name, Heartbeat(**each).role, "running", each["host"]) for name, each in heartbeats.items()]


def _host_store(role: str, host: str, counts: dict[str, int], listen: str) -> Rendezvous:
    store, coordinator, secret, run_id = MemoryStore(), Coordinator(), secrets.token_hex(), messages.new_local_id()
    server = rpc.Server(listen, store.methods() | coordinator.methods(run_id), secret)
    leader = Leader(run_id, counts, _StartedByOthers(store), coordinator, f"{host}:{server.port}", server)
    return Rendezvous(store, f"{role}_0", role, claim_slot(store, role, f"{role}_0"), host, secret, leader)


def _through_skein() -> Rendezvous:
    from yarn_bootstrap.protocol import skein_app
    from yarn_bootstrap.supervisor import yarn
    from yarn_bootstrap.supervisor.yarn import end_application

    app, host = skein_app.Application.from_current(), skein_app.own_host()
    container, role = skein_app.own_container()
    store, containers = skein_app.SkeinStore(app), yarn.SkeinContainers(app)
    if "bootstrap master" in containers.spec.master.script:
        raise UsageError("with `yarn_bootstrap master` in a spec, its services run `yarn_bootstrap container`")
    rendezvous = Rendezvous(store, container, role, claim_slot(store, role, container), host, app.secret(), None)
    if (role, rendezvous.index) == (PS if containers.counts[PS] else WORKER, 0):

        def announce(status: Status) -> None:
            if status["state"] != "succeeded":  # Skein sees a success for itself, once every process has ended
                end_application(app, status)

        coordinator = Coordinator()
        server = rpc.Server("[::]:0", coordinator.methods(app.id), rendezvous.secret)
        rendezvous.leader = Leader(
            app.id, containers.counts, containers, coordinator, f"{host}:{server.port}", server, announce
        )
    return rendezvous
