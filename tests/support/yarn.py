"""What the ResourceManager itself says."""

import json
import urllib.request

from support.runs import until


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
