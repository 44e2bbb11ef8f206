"""Which container holds which slot, and which task runs in it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from yarn_bootstrap.protocol.config import RunConfig
from yarn_bootstrap.protocol.messages import (
    EVALUATOR,
    PS,
    ROLES,
    SERVER_ROLES,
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
    heard_at: float
    incarnation: int = 0  # of the task that it was last told to run
    started_at: float = 0.0
    leaving_since: float | None = None
    dismissed: bool = False

    @property
    def slot(self) -> Slot:
        return self.heartbeat.role, self.heartbeat.index

    @property
    def is_ps(self) -> bool:
        return self.heartbeat.role == PS

    @property
    def phase(self) -> str:
        """A heartbeat of an earlier incarnation says nothing of this one."""
        if not self.incarnation:
            return Phase.IDLE
        return self.heartbeat.phase if self.heartbeat.incarnation == self.incarnation else Phase.STARTING

    @property
    def at_work(self) -> bool:
        return self.phase in (Phase.STARTING, Phase.WAITING, Phase.RUNNING, Phase.FAILED)

    def __str__(self) -> str:
        return f"{self.heartbeat.role} {self.heartbeat.index} on {self.heartbeat.host}"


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
        self.has_started = self.managed_session = self.early_stop = False
        self._config, self._totals = config, totals
        self._addresses: dict[Slot, str] = {}  # the last known, so that a restart leaves no gap in a ClusterSpec

    def __iter__(self) -> Iterator[Member]:
        return iter(list(self.by_container.values()))

    def of(self, role: str) -> list[Member]:
        return [member for member in self if member.heartbeat.role == role]

    def live(self) -> dict[int, str]:
        """The role of each incarnation that is wanted."""
        return {member.incarnation: member.heartbeat.role for member in self if member.at_work}

    def observe(
        self, heartbeats: Mapping[str, Heartbeat], containers: Sequence[Container], workers: int | None, now: float
    ) -> list[Member]:
        """Returns those that are heard for the first time."""
        joined, self.granted = [], dict.fromkeys(ROLES, 0)
        for container in (each for each in containers if each.id not in self.gone):
            self.granted[container.role] += container.state == "running"
            if heartbeat := heartbeats.get(container.id):
                if container.id not in self.by_container:
                    joined.append(member := Member(container, heartbeat, now))
                    self.by_container[container.id] = self.last_holders[member.slot] = member
                self._hear(self.by_container[container.id], heartbeat, now)
        if workers and self.scalable:
            self.wanted[WORKER] = workers
        return joined

    def _hear(self, member: Member, heartbeat: Heartbeat, now: float) -> None:
        if heartbeat.sequence != member.heartbeat.sequence:
            member.heard_at = now
        member.heartbeat = heartbeat
        if not member.incarnation or heartbeat.incarnation != member.incarnation:
            return
        self._totals.add(heartbeat, now, steps=not self._config.plain and heartbeat.role != EVALUATOR)
        self.managed_session |= heartbeat.managed_session
        self.early_stop |= heartbeat.early_stop
        if heartbeat.port:
            self._addresses[member.slot] = f"{heartbeat.host}:{heartbeat.port}"
        if heartbeat.phase == Phase.DONE and not member.is_ps and member.leaving_since is None:
            self.done.add(member.slot)

    def dismiss(self, container: str) -> None:
        self.gone.add(container)
        if member := self.by_container.pop(container, None):
            member.dismissed = True

    def give_up(self, member: Member, everyone: bool) -> None:
        """Its task is no longer wanted. With `everyone` none is, and a new generation begins."""
        for affected in [member, *self] if everyone else [member]:
            affected.incarnation = 0
        if everyone:
            self.generation, self.is_released = self.generation + 1, False
            self.done.clear()
            self._totals.roll_back()

    def shrink(self, now: float) -> None:
        """Ask those beyond the wanted number to leave, and dismiss them once they have."""
        for member in self:
            if member.leaving_since is None and member.heartbeat.index >= self.wanted[member.heartbeat.role]:
                member.leaving_since = now
            if member.leaving_since is not None and not self.is_finishing(member, now - member.leaving_since):
                self.dismiss(member.container.id)
                self.done.discard(member.slot)
                self._addresses.pop(member.slot, None)

    def is_finishing(self, member: Member, seconds: float) -> bool:
        """Whether a worker that was asked to leave so long ago has work to hand back, and time left for that."""
        return (
            member.phase == Phase.RUNNING and member.heartbeat.managed_session and seconds <= self._config.stop_timeout
        )

    def start_tasks(self, may_release: bool, now: float) -> None:
        for member in self:
            if not member.incarnation and member.slot not in self.done and member.leaving_since is None:
                self.last_incarnation += 1
                member.incarnation, member.started_at = self.last_incarnation, now
        if (
            may_release
            and not self.is_released
            and not self.lacking({m.slot for m in self if m.phase == Phase.WAITING})
        ):
            self.is_released = self.has_started = True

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

    def cluster_for(self, member: Member) -> dict[str, list[str]] | None:
        if not self.is_released or member.phase != Phase.WAITING:
            return None
        if not member.is_ps and any(ps.phase not in (Phase.RUNNING, Phase.DONE) for ps in self.of(PS)):
            return None
        cluster = {}
        for role in SERVER_ROLES:
            addresses = [self._addresses.get((role, index), "") for index in range(self.wanted[role])]
            cluster[role] = list(itertools.dropwhile(lambda address: not address, addresses[::-1]))[::-1]
        return cluster
