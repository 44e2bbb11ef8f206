"""Every decision of a run, as a state machine over snapshots and a clock. It does no I/O."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from yarn_bootstrap.errors import STOPPED_EXIT_CODE, ClusterError, JobError, UsageError
from yarn_bootstrap.protocol.config import Limits, Request
from yarn_bootstrap.protocol.messages import (
    EVALUATOR,
    PS,
    ROLES,
    SERVER_ROLES,
    WORKER,
    Container,
    DesiredState,
    Fault,
    Heartbeat,
    Phase,
)
from yarn_bootstrap.supervisor.policy import explain
from yarn_bootstrap.supervisor.policy.membership import CHIEF, Member, Slot
from yarn_bootstrap.supervisor.policy.totals import Restart, Totals

FAILED_STARTS = 3  # containers of one role in a row that end before they report
STORAGE_RETRIES = 3
PS_FIRST_SECONDS, MAKE_ROOM_SECONDS = 8, 30
GRACE_SECONDS = 4  # for stacks to arrive, or a ps to leave


@dataclass(frozen=True)
class Outcome:
    state: str  # "succeeded", "failed" or "stopped"
    exit_code: int
    error: str | None = None


SUCCEEDED = Outcome("succeeded", 0)
STOPPED = Outcome("stopped", STOPPED_EXIT_CODE)


@dataclass(frozen=True)
class Snapshot:
    """Read the reports before the containers: a slot's new holder is then never seen beside a live old one."""

    heartbeats: Mapping[str, Heartbeat]
    containers: Sequence[Container]
    may_start: bool = True  # the checkpoint directory is ours
    stop: bool = False
    workers: int | None = None


@dataclass
class Actions:
    desired: dict[str, DesiredState] = field(default_factory=dict)
    add: list[tuple[str, int]] = field(default_factory=list)  # role and size


