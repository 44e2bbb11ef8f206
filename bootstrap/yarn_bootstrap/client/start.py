"""Starts a run on this machine or on YARN. What is slow to import is imported only for the kind that needs it."""

from typing import Any

from yarn_bootstrap import progress
from yarn_bootstrap.client import login
from yarn_bootstrap.client.connection import Connection
from yarn_bootstrap.client.follow import follow
from yarn_bootstrap.client.interrupts import Interrupts
from yarn_bootstrap.client.run import Run
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.protocol.commands import Launch, Waiting
from yarn_bootstrap.protocol.config import Login, RunConfig
from yarn_bootstrap.protocol.messages import new_local_id
from yarn_bootstrap.protocol.status import Status


def start(config: RunConfig, on: str = "local") -> Run:
    """Start a run `on` "local" or "yarn", and return without waiting for it. What is sure to fail is refused here.

    The run goes on if this process ends. On YARN, an earlier run of the same `name` and work is returned in its place.
    """
    if on not in ("local", "yarn"):
        raise UsageError(f'a run is on "local" or on "yarn", not on {on!r}')
    with login.applied(config), progress.silenced():
        if on == "local":
            from yarn_bootstrap.client import local

            local.check(config)
            connection = Connection(local.start(config))
        else:
            from yarn_bootstrap.client.yarn import submit

            connection = submit.submit(config, Interrupts())
    return Run(connection, Waiting(allocation_timeout=config.allocation_timeout, **config.changed(Login)))


def in_foreground(config: Launch, on_yarn: bool, claims_name: bool = True) -> tuple[Status, bool]:
    """Start a run and follow it, with progress and Ctrl-C. Returns its last status, and whether it was interrupted."""
    with login.applied(config), Interrupts() as interrupts:
        if on_yarn:
            from yarn_bootstrap.client.yarn import submit

            limits = Waiting(timeout=config.timeout, allocation_timeout=config.allocation_timeout)
            status = follow(submit.submit(config, interrupts, claims_name), limits, interrupts, detach=config.detach)
        else:
            from yarn_bootstrap.client import local

            with interrupts.immediate():
                local.check(config)
            status = local.supervise(config, new_local_id(), interrupts)
    return status, interrupts.count > 0


def dry_run(config: RunConfig) -> Any:
    """The Skein spec that would be sent."""
    from yarn_bootstrap.client.yarn import submit

    with login.applied(config):
        return submit.dry_run(config)
