"""How a run looks to a person: progress while it goes, and a summary when it is over."""

from collections.abc import Iterator

from yarn_bootstrap.progress import Progress, SayOnce
from yarn_bootstrap.protocol.status import LABELS, LIVE_STATES, Status, events, restart_text
from yarn_bootstrap.ui.formats import duration, inputs_text, snapshots_text
from yarn_bootstrap.ui.health import health

LINKS = {"page": "page", "tensorboard": "TensorBoard"}


class Display(Progress):
    """Shows each status that it is given. Notes and restarts are said once, and stay."""

    def __init__(self) -> None:
        super().__init__("training", unit="steps")
        self.say_once = SayOnce()

    def show(self, status: Status) -> None:
        self.say_once(*events(status))
        activity = status.get("activity")
        if status["state"] in LIVE_STATES:
            self.say_once(*(f"{label}: {status.get(key)}" for key, label in LINKS.items() if status.get(key)))
        if status["state"] == "pending":
            granted = (f"{status['granted'].get(role, 0)} of {n} {role}" for role, n in status["wanted"].items() if n)
            self.say_once(f"containers granted: {', '.join(granted)}" if status["wanted"] else "waiting for YARN")
        elif step := status["global_step"]:
            self.update(
                step, ", ".join(filter(None, [*_share(status), *_figures(status), activity])), status["last_step"]
            )
        elif activity:
            self.update(0, activity)
        elif (rows := status["examples"]) and status["global_step"] is None:  # `predict`, or a job with no step
            self._title, self._unit = "scoring" if status["job"].startswith("yarn_bootstrap.") else "reading", "rows"
            self.update(rows, ", ".join([*_share(status), *_figures(status)]))


def _share(status: Status) -> list[str]:
    """It moves only when a split is done, so a total that was worked out from it would wander."""
    return [f"{status['fraction']:.0%} of the data"] if status["fraction"] and not status["last_step"] else []


def _figures(status: Status) -> Iterator[str]:
    if status["loss"] is not None:
        yield f"loss {status['loss']:.4f}"
    if status["examples_per_second"]:
        yield f"{status['examples_per_second']:,.0f} examples/s"


def summary(status: Status) -> str:
    """All but the error."""
    step = "" if status["global_step"] is None else f" at step {status['global_step']:,}"
    rows: dict[str, object] = {
        "examples": f"{status['examples']:,}, {', '.join(_figures(status))}" if status["examples"] else None
    }
    rows["skipped records"] = f"{status['skipped_records']:,}" if status["skipped_records"] else None
    rows["dropped batches"] = status["dropped_batches"]
    rows["restarts"] = status["restarts"]
    rows |= {name.replace("_", " "): f"{value:.4f}" for name, value in status["metrics"].items()}
    for name, table in status.get("tables", {}).items():
        size = f"{table['bytes'] / (1 << 20):,.1f} MiB"
        rows[f"table {name}"] = f"{table['rows']:,} rows, {size}, {table['evicted']:,} evicted"
    spent = status.get("time_spent", {})
    rows["time"] = ", ".join(f"{LABELS[name]} {seconds:,.1f} s" for name, seconds in spent.items() if seconds >= 0.05)
    rows["advice"] = status.get("advice")
    rows["checkpoints"] = status["ckp_dir"]
    rows["export"] = status["export_dir"]
    rows["Keras model"] = status.get("keras_file")
    rows |= {label: status.get(key) for key, label in LINKS.items()}
    lines = [f"  {name}: {value}" for name, value in rows.items() if value]
    return "\n".join([f"{status['name'] or 'run'} ({status['id']}): {status['state']}{step}", *lines])


def _provenance(status: Status) -> dict[str, str | None]:
    known = status.get("provenance") or {}
    inputs = known.get("inputs")
    return {
        "code": known.get("code"),
        "environment": known.get("environment"),
        "inputs": inputs and f"{inputs_text(inputs)}, {inputs['hash']}",
        "snapshots": snapshots_text(known.get("snapshots", {})),
        "started from": known.get("init_from"),
        "to repeat it on this machine": known.get("command"),
    }


def details(status: Status) -> str:
    lines = [summary(status)]
    if status["state"] in LIVE_STATES:
        left = "" if status["seconds_left"] is None else f" About {duration(status['seconds_left'])} left."
        lines.append(f"  now: {health(status)[1]}{left}")
    for task in status["tasks"]:
        step = "" if task["step"] is None else f", step {task['step']:,}"
        where = f"{task['host']}:{task['port'] or '-'}, pid {task['pid'] or '-'}"
        memory = f", {task['memory_mib']:,} MiB" if task.get("memory_mib") else ""
        lines.append(f"  {task['role']} {task['index']}: {task['state']} on {where}{step}{memory}")
    lines += [f"  restart of {each['task']}: {restart_text(each)}" for each in status["restart_log"]]
    lines += [f"  note: {note}" for note in status["notes"]]
    lines += [f"  {name}: {value}" for name, value in _provenance(status).items() if value]
    return "\n".join(lines + ([f"error: {status['error']}"] if status["error"] else []))
