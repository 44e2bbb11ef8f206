"""The supervisor's picture of a run: who sits in which slot, and what has been achieved. Pure logic."""

from dataclasses import dataclass, field
from typing import Any

from yarn_bootstrap.cluster import account
from yarn_bootstrap.cluster.messages import PS, WORKER, Container, Phase, Report

Slot = tuple[str, int]
CHIEF: Slot = (WORKER, 0)


@dataclass
class Seat:
    """A container that holds a slot. Times are on the supervisor's clock."""

    container: Container
    report: Report
    heard_at: float
    incarnation: int = 0  # of the task that it was last told to run
    started_at: float = 0.0
    leaving_since: float | None = None
    dismissed: bool = False
    doubt: dict[str, int] | None = None  # after an error: the beat that each ps must reach to be cleared of it

    @property
    def slot(self) -> Slot:
        return self.report.role, self.report.index

    @property
    def is_ps(self) -> bool:
        return self.report.role == PS

    @property
    def phase(self) -> str:
        """A report on an earlier incarnation says nothing of this one."""
        if not self.incarnation:
            return Phase.IDLE
        return self.report.phase if self.report.incarnation == self.incarnation else Phase.STARTING

    @property
    def at_work(self) -> bool:
        return self.phase in (Phase.STARTING, Phase.WAITING, Phase.RUNNING, Phase.FAILED)

    def __str__(self) -> str:
        return f"{self.report.role} {self.report.index} on {self.report.host}"


@dataclass
class Restart:
    task: str
    cause: str
    effect: str
    at: float
    waits_for: Slot | None  # None: any worker
    after: int  # the last incarnation from before it
    seconds: float | None = None  # until training went on


@dataclass
class Tally:
    """Totals over all incarnations."""

    step: int | None = None
    rolled_back: bool = False  # the next step that is reported may be lower
    last_step: int | None = None
    loss: float | None = None
    checkpoint: str = ""
    export_dir: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    gauges: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    restarts: list[Restart] = field(default_factory=list)
    seats: dict[Slot, Seat] = field(default_factory=dict)  # the last holder of each slot
    first_moved_at: float | None = None
    last_moved_at: float = 0.0
    _latest: dict[int, Report] = field(default_factory=dict)

    def add(self, report: Report, now: float, steps: bool) -> bool:
        """Take in a report of a wanted incarnation. Returns whether training moved on.

        Without `steps`, this task cannot tell us that, and is back at work as soon as it runs.
        """
        before = self._latest.get(report.incarnation, Report())
        self._latest[report.incarnation] = report
        if report.step is not None and report.step != before.step:
            self.step = report.step if self.rolled_back else max(self.step or 0, report.step)
            self.rolled_back = False
        if report.loss is not None and report.loss != before.loss:
            self.loss = report.loss
        self.last_step = report.last_step or self.last_step
        self.checkpoint = report.checkpoint or self.checkpoint
        self.export_dir = report.export_dir or self.export_dir
        self.metrics |= {name: value for name, value in report.metrics.items() if before.metrics.get(name) != value}
        self.gauges |= {name: value for name, value in report.gauges.items() if before.gauges.get(name) != value}
        for text in report.notes:
            self.note(text)
        moved = report.ticks > before.ticks
        if moved and self.first_moved_at is None:
            self.first_moved_at = now
        if moved:
            self.last_moved_at = now
        if moved or report.phase == Phase.DONE or (not steps and report.phase == Phase.RUNNING):
            for restart in self.restarts:
                concerned = restart.waits_for in (None, (report.role, report.index))
                if restart.seconds is None and concerned and report.incarnation > restart.after:
                    restart.seconds = round(now - restart.at, 2)
        return moved

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def time_spent(self) -> dict[str, float]:
        return account.seconds(self._latest.values(), self.first_moved_at, self.last_moved_at)

    def totals(self) -> dict[str, Any]:
        seconds: dict[int, float] = {}
        for report in self._latest.values():
            seconds[report.index] = seconds.get(report.index, 0) + report.seconds
        return {
            "examples": sum(report.examples for report in self._latest.values()),
            "skipped_records": sum(report.skipped for report in self._latest.values()),
            "dropped_batches": sum(report.dropped for report in self._latest.values()),
            "training_seconds": max(seconds.values(), default=0),
        }
