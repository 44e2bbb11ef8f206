"""What runs in a container, on YARN or on this machine: an agent, and the tasks that it has forked."""

import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path

from yarn_bootstrap.cluster import agent, rpc
from yarn_bootstrap.cluster.messages import Report
from yarn_bootstrap.cluster.output import Output, Relayed
from yarn_bootstrap.cluster.store import RemoteStore, Store, claim_slot
from yarn_bootstrap.cluster.tasks import ForkedTask
from yarn_bootstrap.cluster.zygote import Zygote

LOCAL_HOST = "127.0.0.1"


def on_yarn() -> int:
    if cores := os.environ.get("SKEIN_RESOURCE_VCORES"):  # TensorFlow would count the node's
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", cores)
        os.environ.setdefault("OMP_NUM_THREADS", cores)
        os.environ.setdefault("TF_NUM_INTEROP_THREADS", str(max(4, int(cores))))  # some of these wait, for input
    zygote = Zygote(Path())  # first, since all else is quick beside its import
    try:
        from yarn_bootstrap.cluster import application

        container, role = application.own_container()
        app = application.Application.from_current()
        store = application.SkeinStore(app)
        log = Path("/proc/self/fd/1")  # Skein has pointed it at the container's log
        output = Output(log) if log.is_file() else None
        return serve(store, container, role, application.own_host(), app.secret(), zygote.revive, Path(), output)
    finally:
        zygote.close()


def on_this_machine(folder: Path, container: str, role: str) -> int:
    store = RemoteStore(f"unix:{folder}/supervisor")
    return serve(store, container, role, LOCAL_HOST, "", lambda: str(folder / "zygote"), folder)


def serve(
    store: Store,
    container: str,
    role: str,
    host: str,
    secret: str,
    zygote: Callable[[], str],
    scratch: Path,
    output: Output | None = None,
) -> int:
    """Hold a slot until dismissed. `zygote` returns the path of the socket at which tasks are forked."""
    index = claim_slot(store, role, container)
    briefing = agent.await_briefing(store)
    request = {"briefing": dataclasses.asdict(briefing), "secret": secret, "seat": [role, index, host]}
    task = ForkedTask(zygote, request, scratch, briefing.heartbeat_timeout)
    try:
        seat = Report(role=role, index=index, host=host)
        watched: agent.Task = task
        if output:
            desk = rpc.Client(briefing.desk, "the run's supervisor", secret)
            watched = Relayed(task, output, desk, (role, index, container))
        orders = agent.serve(store, container, seat, watched, 3 * briefing.heartbeat_timeout, leave=lambda: False)
    finally:
        task.end()
    if briefing.on_cluster:
        print(f"{role} {index} leaves: {orders.reason}", file=sys.stderr)
    return orders.exit_code or 0
