"""Makes a run's status from what its policy knows."""

from collections.abc import Mapping
from typing import Any

from yarn_bootstrap.protocol.messages import Phase
from yarn_bootstrap.protocol.status import Status, blank
from yarn_bootstrap.supervisor import time_breakdown
from yarn_bootstrap.supervisor.policy.machine import Policy
from yarn_bootstrap.supervisor.policy.membership import Member


def describe(policy: Policy, facts: Mapping[str, Any], fraction: float | None, earlier: Status | None) -> Status:
    """`earlier` is the record left by an application master that was lost."""
    outcome, totals = policy.outcome, policy.totals
    counters = totals.counters()
    restarts = [
        {"task": r.task, "cause": r.cause, "effect": r.effect, "time": facts["started"] + r.at, "seconds": r.seconds}
        for r in totals.restarts
    ]
    notes, spent = list(totals.notes), totals.time_spent()
    if earlier:
        before = earlier.get("time_spent", {})
        spent = {name: before.get(name, 0) + spent.get(name, 0) for name in before | spent}
        counters = {name: value + earlier[name] for name, value in counters.items()}
        notes = list(dict.fromkeys(earlier["notes"] + notes))
        restarts = [*earlier["restart_log"], _lost_master(earlier, facts, totals.first_moved_at), *restarts]
    step = totals.step
    return blank(None, **facts, **counters) | {
        "started": (earlier or facts)["started"],
        "state": outcome.state if outcome else "running" if policy.has_started else "pending",
        "exit_code": outcome and outcome.exit_code,
        "error": outcome and outcome.error,
        "global_step": step,
        "last_step": totals.last_step,
        "fraction": min(1, step / totals.last_step) if step and totals.last_step else fraction,
        "loss": totals.loss,
        "examples_per_second": counters["examples"] / counters["training_seconds"]
        if counters["training_seconds"]
        else None,
        "time_spent": {name: round(seconds, 2) for name, seconds in spent.items()},
        "advice": time_breakdown.advice(spent) if outcome else None,
        "metrics": dict(totals.metrics),
        "gauges": dict(totals.gauges),
        "restarts": len(restarts),
        "restart_log": restarts,
        "notes": notes,
        "checkpoint": totals.checkpoint or None,
        "export_dir": totals.export_dir or None,
        "scalable": policy.scalable,
        "wanted": {role: count for role, count in policy.wanted.items() if count},
        "granted": dict(policy.granted),
        "tasks": [_task(member, bool(outcome)) for _, member in sorted(totals.members.items())],
    }


def _lost_master(earlier: Status, facts: Mapping[str, Any], moved_at: float | None) -> dict[str, Any]:
    return {
        "task": "the application master",
        "cause": "it was lost",
        "effect": "a new attempt falls back to the last checkpoint",
        "time": earlier["updated"],
        "seconds": None if moved_at is None else round(facts["started"] + moved_at - earlier["updated"], 2),
    }


def _task(member: Member, over: bool) -> dict[str, Any]:
    heartbeat, state = member.heartbeat, str(member.phase)
    if member.dismissed and (member.at_work or state == Phase.IDLE):
        state = "lost"
    elif over and state not in (Phase.DONE, Phase.LEFT, Phase.FAILED):
        state = "ended"
    fields = ("role", "index", "host", "port", "pid", "step", "examples", "memory_mib")
    return {name: getattr(heartbeat, name) for name in fields} | {"state": state, "container": member.container.id}
