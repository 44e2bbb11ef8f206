"""The supervisor of a run on YARN, which is the script of Skein's application master."""

import functools
import os
import sys
import urllib.parse
from typing import Any

from yarn_bootstrap import storage
from yarn_bootstrap.cluster import rpc
from yarn_bootstrap.cluster.application import Application, SkeinContainers, SkeinStore, own_host, role_of
from yarn_bootstrap.cluster.desk import Desk
from yarn_bootstrap.cluster.messages import EVALUATOR, PS, WORKER
from yarn_bootstrap.cluster.status import Status
from yarn_bootstrap.cluster.supervisor import Supervisor
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.launch import display, names, paths, provenance, spec
from yarn_bootstrap.launch.oversight import Oversight
from yarn_bootstrap.launch.request import RUNS_FOLDER, Request, check_job
from yarn_bootstrap.storage import hadoop_conf, hadoop_user

CHECKPOINTS_LINE = "\n  checkpoints: "  # in the diagnostics, where a client that saw nothing else can find the record
_FINAL_STATUS = {"succeeded": "SUCCEEDED", "failed": "FAILED", "stopped": "KILLED"}


def supervise(job: str, args: list[str], **settings: Any) -> int:
    """Run the application to its end. The spec says how many of each role there are."""
    if "SKEIN_APPMASTER_ADDRESS" not in os.environ:
        raise UsageError("`master` is the master's script in a Skein spec: see yarn-app/ymnist.yaml")
    app = Application.from_current()
    containers = SkeinContainers(app)
    for name, service in containers.spec.services.items():
        if role_of(name) in containers.counts and (service.max_restarts or not service.allow_failures):
            raise UsageError(f"the service {name} needs `allow_failures: true` and no `max_restarts`: we restart it")
    counts = containers.counts
    request = Request(
        job, args, containers.spec.name, counts[WORKER], counts[PS], evaluator=counts[EVALUATOR] > 0, **settings
    )
    claim = names.Claim(os.environ[names.VARIABLE]) if names.VARIABLE in os.environ else None
    if claim and not claim.decide(app.id):
        raise UsageError(f"a later submission has taken the name {request.name}, so this one does not train")
    check_job(job)
    paths.check_data(args, on_cluster=True)

    desk = Desk()
    server = rpc.Server("[::]:0", desk.methods(app.id), app.secret())
    default_dir = storage.qualify(f"{RUNS_FOLDER}/{app.id}", on_cluster=True)
    briefing = request.briefing(app.id, default_dir, True, f"{own_host()}:{server.port}")
    hint = f"\n  Does that node have {sys.executable}? See: yarn logs -applicationId {app.id}"
    policy = request.policy(sizes=containers.sizes, start_hint=hint)
    supervisor = Supervisor(briefing, request.title, policy, SkeinStore(app), containers, desk)
    supervisor.provenance.known = provenance.of_master(request)
    with display.Display() as log, Oversight(supervisor, request, functools.partial(_proxied, app)) as oversight:

        def watch(status: Status) -> None:
            nonlocal claim
            if claim and status["ckp_dir"]:
                claim.point_at(app.id, status["ckp_dir"])
                claim = None
            log.show(status)
            oversight.watch(status)
            app.set_progress(status["fraction"] or 0)

        status = supervisor.run(paths.path_flag(args, "ckp_dir", on_cluster=True), watch)
    print(display.details(status), flush=True)
    supervisor.dismiss_all(status)
    end_application(app, status)
    return status["exit_code"]


def _proxied(app: Application, name: str, url: str) -> str:
    """A page's address behind the ResourceManager. Skein links to the run's page, and that to TensorBoard."""
    is_board = name == "tensorboard"
    may_link = all(value in os.environ.get(key, "") for key, value in spec.LINKS_ENV.items())
    address = app.ui.add_page(name, url, "Run" if may_link and not is_board else None).address
    # YARN's proxy passes on no POST, which TensorBoard then does without. With no Kerberos, a name is enough.
    query = {"tensorboardColab": "true"} if is_board else {}
    query |= {} if hadoop_user.is_secure(settings := hadoop_conf.load()) else {"user.name": hadoop_user.user(settings)}
    return f"{address}?{urllib.parse.urlencode(query)}".rstrip("?")


def end_application(app: Application, status: Status) -> None:
    """The first cause comes first in YARN's diagnostics."""
    lines = [status["error"], display.summary(status), *(f"  note: {note}" for note in status["notes"])]
    app.shutdown(_FINAL_STATUS[status["state"]], "\n".join(filter(None, lines)))


def fail_application(message: str) -> None:
    """For errors that come before there is a supervisor. Does nothing outside YARN."""
    if "SKEIN_APPMASTER_ADDRESS" in os.environ:
        Application.from_current().shutdown("FAILED", message)
