"""A run's status: the one object that `--json` prints, the store carries and the run record keeps."""

from collections.abc import Mapping
from typing import Any

from yarn_bootstrap.cluster import account
from yarn_bootstrap.cluster.messages import Phase
from yarn_bootstrap.cluster.policy import Policy
from yarn_bootstrap.cluster.seats import Seat

Status = dict[str, Any]
LIVE_STATES = ("pending", "running")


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


def describe(policy: Policy, facts: Mapping[str, Any], fraction: float | None, earlier: Status | None) -> Status:
    """`earlier` is the record left by an application master that was lost."""
    outcome, tally = policy.outcome, policy.tally
    totals = tally.totals()
    restarts = [
        {"task": r.task, "cause": r.cause, "effect": r.effect, "time": facts["started"] + r.at, "seconds": r.seconds}
        for r in tally.restarts
    ]
    notes, spent = list(tally.notes), tally.time_spent()
    if earlier:
        before = earlier.get("time_spent", {})
        spent = {name: before.get(name, 0) + spent.get(name, 0) for name in before | spent}
        totals = {name: value + earlier[name] for name, value in totals.items()}
        notes = list(dict.fromkeys(earlier["notes"] + notes))
        restarts = [*earlier["restart_log"], _lost_master(earlier, facts, tally.first_moved_at), *restarts]
    step = tally.step
    return blank(None, **facts, **totals) | {
        "started": (earlier or facts)["started"],
        "state": outcome.state if outcome else "running" if policy.has_started else "pending",
        "exit_code": outcome and outcome.exit_code,
        "error": outcome and outcome.error,
        "global_step": step,
        "last_step": tally.last_step,
        "fraction": min(1, step / tally.last_step) if step and tally.last_step else fraction,
        "loss": tally.loss,
        "examples_per_second": totals["examples"] / totals["training_seconds"] if totals["training_seconds"] else None,
        "time_spent": {name: round(seconds, 2) for name, seconds in spent.items()},
        "advice": account.advice(spent) if outcome else None,
        "metrics": dict(tally.metrics),
        "gauges": dict(tally.gauges),
        "restarts": len(restarts),
        "restart_log": restarts,
        "notes": notes,
        "checkpoint": tally.checkpoint or None,
        "export_dir": tally.export_dir or None,
        "scalable": policy.scalable,
        "wanted": {role: count for role, count in policy.wanted.items() if count},
        "granted": dict(policy.granted),
        "tasks": [_task(seat, bool(outcome)) for _, seat in sorted(tally.seats.items())],
    }


def _lost_master(earlier: Status, facts: Mapping[str, Any], moved_at: float | None) -> dict[str, Any]:
    return {
        "task": "the application master",
        "cause": "it was lost",
        "effect": "a new attempt falls back to the last checkpoint",
        "time": earlier["updated"],
        "seconds": None if moved_at is None else round(facts["started"] + moved_at - earlier["updated"], 2),
    }


def _task(seat: Seat, over: bool) -> dict[str, Any]:
    report, state = seat.report, str(seat.phase)
    if seat.dismissed and (seat.at_work or state == Phase.IDLE):
        state = "lost"
    elif over and state not in (Phase.DONE, Phase.LEFT, Phase.FAILED):
        state = "ended"
    fields = ("role", "index", "host", "port", "pid", "step", "examples", "memory_mib")
    return {name: getattr(report, name) for name in fields} | {"state": state, "container": seat.container.id}


def events(status: Status) -> list[str]:
    """What is worth saying once: the notes and the restarts."""
    restarts = [f"{r['task']}: {r['cause']}; {r['effect']} [{n}]" for n, r in enumerate(status["restart_log"], 1)]
    return [*status["notes"], *restarts]
