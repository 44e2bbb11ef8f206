"""`submit --name`: start a run only if no run of that name lives, and none has done the same work."""

import logging
import shlex
import time
from collections.abc import Callable
from typing import Any

import skein

from yarn_bootstrap import storage
from yarn_bootstrap.client import registry
from yarn_bootstrap.client.connection import Connection, Forgotten
from yarn_bootstrap.client.yarn.connection import YarnConnection
from yarn_bootstrap.client.yarn.driver import Driver
from yarn_bootstrap.client.yarn.fingerprint import Fingerprint
from yarn_bootstrap.errors import ClusterError, UsageError
from yarn_bootstrap.progress import say
from yarn_bootstrap.protocol.status import LIVE_STATES
from yarn_bootstrap.rundir import name_claims

SUBMITTING_SECONDS = 45  # for a claim to become an application, before its submitter is taken for dead
TRIES = 5


def submit(
    driver: Driver, application: skein.ApplicationSpec, ours: Fingerprint, again: bool, send: Callable[[], Connection]
) -> Connection:
    """The run to follow: the one that `send` starts, or an earlier one. With `again`, never one that is over."""
    name, script, tags = application.name, application.master.script, application.tags
    for _ in range(TRIES):
        before = name_claims.newest(name)
        if before and (earlier := _run_of(before, name, driver)) and _serves(earlier, before.fields(), ours, again):
            return earlier
        if claim := name_claims.take(name, before, ours.asked, ours.provenance):
            application.master.script = f"export {name_claims.VARIABLE}={shlex.quote(claim.uri)}\n{script}"
            application.tags = tags | {claim.fields()["tag"]}
            try:
                run = send()
            except Exception:
                claim.decide(None)
                raise
            if claim.decide(run.entry.id):
                run.entry.update(holds_name=True)
                return run
            run.kill()  # we were so slow that another submission gave our claim up
    raise ClusterError(f"other submissions took the name {name} {TRIES} times while this one tried to")


def _run_of(claim: name_claims.Claim, name: str, driver: Driver) -> Connection | None:
    deadline, tag = time.monotonic() + SUBMITTING_SECONDS, claim.fields()["tag"]
    while not (decided := claim.run()):
        listed = driver.client.get_applications(skein.model.ApplicationState.values(), name=name)
        entry = storage.stat(claim.uri)
        is_old = entry and time.time() - entry.mtime > 10 * SUBMITTING_SECONDS  # allows for clocks that differ
        if found := next((report.id for report in listed if tag in report.tags), None):
            claim.decide(found)
        elif is_old or time.monotonic() > deadline:
            claim.decide(None)
        else:
            time.sleep(1)
    return YarnConnection(registry.entry_of(decided["id"], name, decided["ckp_dir"]), driver) if decided["id"] else None


def _serves(earlier: Connection, claim: dict[str, Any], ours: Fingerprint, again: bool) -> bool:
    try:
        status = earlier.status()
    except Forgotten:
        return False  # and so it is over
    title = f"{claim['name']} ({status['id']})"
    if status["state"] in LIVE_STATES:
        if claim["asked"] != ours.asked:
            raise UsageError(
                f"{title} is still running, with another job or other arguments.\n"
                f"  Give another --name, or wait for it: yarn-bootstrap wait {status['id']}"
            )
        if claim["made_of"] != ours.provenance:
            logging.warning("%s may have begun with other code or inputs than there are now", title)
        say(f"{title} is running already, and is followed")
        return True
    if again or status["state"] != "succeeded" or not ours.is_repeat_of(claim, status):
        return False
    say(f"{title} has succeeded on the same code, arguments and inputs. To run anyway: --again")
    return True