class Policy:
    """Call `step` until `outcome` is set. Without `recover`, nothing can be restarted and any loss ends the run."""

    def __init__(
        self,
        counts: Mapping[str, int],
        limits: Limits,
        min_workers: int | None = None,
        sizes: Mapping[str, Sequence[int]] | None = None,
        recover: bool = True,
        start_hint: str = "",
        plain: bool = False,
        chief: bool = False,
    ) -> None:
        self.wanted = dict.fromkeys(ROLES, 0) | dict(counts)
        self.members: dict[str, Member] = {}
        self.totals = Totals()
        self.scalable = recover and counts[PS] > 0 and not plain
        self.generation = 0
        self.outcome: Outcome | None = None
        self.has_started = False
        self.granted = dict.fromkeys(ROLES, 0)
        self.limits, self._min_workers, self._recover, self._start_hint = limits, min_workers, recover, start_hint
        self._sizes, self._plain, self._chief = sizes or {}, plain, chief
        self._size = dict.fromkeys(ROLES, 0)
        self._incarnation = 0
        self.gone: set[str] = set()  # containers to be ended, if they still live
        self._granted_at: dict[str, float] = {}
        self._addresses: dict[Slot, str] = {}  # the last known, so that a restart leaves no gap in a ClusterSpec
        self._done: set[Slot] = set()
        self._released = self._managed_session = self._early_stop = False
        self._spent = self._storage_faults = 0
        self._failed_starts = dict.fromkeys(ROLES, 0)
        self._short_since: float | None = None
        self._moved_at: float | None = None
        self._has_moved = False
        self._stop_since: float | None = None
        self._ending: tuple[Outcome, float] | None = None
        self._now = self._squeezed_since = self._made_room_at = 0.0
        self._actions = Actions()

    @classmethod
    def of(cls, request: Request, **how: Any) -> "Policy":
        return cls(request.counts, request.limits, request.min_workers, plain=request.plain, chief=request.chief, **how)

    def step(self, snapshot: Snapshot, now: float) -> Actions:
        self._now, self._actions = now, Actions()
        self._observe(snapshot)
        if not self._ending:
            self._recover_losses()
        if not (self._ending or self.outcome):
            self._check_end()
        if not (self._ending or self.outcome) and self._stop_since is None:
            self._resize(snapshot.containers)
            self._start_tasks(snapshot.may_start)
            self._check_deadlines(snapshot.containers)
        if self._ending and not self.outcome:
            self._hear_last_words(*self._ending)
        self._actions.desired = {container: self._desired(member) for container, member in self.members.items()}
        return self._actions

    def live(self) -> dict[int, str]:
        """The role of each incarnation that is wanted."""
        return {member.incarnation: member.heartbeat.role for member in self.members.values() if member.at_work}

    def fail(self, error: str, exit_code: int) -> None:
        """The first cause stands."""
        self.outcome = self.outcome or Outcome("failed", exit_code, error)

    def _role(self, role: str) -> list[Member]:
        return [member for member in self.members.values() if member.heartbeat.role == role]

    # What happened

    def _observe(self, snapshot: Snapshot) -> None:
        containers = [container for container in snapshot.containers if container.id not in self.gone]
        for container in containers:
            if heartbeat := snapshot.heartbeats.get(container.id):
                self._hear(container, heartbeat)
            if container.state == "running":
                self._granted_at.setdefault(container.id, self._now)
        if snapshot.stop and self._stop_since is None:
            self._stop_since = self._now
        if snapshot.workers and self.scalable:
            self.wanted[WORKER] = snapshot.workers
        for container in containers:
            if container.state == "ended":
                self._lose(container, *explain.of_ended_container(container))
        self.granted = {role: sum(c.role == role and c.state == "running" for c in containers) for role in ROLES}

    def _hear(self, container: Container, heartbeat: Heartbeat) -> None:
        if container.id not in self.members:
            self.members[container.id] = Member(container, heartbeat, self._now)
            self.totals.members[heartbeat.role, heartbeat.index] = self.members[container.id]
            self._failed_starts[container.role] = 0
        member = self.members[container.id]
        if heartbeat.sequence != member.heartbeat.sequence:
            member.heard_at = self._now
        member.heartbeat = heartbeat
        if not member.incarnation or heartbeat.incarnation != member.incarnation:
            return
        if self.totals.add(heartbeat, self._now, steps=not self._plain and heartbeat.role != EVALUATOR):
            self._moved_at, self._has_moved = self._now, True
        self._managed_session |= heartbeat.managed_session
        self._early_stop |= heartbeat.early_stop
        if heartbeat.port:
            self._addresses[member.slot] = f"{heartbeat.host}:{heartbeat.port}"
        if heartbeat.phase == Phase.DONE and not member.is_ps and member.leaving_since is None:
            self._done.add(member.slot)
        if heartbeat.wants_stop and self._stop_since is None:
            self._stop_since = self._now
            self.totals.note(f"{member} was sent a signal to stop, so the run stops")

    def _dismiss(self, container: str) -> None:
        self.gone.add(container)
        if member := self.members.pop(container, None):
            member.dismissed = True

    def _lose(self, container: Container, cause: str, kind: explain.Ending) -> None:
        """A container has ended or gone silent. That is no fault of the job's, and spends no budget."""
        member = self.members.get(container.id)
        self._dismiss(container.id)
        if self._ending or (member and not member.at_work and kind != explain.Ending.MEMORY):
            return
        who = str(member or f"a {container.role} container on {container.host or 'no host yet'}")
        if kind == explain.Ending.MEMORY:
            self._grow(container, who, cause)
        elif not member and kind == explain.Ending.EXITED:
            self._failed_starts[container.role] += 1
            if self._failed_starts[container.role] >= FAILED_STARTS or not self._recover:
                self.fail(f"{who} ended before its task could start: {cause}{self._start_hint}", ClusterError.exit_code)
        if member and member.at_work:
            self._restart(member, cause, member.heard_at)

    def _grow(self, container: Container, who: str, cause: str) -> None:
        role, sizes = container.role, self._sizes.get(container.role, ())
        if container.size + 1 >= len(sizes):
            self.fail(explain.out_of_memory(who, cause, role, sizes), JobError.exit_code)
        else:
            self._size[role] = max(self._size[role], container.size + 1)
            self.totals.note(explain.more_memory(who, cause, role, sizes[self._size[role]]))

    # What to do about it

    def _recover_losses(self) -> None:
        """Losses come first, those of a ps before all, since they explain the errors that follow them."""
        for member in sorted(self.members.values(), key=lambda member: not member.is_ps):
            if self._now - member.heard_at > self.limits.heartbeat_timeout:
                self._lose(member.container, explain.silence(self.limits.heartbeat_timeout), explain.Ending.TAKEN)
            elif member.phase == Phase.FAILED and member.heartbeat.fault in (Fault.KILLED, Fault.FROZEN, Fault.STORAGE):
                self._retry(member)
        failed = [member for member in self.members.values() if member.phase == Phase.FAILED]
        if not failed or self.outcome:
            return
        first = min(failed, key=lambda member: (member.heartbeat.fault == Fault.PEER, member.heartbeat.failed_at))
        if not self._ps_cleared(first):
            return
        if first.heartbeat.fault == Fault.PEER:
            self._retry(first)
        else:
            error = UsageError if first.heartbeat.fault == Fault.USAGE else JobError
            self.fail(explain.failure(first), error.exit_code)

    def _ps_cleared(self, failed: Member) -> bool:
        """An error is the job's own only if every ps, or in a plain job every task, has been heard from since."""
        if failed.pending_blame is None:
            peers = self.members.values() if self._plain else self._role(PS)
            serving = [member for member in peers if member is not failed and member.phase == Phase.RUNNING]
            failed.pending_blame = {member.container.id: member.heartbeat.sequence + 2 for member in serving}
        return all(
            ps in self.members and self.members[ps].heartbeat.sequence >= sequence
            for ps, sequence in failed.pending_blame.items()
        )

    def _retry(self, member: Member) -> None:
        self._spent += 1
        self._storage_faults += member.heartbeat.fault == Fault.STORAGE
        if not self._recover:
            self.fail(explain.failure(member), ClusterError.exit_code)
        elif self._storage_faults > STORAGE_RETRIES:
            self.fail(
                f"{explain.failure(member)}\n  It was tried {self._storage_faults} times.", ClusterError.exit_code
            )
        elif self._spent > self.limits.max_restarts:
            self.fail(explain.out_of_restarts(member, self.limits.max_restarts), ClusterError.exit_code)
        else:
            frozen = member.heartbeat.fault == Fault.FROZEN
            self._restart(member, member.heartbeat.message, self._now - frozen * self.limits.heartbeat_timeout)

    def _restart(self, member: Member, cause: str, since: float) -> None:
        """Give up the task in a seat, and with it every task that cannot go on without it."""
        if not self._recover:
            self.fail(f"{member} was lost: {cause}", ClusterError.exit_code)
        if self.outcome:
            return
        chief_at_work = member.slot == CHIEF and member.phase in (Phase.RUNNING, Phase.FAILED)
        chief_holds_state = chief_at_work and not (self._managed_session and self.wanted[PS])
        everyone = self._released and (member.is_ps or chief_holds_state or self._plain)
        if self._stop_since is not None:
            if member.is_ps or member.slot == CHIEF:
                self.totals.note(
                    f"{member} was lost while the run stopped, so the last checkpoint may be older: {cause}"
                )
                self.outcome = STOPPED
        elif member.leaving_since is None:
            effect = explain.effect(everyone, member.is_ps or self._plain)
            waits_for = None if everyone or member.is_ps else member.slot
            self.totals.restarts.append(Restart(str(member), cause, effect, since, waits_for, self._incarnation))
        for affected in [member, *self.members.values()] if everyone else [member]:
            affected.incarnation, affected.pending_blame = 0, None
        if everyone:
            self.generation += 1
            self._released = self._has_moved = False
            self._moved_at = None
            self._done.clear()
            self.totals.rolled_back = True

    def _resize(self, containers: Sequence[Container]) -> None:
        for member in list(self.members.values()):
            if member.leaving_since is None and member.heartbeat.index >= self.wanted[member.heartbeat.role]:
                member.leaving_since = self._now
            if member.leaving_since is not None and not self._is_finishing(member, member.leaving_since):
                self._dismiss(member.container.id)
                self._done.discard(member.slot)
                self._addresses.pop(member.slot, None)
        if not self._recover:
            return
        ps_first = self._make_room(containers)
        for role in ROLES:
            held = [c for c in containers if c.role == role and c.id not in self.gone]
            wanted = 0 if ps_first and role != PS else self.wanted[role]
            self._actions.add += [(role, self._size[role])] * (wanted - len(held))
            staying = len(held) - sum(member.leaving_since is not None for member in self._role(role))
            requested = [container for container in held if container.state == "requested"]
            for container in requested[: max(0, staying - wanted)]:
                self._dismiss(container.id)

    def _make_room(self, containers: Sequence[Container]) -> bool:
        """On a full queue, workers give way to a ps or the chief. Returns whether their requests must be withdrawn.

        YARN serves our requests in order, so a worker's that does not fit holds up every later one.
        """
        requested = {c.role for c in containers if c.state == "requested" and c.id not in self.gone}
        workers = sorted(self._role(WORKER), key=lambda member: member.slot)
        chiefless = WORKER in requested and workers and workers[0].slot != CHIEF and CHIEF not in self._done
        if not (PS in requested or chiefless):
            self._squeezed_since = self._made_room_at = self._now
        elif self._now - self._made_room_at > MAKE_ROOM_SECONDS and len(workers) > self._workers_needed() - bool(
            chiefless
        ):
            self._made_room_at = self._now
            self.totals.note(f"{workers[-1]} gave up its container, to make room for a ps or the chief")
            self._dismiss(workers[-1].container.id)
        return PS in requested and self._now - self._squeezed_since > PS_FIRST_SECONDS

    def _workers_needed(self) -> int:
        """Once training has begun, it can go on with the chief alone."""
        if self.has_started and not self._plain:
            return 1
        return min(self._min_workers or self.wanted[WORKER], self.wanted[WORKER])

    def _is_finishing(self, member: Member, since: float) -> bool:
        """Whether a worker that was asked to leave has work to hand back, and time left for that."""
        able = member.phase == Phase.RUNNING and member.heartbeat.managed_session
        return able and self._now - since <= self.limits.stop_timeout

    def _start_tasks(self, may_start: bool) -> None:
        for member in self.members.values():
            if not member.incarnation and member.slot not in self._done and member.leaving_since is None:
                self._incarnation += 1
                member.incarnation, member.started_at = self._incarnation, self._now
        ready = {member.slot for member in self.members.values() if member.phase == Phase.WAITING}
        if may_start and not self._released and not self._lacking(ready):
            self._released = self.has_started = True

    def _lacking(self, present: set[Slot]) -> dict[str, int]:
        """How many of each role training cannot do without."""
        workers = {slot for slot in present if slot[0] == WORKER}
        lacking = {
            PS: sum((PS, index) not in present for index in range(self.wanted[PS])),
            WORKER: max(self._workers_needed() - len(workers), CHIEF not in present),
        }
        return {role: int(count) for role, count in lacking.items() if count > 0}

    # When it ends

    def _check_end(self) -> None:
        workers = self._role(WORKER)
        everyone = all((WORKER, index) in self._done for index in range(self.wanted[WORKER]))
        early_stop = everyone or (
            CHIEF in self._done and (self._managed_session or self._chief or self._min_workers is not None)
        )
        # The workers of a plain job with a chief are servers, which never end.
        awaited = [] if self._chief else [*workers, *self._role(EVALUATOR)]
        if early_stop and not any(member.at_work for member in awaited) and not self._doubted():
            self._ending = (SUCCEEDED, self._now)
        elif self._stop_since is None or self._doubted():
            return
        elif not any(self._is_finishing(member, self._stop_since) for member in workers):
            if any(member.phase == Phase.RUNNING for member in workers if member.slot == CHIEF):
                self.totals.note(explain.unsaved(self._managed_session, self.limits.stop_timeout))
            self.outcome = STOPPED

    def _doubted(self) -> bool:
        return any(member.phase == Phase.FAILED for member in self.members.values())

    def _check_deadlines(self, containers: Sequence[Container]) -> None:
        limits, now = self.limits, self._now
        silent = [c for c in containers if c.id not in self.gone and c.id not in self.members]
        lacking = self._lacking({member.slot for member in self.members.values()} | self._done)
        if CHIEF in self._done and not any(member.at_work for member in self._role(WORKER)):
            lacking[WORKER] = sum((WORKER, index) not in self._done for index in range(self.wanted[WORKER]))
        if not lacking or self._short_since is None:
            self._short_since = now if lacking else None
        elif now - self._short_since > limits.allocation_timeout:
            error = explain.not_granted(lacking, self.granted, self.wanted, limits.allocation_timeout, self._recover)
            self.fail(error, ClusterError.exit_code)
        for container in silent:
            if now - self._granted_at.get(container.id, now) > limits.startup_timeout:
                self._lose(container, explain.no_report(limits.startup_timeout), explain.Ending.EXITED)
        for member in self.members.values():
            if member.phase == Phase.STARTING and now - member.started_at > limits.startup_timeout:
                error = explain.no_address(str(member), limits.startup_timeout)
                self._ending = (Outcome("failed", ClusterError.exit_code, error), now)
        self._check_stall()

    def _check_stall(self) -> None:
        running = [member.heartbeat for member in self._role(WORKER) if member.phase == Phase.RUNNING]
        recovering = self._lacking({s.slot for s in self.members.values() if s.phase == Phase.RUNNING} | self._done)
        watched = self._has_moved or any(heartbeat.in_session for heartbeat in running)
        if self._moved_at is None or not (running and watched) or recovering or any(r.busy for r in running):
            self._moved_at = self._now
        allowed = self.limits.stall_timeout if self._has_moved else self.limits.startup_timeout
        if self._now - self._moved_at > allowed and not self._ending:
            error = explain.stall(self._has_moved, self.totals.step, allowed)
            self._ending = (Outcome("failed", JobError.exit_code, error), self._now)

    def _hear_last_words(self, outcome: Outcome, since: float) -> None:
        """Before a success the ps get time to leave, and before a hang is reported the stacks get time to come."""
        at_work = sorted((member for member in self.members.values() if member.at_work), key=lambda member: member.slot)
        late = self._now - since > GRACE_SECONDS
        if outcome.error:
            if late or all(member.heartbeat.stacks for member in at_work):
                self.fail(explain.with_stacks(outcome.error, at_work), outcome.exit_code)
        elif raised := [
            member for member in at_work if member.phase == Phase.FAILED and member.heartbeat.fault == Fault.ERROR
        ]:
            self.fail(explain.failure(raised[0]), JobError.exit_code)
        elif late or not at_work:
            self.outcome = outcome

    # What to tell the containers

    def _desired(self, member: Member) -> DesiredState:
        hung = bool(self._ending and self._ending[0].error)
        if member.is_ps:
            finish = bool(self._ending) and not hung
        else:
            finish = self._stop_since is not None or member.leaving_since is not None
        return DesiredState(member.incarnation, self._cluster_for(member), finish, hung, self._early_stop)

    def _cluster_for(self, member: Member) -> dict[str, list[str]] | None:
        if not self._released or member.phase != Phase.WAITING:
            return None
        if not member.is_ps and any(ps.phase not in (Phase.RUNNING, Phase.DONE) for ps in self._role(PS)):
            return None
        cluster = {}
        for role in SERVER_ROLES:
            addresses = [self._addresses.get((role, index), "") for index in range(self.wanted[role])]
            cluster[role] = list(itertools.dropwhile(lambda address: not address, addresses[::-1]))[::-1]
        return cluster
