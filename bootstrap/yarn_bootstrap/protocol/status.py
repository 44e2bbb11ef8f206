"""A run's status: the one object that `--json` prints, the store carries and the run record keeps."""

from typing import Any

Status = dict[str, Any]
LIVE_STATES = ("pending", "running")
TIMED_OUT = "the run has reached its --timeout, so it stops"
LABELS = {
    "start_up": "start-up",
    "input": "waiting for input",
    "computing": "computing",
    "ps": "talking to the ps",
    "other_workers": "waiting for other workers",
    "checkpoints": "checkpoints",
    "training": "training",
}


def blank(run_id: str | None, **known: Any) -> Status:
    """The status of a run that has said nothing yet."""
    return {
        "id": run_id,
        "name": None,
        "state": "pending",
        "exit_code": None,
        "error": None,
        "global_step": None,
        "last_step": None,
        "fraction": None,
        "loss": None,
        "examples": 0,
        "skipped_records": 0,
        "dropped_batches": 0,
        "training_seconds": 0,
        "examples_per_second": None,
        "time_spent": {},
        "advice": None,
        "metrics": {},
        "gauges": {},
        "restarts": 0,
        "restart_log": [],
        "notes": [],
        "ckp_dir": None,
        "checkpoint": None,
        "export_dir": None,
        "scalable": False,
        "wanted": {},
        "granted": {},
        "tasks": [],
        "page": None,
        "tensorboard": None,
        "provenance": {},
    } | known


def events(status: Status) -> list[str]:
    """What is worth saying once: the notes and the restarts."""
    restarts = [f"{r['task']}: {r['cause']}; {r['effect']} [{n}]" for n, r in enumerate(status["restart_log"], 1)]
    return [*status["notes"], *restarts]
