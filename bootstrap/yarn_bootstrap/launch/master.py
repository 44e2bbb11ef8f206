"""The supervisor of a run on YARN, which is the script of Skein's application master."""

import os
import sys
from typing import Any

from yarn_bootstrap import storage
from yarn_bootstrap.cluster import rpc
from yarn_bootstrap.cluster.application import Application, SkeinContainers, SkeinStore, own_host
from yarn_bootstrap.cluster.desk import Desk
from yarn_bootstrap.cluster.messages import EVALUATOR, PS, WORKER
from yarn_bootstrap.cluster.status import Status
from yarn_bootstrap.cluster.supervisor import Supervisor
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.launch import display, paths
from yarn_bootstrap.launch.request import RUNS_FOLDER, Request, check_job

CHECKPOINTS_LINE = "\n  checkpoints: "  # in the diagnostics, where a client that saw nothing else can find the record
_FINAL_STATUS = {"succeeded": "SUCCEEDED", "failed": "FAILED", "stopped": "KILLED"}


def supervise(job: str, args: list[str], **settings: Any) -> int:
    """Run the application to its end. The spec says how many of each role there are."""
    if "SKEIN_APPMASTER_ADDRESS" not in os.environ:
        raise UsageError("`master` is the master's script in a Skein spec: see yarn-app/ymnist.yaml")
    app = Application.from_current()
    containers = SkeinContainers(app)
    for name, service in containers.spec.services.items():
        if name.partition(".")[0] in containers.counts and (service.max_restarts or not service.allow_failures):
            raise UsageError(f"the service {name} needs `allow_failures: true` and no `max_restarts`: we restart it")
    counts = containers.counts
    request = Request(
        job, args, containers.spec.name, counts[WORKER], counts[PS], evaluator=counts[EVALUATOR] > 0, **settings
    )
    check_job(job)
    paths.check_data(args, on_cluster=True)

    desk = Desk()
    server = rpc.Server("[::]:0", desk.methods(app.id), app.secret())
    default_dir = storage.qualify(f"{RUNS_FOLDER}/{app.id}", on_cluster=True)
    briefing = request.briefing(app.id, default_dir, True, f"{own_host()}:{server.port}")
    hint = f"\n  Does that node have {sys.executable}? See: yarn logs -applicationId {app.id}"
    policy = request.policy(sizes=containers.sizes, start_hint=hint)
    supervisor = Supervisor(briefing, request.title, policy, SkeinStore(app), containers, desk)
    with display.Display() as log:

        def watch(status: Status) -> None:
            log.show(status)
            app.set_progress(status["fraction"] or 0)

        status = supervisor.run(paths.path_flag(args, "ckp_dir", on_cluster=True), watch)
    print(display.details(status), flush=True)
    supervisor.dismiss_all(status)
    end_application(app, status)
    return status["exit_code"]


def end_application(app: Application, status: Status) -> None:
    """The first cause comes first in YARN's diagnostics."""
    lines = [status["error"], display.summary(status), *(f"  note: {note}" for note in status["notes"])]
    app.shutdown(_FINAL_STATUS[status["state"]], "\n".join(filter(None, lines)))


def fail_application(message: str) -> None:
    """For errors that come before there is a supervisor. Does nothing outside YARN."""
    if "SKEIN_APPMASTER_ADDRESS" in os.environ:
        Application.from_current().shutdown("FAILED", message)
