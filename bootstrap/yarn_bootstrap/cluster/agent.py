"""The part of a container that outlives its tasks: it holds the slot, beats, and obeys the supervisor."""

import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Protocol

from yarn_bootstrap.cluster import messages, rpc
from yarn_bootstrap.cluster.messages import Briefing, Orders, Phase, Report, TaskState
from yarn_bootstrap.cluster.store import Store
from yarn_bootstrap.errors import ClusterError
from yarn_bootstrap.waiting import wait_for

BEAT_SECONDS = 0.5
EAGER_SECONDS = 0.1  # between looks at the orders, while new ones are due
BRIEFING_SECONDS = 900


class Task(Protocol):
    """The process that runs the job in this container."""

    state: TaskState

    def obey(self, orders: Orders) -> None:
        """Start, replace or end the process, or pass the orders on to it."""

    def listen(self, seconds: float) -> None:
        """Bring `state` up to date. Returns early when the phase changes."""


def await_briefing(store: Store) -> Briefing:
    found = wait_for("the run's supervisor", lambda: store.get(messages.BRIEFING_KEY), BRIEFING_SECONDS, EAGER_SECONDS)
    return Briefing(**found)


def serve(store: Store, container: str, seat: Report, task: Task, patience: float, leave: Callable[[], bool]) -> Orders:
    """Report and obey until dismissed, or until `leave()` holds once a report is out. Returns the last orders."""
    answered_at = time.monotonic()
    reported_at, reported_phase = 0.0, ""
    while True:
        now, leaving = time.monotonic(), leave()
        try:
            if leaving or task.state.phase != reported_phase or now - reported_at >= BEAT_SECONDS:
                seat.beat += 1
                store.put(messages.REPORT_PREFIX + container, dataclasses.asdict(seat) | dataclasses.asdict(task.state))
                reported_at, reported_phase = now, task.state.phase
            orders = Orders(**store.get(messages.ORDERS_PREFIX + container) or {})
            answered_at = now
        except rpc.Unreachable as error:
            if error.gone or time.monotonic() - answered_at > patience:
                return Orders(exit_code=ClusterError.exit_code, reason=f"lost the run's supervisor: {error}")
            logging.warning("%s; trying again", error)
        else:
            if leaving or orders.exit_code is not None:
                return orders
            task.obey(orders)
        settled = task.state.phase in (Phase.RUNNING, Phase.DONE)
        task.listen(BEAT_SECONDS if settled else EAGER_SECONDS)
