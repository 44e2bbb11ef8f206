"""Follows a run to its end, and passes on the wish to stop it."""

import math
import sys
import time

from yarn_bootstrap.client.interrupts import Interrupts
from yarn_bootstrap.client.run import Run
from yarn_bootstrap.errors import ClusterError
from yarn_bootstrap.protocol.status import LIVE_STATES, TIMED_OUT, Status
from yarn_bootstrap.ui.terminal import Display

POLL_SECONDS = 0.5
OUTAGE_SECONDS = 600  # that a follower sits through, when neither the run nor its record nor YARN answers
DETACH_SECONDS = 30


def follow(
    run: Run, interrupts: Interrupts, allocation_timeout: float, detach: bool = False, timeout: float = math.inf
) -> Status:
    """Block until the run is over. One interrupt stops it with a checkpoint, as `timeout` does, and a second kills it.

    With `detach`, return as soon as its master answers, so that later commands know where that is.
    """
    try:
        return _follow(run, interrupts, allocation_timeout, detach, timeout)
    except Exception:
        if run.entry.state in LIVE_STATES:
            print(f"{run.entry.id} may still run. To end it: yarn-bootstrap stop {run.entry.id}", file=sys.stderr)
        raise


def _follow(run: Run, interrupts: Interrupts, allocation_timeout: float, detach: bool, timeout: float) -> Status:
    if run.entry.state not in LIVE_STATES:
        return run.status()
    began = answered_at = time.monotonic()
    with Display() as display:
        while True:
            try:
                if interrupts.count > 1:
                    display.say_once(f"killing {run.entry.id}")
                    run.kill()
                elif interrupts.count:
                    display.say_once(f"stopping {run.entry.id}, with a checkpoint; Ctrl-C again kills it at once")
                    run.ask_to_stop()
                elif time.monotonic() - began > timeout:
                    display.say_once(TIMED_OUT)
                    run.ask_to_stop(TIMED_OUT)
                status = run.status()
                answered_at = time.monotonic()
            except ClusterError as error:
                if interrupts.count > 1 or time.monotonic() - answered_at > OUTAGE_SECONDS:
                    raise
                display.say_once(f"{error}; trying again")
                time.sleep(POLL_SECONDS)
                continue
            display.show(status)
            if status["state"] not in LIVE_STATES:
                break
            if detach and not interrupts.count and (run.entry.address or time.monotonic() - began > DETACH_SECONDS):
                return status
            if not (status["wanted"] or run.entry.address) and time.monotonic() - began > allocation_timeout:
                run.kill()
                run.entry.update(state="failed")
                raise ClusterError(
                    f"YARN did not start the master of {run.entry.id} in {allocation_timeout:g} s"
                    " (--allocation-timeout), so it was withdrawn. The queue may be full."
                )
            time.sleep(POLL_SECONDS)
    run.await_yarn()
    return status
