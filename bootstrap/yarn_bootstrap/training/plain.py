"""Prepares a task for a script that starts its own server, and has never heard of this package."""

import json
import os
import re
import time
from typing import NoReturn

from yarn_bootstrap.cluster.door import Door
from yarn_bootstrap.cluster.link import Link
from yarn_bootstrap.cluster.messages import PS, WORKER, Phase
from yarn_bootstrap.launch.paths import path_flag
from yarn_bootstrap.training import watch


def take_place(link: Link, door: Door) -> list[str]:
    """Wait for the peers, set the variables, and return the script's arguments."""
    briefing = link.briefing
    ckp_dir = path_flag(briefing.args, "ckp_dir", briefing.on_cluster) or briefing.ckp_dir
    cluster, role, index = door.await_peers(ckp_dir), link.role, link.index
    if briefing.chief:
        cluster = cluster | {"chief": cluster[WORKER][:1], WORKER: cluster[WORKER][1:]}
        if role == WORKER:
            role, index = (WORKER, index - 1) if index else ("chief", 0)
    values = {"job_name": role, "task_index": str(index)}
    values |= {f"{each}_hosts": ",".join(cluster[each]) for each in (PS, WORKER)}
    os.environ.update({name.upper(): value for name, value in values.items()})
    jobs = {name: addresses for name, addresses in cluster.items() if addresses}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": jobs, "task": {"type": role, "index": index}})
    values["ckp_dir"] = ckp_dir
    watch.install(link, None, lambda: None)
    link.update(phase=Phase.RUNNING)
    return [re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), arg) for arg in briefing.args]


def serve_on(link: Link) -> NoReturn:
    """The script is over, but its server stays until the run ends: a peer's new session would wait for it for ever."""
    link.update(phase=Phase.DONE)
    while True:
        time.sleep(3600)
