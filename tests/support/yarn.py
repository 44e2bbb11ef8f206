"""What YARN itself says of an application, and where its containers are."""

import contextlib
import json
import os
import urllib.request
from pathlib import Path

import skein

from support.runs import parent_of, until
from yarn_bootstrap.client.yarn.driver import shared
from yarn_bootstrap.protocol.skein_app import Application


def _get(cluster, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{cluster.resource_manager}/ws/v1/cluster/{path}", timeout=30) as reply:
        return json.load(reply)


def application(cluster, app_id):
    return _get(cluster, f"apps/{app_id}")["app"]


def applications(cluster):
    return {app["id"]: app for app in (_get(cluster, "apps")["apps"] or {}).get("app", [])}


def finished(cluster, app_id, seconds=400):
    until(f"{app_id} to end", lambda: application(cluster, app_id)["finalStatus"] != "UNDEFINED", seconds, every=1)
    return application(cluster, app_id)


def container_of(run, role, index):
    """Its process group: the task's parent is the zygote, which stays in it."""
    return os.getpgid(parent_of(run.task(role, index)["pid"]))


def master_of(hadoop, run):
    groups = [group for node in hadoop.running() if "nodemanager" in node for group in hadoop.containers(node)]
    wanted = application(hadoop, run.status()["id"])["amContainerLogs"].split("/")[-2]
    return next(g for g in groups if f"CONTAINER_ID={wanted}".encode() in Path(f"/proc/{g}/environ").read_bytes())


@contextlib.contextmanager
def idle_application():
    """A real Skein master, whose `worker` containers may be asked for but wait for ever to be granted."""
    nowhere = {"nodes": ["no-such-node"], "relax_locality": False}
    never = skein.Service(skein.Resources(128, 1), "true", **nowhere)
    worker = skein.Service(skein.Resources(128, 1), "true", instances=0, depends=["never"])
    spec = skein.ApplicationSpec(services={"never": never, "worker": worker}, master=skein.Master(script="sleep 900"))
    driver = shared()
    app_id = driver.client.submit(spec)
    try:
        yield Application(driver.client.connect(app_id).address, app_id)
    finally:
        driver.client.kill_application(app_id)
