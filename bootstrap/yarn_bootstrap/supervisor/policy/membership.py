"""Which container holds which slot, and which task runs in it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from yarn_bootstrap.protocol.config import RunConfig
from yarn_bootstrap.protocol.messages import (
    EVALUATOR,
    PS,
    ROLES,
    SERVER_ROLES,
    UNASSIGNED,
    WORKER,
    Container,
    Heartbeat,
    Phase,
    Slot,
)
from yarn_bootstrap.supervisor.policy.totals import Totals

CHIEF: Slot = (WORKER, 0)


@dataclass
class Member:
    """A container that holds a slot. Times are on the supervisor's clock."""

    container: Container
    heartbeat: Heartbeat
    index: int
    joined_at: float
    heard_at: float
    incarnation: int = 0  # of the task that it was last told to run
    started_at: float = 0.0
    leaving_since: float | None = None
    dismissed: bool = False

    @property
    def slot(self) -> Slot:
        return self.container.role, self.index

    @property
    def is_ps(self) -> bool:
        return self.container.role == PS

    @property
    def phase(self) -> str:
        """A heartbeat of an earlier incarnation says nothing of this one."""
        if not self.incarnation:
            return Phase.IDLE
        return self.heartbeat.phase if self.heartbeat.incarnation == self.incarnation else Phase.STARTING

    @property
    def at_work(self) -> bool:
        return self.phase in (Phase.STARTING, Phase.WAITING, Phase.RUNNING, Phase.FAILED)

    @property
    def is_starting(self) -> bool:
        """Its task has no address yet, or failed before it had one."""
        return self.phase == Phase.STARTING or (self.phase == Phase.FAILED and self.heartbeat.port is None)

    @property
    def has_failed_at_work(self) -> bool:
        return self.phase == Phase.FAILED and not self.is_starting

    def __str__(self) -> str:
        return f"{self.container.role} {self.index} on {self.heartbeat.host}"


