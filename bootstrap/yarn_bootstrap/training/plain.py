"""Prepares a task for a script that starts its own server, and has never heard of this package."""

import contextlib
import json
import os
import re
from collections.abc import Iterator

from yarn_bootstrap.cluster.link import Link
from yarn_bootstrap.cluster.messages import PS, WORKER, Phase
from yarn_bootstrap.launch.paths import path_flag
from yarn_bootstrap.training import server, watch


@contextlib.contextmanager
def place(link: Link) -> Iterator[list[str]]:
    """Wait for the peers, set the variables, and yield the script's arguments."""
    briefing = link.briefing
    with server.reserved_port() as port:
        ckp_dir = path_flag(briefing.args, "ckp_dir", briefing.on_cluster) or briefing.ckp_dir
        cluster, role, index = link.await_peers(port, ckp_dir), link.role, link.index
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
        watch.shorten_recovery_wait()
        link.update(phase=Phase.RUNNING)
        yield [re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), arg) for arg in briefing.args]
    link.update(phase=Phase.DONE)
