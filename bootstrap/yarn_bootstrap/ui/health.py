"""Says in one sentence how a run is. Pure logic."""

from yarn_bootstrap.protocol.status import Status
from yarn_bootstrap.ui.formats import duration

SILENT_SECONDS = 5  # with no step, or no new status, after which a run is no longer shown as healthy
GOOD, DOUBTFUL, BAD = "good", "doubtful", "bad"


def health(status: Status, age: float = 0) -> tuple[str, str]:
    """One of the three kinds, and the sentence. `age` is the seconds since the status was made."""
    step = "" if status["global_step"] is None else f" at step {status['global_step']:,}"
    if status["state"] == "succeeded":
        return GOOD, f"Succeeded{step}."
    if status["state"] == "failed":
        return BAD, f"Failed{step}, with exit code {status['exit_code']}."
    if status["state"] == "stopped":
        return DOUBTFUL, f"Stopped{step}. {status['stop_cause'] or ''}".strip()
    if age > SILENT_SECONDS:
        return DOUBTFUL, f"The run's supervisor has said nothing for {age:,.0f} s, so this may be out of date."
    if status["stop_cause"]:
        return DOUBTFUL, f"Stopping. {status['stop_cause']}"
    return _while_live(status)


def _while_live(status: Status) -> tuple[str, str]:
    granted, stall = status["granted"], status["stall"]
    lacking = [
        f"{granted.get(role, 0)} of {n} {role}" for role, n in status["wanted"].items() if granted.get(role, 0) < n
    ]
    if status["state"] == "pending":
        return DOUBTFUL, f"Waiting for containers: {', '.join(lacking)}." if lacking else "Starting its tasks."
    if stall and stall["seconds"] > SILENT_SECONDS:
        ending = f"Without one, the run fails in {duration(stall['limit'] - stall['seconds'])} ({stall['flag']})."
        return DOUBTFUL, f"No step for {stall['seconds']:,.0f} s. {ending}"
    if (restart := status["restart_log"][-1] if status["restart_log"] else None) and restart["seconds"] is None:
        return DOUBTFUL, f"Recovering from the loss of {restart['task']}: {restart['cause']}."
    if lacking:
        return DOUBTFUL, f"Running with {', '.join(lacking)} containers."
    if status["activity"]:
        return GOOD, f"Healthy: {status['activity']}."
    if stall and status["global_step"]:
        return GOOD, "Healthy: training."
    return GOOD, "Running, at work that takes no steps." if status["global_step"] else "Running, with no step so far."