class Membership:
    def __init__(self, config: RunConfig, totals: Totals, recover: bool) -> None:
        self.wanted, self.granted = config.counts, dict.fromkeys(ROLES, 0)
        self.by_container: dict[str, Member] = {}
        self.last_holders: dict[Slot, Member] = {}
        self.done: set[Slot] = set()
        self.gone: set[str] = set()  # containers to be ended, if they still live
        self.generation = self.last_incarnation = 0
        self.recover, self.scalable = recover, recover and config.ps > 0 and not config.plain
        self.is_released = False  # this generation's tasks have been told of each other
        self.has_started = self.managed_session = self.early_stop = self.needs_evaluator = self.has_saved_last = False
        self._config, self._totals = config, totals
        self._addresses: dict[Slot, str] = {}  # the last known, so that a restart leaves no gap in a ClusterSpec
        self._paused_until: dict[Slot, float] = {}
        self._fewest_workers = self.wanted[WORKER]  # that were ever wanted

    def __iter__(self) -> Iterator[Member]:
        return iter(list(self.by_container.values()))

    def of(self, role: str) -> list[Member]:
        return [member for member in self if member.container.role == role]

    def live(self) -> dict[int, str]:
        """The role of each incarnation that is wanted. A worker has "" until it has started, so none waits for it."""
        roles = ((member, member.container.role) for member in self if member.at_work)
        return {member.incarnation: "" if role == WORKER and member.is_starting else role for member, role in roles}

    def observe(
        self, heartbeats: Mapping[str, Heartbeat], containers: Sequence[Container], workers: int | None, now: float
    ) -> None:
        if workers and self.scalable and workers != self.wanted[WORKER]:
            self._totals.scalings.append((now, workers))
            self.wanted[WORKER], self._fewest_workers = workers, min(workers, self._fewest_workers)
        self.granted, free = dict.fromkeys(ROLES, 0), {role: self._free_indexes(role) for role in ROLES}
        for container in (each for each in containers if each.id not in self.gone):
            self.granted[container.role] += container.state == "running"
            if heartbeat := heartbeats.get(container.id):
                if container.id not in self.by_container:
                    index = next(free[container.role]) if heartbeat.index == UNASSIGNED else heartbeat.index
                    self._admit(Member(container, heartbeat, index, now, now))
                self._hear(self.by_container[container.id], heartbeat, now)

    def _free_indexes(self, role: str) -> Iterator[int]:
        """The lowest first, and those with work left before the rest."""
        wanted, taken = self.wanted[role], {member.index for member in self.of(role)}
        indexes = itertools.chain(sorted(range(wanted), key=lambda i: (role, i) in self.done), itertools.count(wanted))
        yield from (index for index in indexes if index not in taken)

    def _admit(self, member: Member) -> None:
        self.by_container[member.container.id] = self.last_holders[member.slot] = member

    def promote(self, worker: Member, now: float) -> None:
        """Give its container to the chief, whose slot is empty."""
        worker.dismissed, worker.leaving_since = True, now
        self._admit(Member(worker.container, worker.heartbeat, CHIEF[1], worker.joined_at, worker.heard_at))

    def is_spare(self, slot: Slot) -> bool:
        """Whether training goes on without it."""
        return self.has_started and self.recover and not self._config.plain and slot[0] != PS and slot != CHIEF

    def _hear(self, member: Member, heartbeat: Heartbeat, now: float) -> None:
        if heartbeat.sequence != member.heartbeat.sequence:
            member.heard_at = now
        member.heartbeat = heartbeat
        if not member.incarnation or heartbeat.incarnation != member.incarnation:
            return
        self._totals.add(heartbeat, now, steps=not self._config.plain and heartbeat.role != EVALUATOR)
        self.managed_session |= heartbeat.managed_session
        self.early_stop |= heartbeat.early_stop
        self.needs_evaluator |= heartbeat.needs_evaluator
        self.has_saved_last |= heartbeat.saved_last
        if heartbeat.port:
            self._addresses[member.slot] = f"{heartbeat.host}:{heartbeat.port}"
        if heartbeat.phase == Phase.DONE and not member.is_ps and member.leaving_since is None:
            self.done.add(member.slot)

    def dismiss(self, container: str) -> None:
        self.gone.add(container)
        if member := self.by_container.pop(container, None):
            member.dismissed = True

    def give_up(self, member: Member, everyone: bool, until: float = 0) -> None:
        """Its task is no longer wanted, nor another before `until`. With `everyone` a new generation begins."""
        self._paused_until[member.slot] = until
        for affected in [member, *self] if everyone else [member]:
            affected.incarnation = 0
        if everyone:
            self.generation, self.is_released = self.generation + 1, False
            self.done.clear()
            self._totals.roll_back()

    def shrink(self, now: float) -> None:
        """Ask those beyond the wanted number to leave, and dismiss them once they have. An error is judged first."""
        for member in self:
            if member.leaving_since is None and member.index >= self.wanted[member.container.role]:
                member.leaving_since = now
            if member.has_failed_at_work:
                continue
            if member.leaving_since is not None and not self.is_finishing(member, now - member.leaving_since):
                self.dismiss(member.container.id)
                self.done.discard(member.slot)
                self._addresses.pop(member.slot, None)

    def is_finishing(self, member: Member, seconds: float) -> bool:
        """Whether a worker that was asked to leave so long ago has work to hand back, and time left for that."""
        return (
            member.phase == Phase.RUNNING and member.heartbeat.managed_session and seconds <= self._config.stop_timeout
        )

    def start_tasks(self, members: Iterable[Member], now: float) -> None:
        for member in members:
            is_due = member.slot not in self.done and now >= self._paused_until.get(member.slot, 0)
            if not member.incarnation and is_due and member.leaving_since is None:
                self.last_incarnation += 1
                member.incarnation, member.started_at = self.last_incarnation, now

    def release(self, may_release: bool) -> None:
        if may_release and not (self.is_released or self.lacking({m.slot for m in self if m.phase == Phase.WAITING})):
            self.is_released = self.has_started = True

    @property
    def chief_decides(self) -> bool:
        """Whether the work is done when the chief's is, even if a worker is missing."""
        return self.managed_session or self._config.chief or self._config.min_workers is not None

    def unfinished_workers(self) -> set[Slot]:
        """Those whose share of the work may be undone. One that `scale` added has a share only once it has come."""
        slots = ((WORKER, index) for index in range(self.wanted[WORKER]))
        return {slot for slot in slots if slot[1] < self._fewest_workers or slot in self._addresses} - self.done

    def workers_needed(self) -> int:
        """Once training has begun, it can go on with the chief alone."""
        if self.has_started and not self._config.plain:
            return 1
        return min(self._config.min_workers or self.wanted[WORKER], self.wanted[WORKER])

    def lacking(self, present: set[Slot]) -> dict[str, int]:
        """How many of each role training cannot do without."""
        lacking = {
            PS: sum((PS, index) not in present for index in range(self.wanted[PS])),
            WORKER: max(self.workers_needed() - sum(role == WORKER for role, _ in present), CHIEF not in present),
        }
        return {role: int(count) for role, count in lacking.items() if count > 0}

    def cluster(self) -> dict[str, list[str]]:
        """Up to the highest index that has an address."""
        counts = {role: 1 + max((i for of, i in self._addresses if of == role), default=-1) for role in SERVER_ROLES}
        return {role: [self._addresses.get((role, i), "") for i in range(count)] for role, count in counts.items()}
