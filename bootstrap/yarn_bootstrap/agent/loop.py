"""The part of a container that outlives its tasks: it holds the slot, beats, and obeys the supervisor."""

import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Protocol

from yarn_bootstrap.errors import ClusterError
from yarn_bootstrap.protocol import messages, rpc
from yarn_bootstrap.protocol.messages import DesiredState, Heartbeat, Phase, RunInfo, TaskState
from yarn_bootstrap.protocol.store import Store
from yarn_bootstrap.waiting import wait_for

HEARTBEAT_SECONDS = 0.5
EAGER_SECONDS = 0.1  # between looks at the orders, while new ones are due
RUN_INFO_SECONDS = 900


class Task(Protocol):
    """The process that runs the job in this container."""

    state: TaskState

    def reconcile(self, desired: DesiredState) -> None:
        """Start, replace or end the process, or pass the orders on to it."""

    def listen(self, seconds: float) -> None:
        """Bring `state` up to date. Returns early when the phase changes."""


def await_run_info(store: Store) -> RunInfo:
    found = wait_for("the run's supervisor", lambda: store.get(messages.RUN_INFO_KEY), RUN_INFO_SECONDS, EAGER_SECONDS)
    return RunInfo(**found)


def serve(
    store: Store, container: str, member: Heartbeat, task: Task, retry_seconds: float, leave: Callable[[], bool]
) -> DesiredState:
    """Report and obey until dismissed, or until `leave()` holds once a report is out. Returns the last orders."""
    answered_at = time.monotonic()
    sent_at, sent_phase = 0.0, ""
    while True:
        now, leaving = time.monotonic(), leave()
        try:
            if leaving or task.state.phase != sent_phase or now - sent_at >= HEARTBEAT_SECONDS:
                member.sequence += 1
                store.put(
                    messages.HEARTBEAT_PREFIX + container, dataclasses.asdict(member) | dataclasses.asdict(task.state)
                )
                sent_at, sent_phase = now, task.state.phase
            desired = DesiredState(**store.get(messages.DESIRED_PREFIX + container) or {})
            answered_at = now
        except rpc.Unreachable as error:
            if error.gone or time.monotonic() - answered_at > retry_seconds:
                return DesiredState(exit_code=ClusterError.exit_code, reason=f"lost the run's supervisor: {error}")
            logging.warning("%s; trying again", error)
        else:
            if leaving or desired.exit_code is not None:
                return desired
            task.reconcile(desired)
        settled = task.state.phase in (Phase.RUNNING, Phase.DONE)
        task.listen(HEARTBEAT_SECONDS if settled else EAGER_SECONDS)
