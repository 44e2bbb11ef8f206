"""Every decision of a run, as a state machine over snapshots and a clock. It does no I/O."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from yarn_bootstrap.cluster import causes
from yarn_bootstrap.cluster.messages import (
    EVALUATOR,
    PS,
    ROLES,
    SERVER_ROLES,
    WORKER,
    Container,
    Fault,
    Limits,
    Orders,
    Phase,
    Report,
)
from yarn_bootstrap.cluster.seats import CHIEF, Restart, Seat, Slot, Tally
from yarn_bootstrap.errors import STOPPED_EXIT_CODE, ClusterError, JobError, UsageError

FAILED_STARTS = 3  # containers of one role in a row that end before they report
STORAGE_RETRIES = 3
PS_FIRST_SECONDS, MAKE_ROOM_SECONDS = 8, 30
LAST_WORDS_SECONDS = 4  # for stacks to arrive, or a ps to leave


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

    reports: Mapping[str, Report]
    containers: Sequence[Container]
    may_start: bool = True  # the checkpoint directory is ours
    stop: bool = False
    workers: int | None = None


@dataclass
class Actions:
    orders: dict[str, Orders] = field(default_factory=dict)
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
        self.seats: dict[str, Seat] = {}
        self.tally = Tally()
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
        self._released = self._helper = self._enough = False
        self._spent = self._storage_faults = 0
        self._failed_starts = dict.fromkeys(ROLES, 0)
        self._short_since: float | None = None
        self._moved_at: float | None = None
        self._has_moved = False
        self._stop_since: float | None = None
        self._ending: tuple[Outcome, float] | None = None
        self._now = self._squeezed_since = self._made_room_at = 0.0
        self._actions = Actions()

    def step(self, snapshot: Snapshot, now: float) -> Actions:
        self._now, self._actions = now, Actions()
        self._observe(snapshot)
        if not self._ending:
            self._mend()
        if not (self._ending or self.outcome):
            self._check_end()
        if not (self._ending or self.outcome) and self._stop_since is None:
            self._resize(snapshot.containers)
            self._start_tasks(snapshot.may_start)
            self._check_deadlines(snapshot.containers)
        if self._ending and not self.outcome:
            self._hear_last_words(*self._ending)
        self._actions.orders = {container: self._orders(seat) for container, seat in self.seats.items()}
        return self._actions

    def live(self) -> dict[int, str]:
        """The role of each incarnation that is wanted."""
        return {seat.incarnation: seat.report.role for seat in self.seats.values() if seat.at_work}

    def fail(self, error: str, exit_code: int) -> None:
        """The first cause stands."""
        self.outcome = self.outcome or Outcome("failed", exit_code, error)

    def _role(self, role: str) -> list[Seat]:
        return [seat for seat in self.seats.values() if seat.report.role == role]

    # What happened

    def _observe(self, snapshot: Snapshot) -> None:
        containers = [container for container in snapshot.containers if container.id not in self.gone]
        for container in containers:
            if report := snapshot.reports.get(container.id):
                self._hear(container, report)
            if container.state == "running":
                self._granted_at.setdefault(container.id, self._now)
        if snapshot.stop and self._stop_since is None:
            self._stop_since = self._now
        if snapshot.workers and self.scalable:
            self.wanted[WORKER] = snapshot.workers
        for container in containers:
            if container.state == "ended":
                self._lose(container, *causes.of_ended_container(container))
        self.granted = {role: sum(c.role == role and c.state == "running" for c in containers) for role in ROLES}

    def _hear(self, container: Container, report: Report) -> None:
        if container.id not in self.seats:
            self.seats[container.id] = Seat(container, report, self._now)
            self.tally.seats[report.role, report.index] = self.seats[container.id]
            self._failed_starts[container.role] = 0
        seat = self.seats[container.id]
        if report.beat != seat.report.beat:
            seat.heard_at = self._now
        seat.report = report
        if not seat.incarnation or report.incarnation != seat.incarnation:
            return
        if self.tally.add(report, self._now, steps=not self._plain and report.role != EVALUATOR):
            self._moved_at, self._has_moved = self._now, True
        self._helper |= report.helper
        self._enough |= report.enough
        if report.port:
            self._addresses[seat.slot] = f"{report.host}:{report.port}"
        if report.phase == Phase.DONE and not seat.is_ps and seat.leaving_since is None:
            self._done.add(seat.slot)
        if report.wants_stop and self._stop_since is None:
            self._stop_since = self._now
            self.tally.note(f"{seat} was sent a signal to stop, so the run stops")

    def _dismiss(self, container: str) -> None:
        self.gone.add(container)
        if seat := self.seats.pop(container, None):
            seat.dismissed = True

    def _lose(self, container: Container, cause: str, kind: causes.Ending) -> None:
        """A container has ended or gone silent. That is no fault of the job's, and spends no budget."""
        seat = self.seats.get(container.id)
        self._dismiss(container.id)
        if self._ending or (seat and not seat.at_work and kind != causes.Ending.MEMORY):
            return
        who = str(seat or f"a {container.role} container on {container.host or 'no host yet'}")
        if kind == causes.Ending.MEMORY:
            self._grow(container, who, cause)
        elif not seat and kind == causes.Ending.EXITED:
            self._failed_starts[container.role] += 1
            if self._failed_starts[container.role] >= FAILED_STARTS or not self._recover:
                self.fail(f"{who} ended before its task could start: {cause}{self._start_hint}", ClusterError.exit_code)
        if seat and seat.at_work:
            self._restart(seat, cause, seat.heard_at)

    def _grow(self, container: Container, who: str, cause: str) -> None:
        role, sizes = container.role, self._sizes.get(container.role, ())
        if container.size + 1 >= len(sizes):
            self.fail(causes.out_of_memory(who, cause, role, sizes), JobError.exit_code)
        else:
            self._size[role] = max(self._size[role], container.size + 1)
            self.tally.note(causes.more_memory(who, cause, role, sizes[self._size[role]]))

    # What to do about it

    def _mend(self) -> None:
        """Losses come first, those of a ps before all, since they explain the errors that follow them."""
        for seat in sorted(self.seats.values(), key=lambda seat: not seat.is_ps):
            if self._now - seat.heard_at > self.limits.heartbeat_timeout:
                self._lose(seat.container, causes.silence(self.limits.heartbeat_timeout), causes.Ending.TAKEN)
            elif seat.phase == Phase.FAILED and seat.report.fault in (Fault.KILLED, Fault.FROZEN, Fault.STORAGE):
                self._retry(seat)
        failed = [seat for seat in self.seats.values() if seat.phase == Phase.FAILED]
        if not failed or self.outcome:
            return
        first = min(failed, key=lambda seat: (seat.report.fault == Fault.PEER, seat.report.failed_at))
        if not self._ps_cleared(first):
            return
        if first.report.fault == Fault.PEER:
            self._retry(first)
        else:
            error = UsageError if first.report.fault == Fault.USAGE else JobError
            self.fail(causes.failure(first), error.exit_code)

    def _ps_cleared(self, failed: Seat) -> bool:
        """An error is the job's own only if every ps, or in a plain job every task, has been heard from since."""
        if failed.doubt is None:
            peers = self.seats.values() if self._plain else self._role(PS)
            serving = [seat for seat in peers if seat is not failed and seat.phase == Phase.RUNNING]
            failed.doubt = {seat.container.id: seat.report.beat + 2 for seat in serving}
        return all(ps in self.seats and self.seats[ps].report.beat >= beat for ps, beat in failed.doubt.items())

    def _retry(self, seat: Seat) -> None:
        self._spent += 1
        self._storage_faults += seat.report.fault == Fault.STORAGE
        if not self._recover:
            self.fail(causes.failure(seat), ClusterError.exit_code)
        elif self._storage_faults > STORAGE_RETRIES:
            self.fail(f"{causes.failure(seat)}\n  It was tried {self._storage_faults} times.", ClusterError.exit_code)
        elif self._spent > self.limits.max_restarts:
            self.fail(causes.out_of_restarts(seat, self.limits.max_restarts), ClusterError.exit_code)
        else:
            frozen = seat.report.fault == Fault.FROZEN
            self._restart(seat, seat.report.message, self._now - frozen * self.limits.heartbeat_timeout)

    def _restart(self, seat: Seat, cause: str, since: float) -> None:
        """Give up the task in a seat, and with it every task that cannot go on without it."""
        if not self._recover:
            self.fail(f"{seat} was lost: {cause}", ClusterError.exit_code)
        if self.outcome:
            return
        chief_at_work = seat.slot == CHIEF and seat.phase in (Phase.RUNNING, Phase.FAILED)
        chief_holds_state = chief_at_work and not (self._helper and self.wanted[PS])
        everyone = self._released and (seat.is_ps or chief_holds_state or self._plain)
        if self._stop_since is not None:
            if seat.is_ps or seat.slot == CHIEF:
                self.tally.note(f"{seat} was lost while the run stopped, so the last checkpoint may be older: {cause}")
                self.outcome = STOPPED
        elif seat.leaving_since is None:
            effect = causes.effect(everyone, seat.is_ps or self._plain)
            waits_for = None if everyone or seat.is_ps else seat.slot
            self.tally.restarts.append(Restart(str(seat), cause, effect, since, waits_for, self._incarnation))
        for affected in [seat, *self.seats.values()] if everyone else [seat]:
            affected.incarnation, affected.doubt = 0, None
        if everyone:
            self.generation += 1
            self._released = self._has_moved = False
            self._moved_at = None
            self._done.clear()
            self.tally.rolled_back = True

    def _resize(self, containers: Sequence[Container]) -> None:
        for seat in list(self.seats.values()):
            if seat.leaving_since is None and seat.report.index >= self.wanted[seat.report.role]:
                seat.leaving_since = self._now
            if seat.leaving_since is not None and not self._is_finishing(seat, seat.leaving_since):
                self._dismiss(seat.container.id)
                self._done.discard(seat.slot)
                self._addresses.pop(seat.slot, None)
        if not self._recover:
            return
        ps_first = self._make_room(containers)
        for role in ROLES:
            held = [c for c in containers if c.role == role and c.id not in self.gone]
            wanted = 0 if ps_first and role != PS else self.wanted[role]
            self._actions.add += [(role, self._size[role])] * (wanted - len(held))
            staying = len(held) - sum(seat.leaving_since is not None for seat in self._role(role))
            requested = [container for container in held if container.state == "requested"]
            for container in requested[: max(0, staying - wanted)]:
                self._dismiss(container.id)

    def _make_room(self, containers: Sequence[Container]) -> bool:
        """On a full queue, workers give way to a ps or the chief. Returns whether their requests must be withdrawn.

        YARN serves our requests in order, so a worker's that does not fit holds up every later one.
        """
        requested = {c.role for c in containers if c.state == "requested" and c.id not in self.gone}
        workers = sorted(self._role(WORKER), key=lambda seat: seat.slot)
        chiefless = WORKER in requested and workers and workers[0].slot != CHIEF and CHIEF not in self._done
        if not (PS in requested or chiefless):
            self._squeezed_since = self._made_room_at = self._now
        elif self._now - self._made_room_at > MAKE_ROOM_SECONDS and len(workers) > self._workers_needed() - bool(
            chiefless
        ):
            self._made_room_at = self._now
            self.tally.note(f"{workers[-1]} gave up its container, to make room for a ps or the chief")
            self._dismiss(workers[-1].container.id)
        return PS in requested and self._now - self._squeezed_since > PS_FIRST_SECONDS

    def _workers_needed(self) -> int:
        """Once training has begun, it can go on with the chief alone."""
        if self.has_started and not self._plain:
            return 1
        return min(self._min_workers or self.wanted[WORKER], self.wanted[WORKER])

    def _is_finishing(self, seat: Seat, since: float) -> bool:
        """Whether a worker that was asked to leave has work to hand back, and time left for that."""
        able = seat.phase == Phase.RUNNING and seat.report.helper
        return able and self._now - since <= self.limits.stop_timeout

    def _start_tasks(self, may_start: bool) -> None:
        for seat in self.seats.values():
            if not seat.incarnation and seat.slot not in self._done and seat.leaving_since is None:
                self._incarnation += 1
                seat.incarnation, seat.started_at = self._incarnation, self._now
        ready = {seat.slot for seat in self.seats.values() if seat.phase == Phase.WAITING}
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
        enough = everyone or (CHIEF in self._done and (self._helper or self._chief or self._min_workers is not None))
        # The workers of a plain job with a chief are servers, which never end.
        awaited = [] if self._chief else [*workers, *self._role(EVALUATOR)]
        if enough and not any(seat.at_work for seat in awaited) and not self._doubted():
            self._ending = (SUCCEEDED, self._now)
        elif self._stop_since is None or self._doubted():
            return
        elif not any(self._is_finishing(seat, self._stop_since) for seat in workers):
            if any(seat.phase == Phase.RUNNING for seat in workers if seat.slot == CHIEF):
                self.tally.note(causes.unsaved(self._helper, self.limits.stop_timeout))
            self.outcome = STOPPED

    def _doubted(self) -> bool:
        return any(seat.phase == Phase.FAILED for seat in self.seats.values())

    def _check_deadlines(self, containers: Sequence[Container]) -> None:
        limits, now = self.limits, self._now
        unseated = [c for c in containers if c.id not in self.gone and c.id not in self.seats]
        lacking = self._lacking({seat.slot for seat in self.seats.values()} | self._done)
        if CHIEF in self._done and not any(seat.at_work for seat in self._role(WORKER)):
            lacking[WORKER] = sum((WORKER, index) not in self._done for index in range(self.wanted[WORKER]))
        if not lacking or self._short_since is None:
            self._short_since = now if lacking else None
        elif now - self._short_since > limits.allocation_timeout:
            error = causes.not_granted(lacking, self.granted, self.wanted, limits.allocation_timeout, self._recover)
            self.fail(error, ClusterError.exit_code)
        for container in unseated:
            if now - self._granted_at.get(container.id, now) > limits.startup_timeout:
                self._lose(container, causes.no_report(limits.startup_timeout), causes.Ending.EXITED)
        for seat in self.seats.values():
            if seat.phase == Phase.STARTING and now - seat.started_at > limits.startup_timeout:
                error = causes.no_address(str(seat), limits.startup_timeout)
                self._ending = (Outcome("failed", ClusterError.exit_code, error), now)
        self._check_stall()

    def _check_stall(self) -> None:
        running = [seat.report for seat in self._role(WORKER) if seat.phase == Phase.RUNNING]
        recovering = self._lacking({s.slot for s in self.seats.values() if s.phase == Phase.RUNNING} | self._done)
        watched = self._has_moved or any(report.in_session for report in running)
        if self._moved_at is None or not (running and watched) or recovering or any(r.busy for r in running):
            self._moved_at = self._now
        allowed = self.limits.stall_timeout if self._has_moved else self.limits.startup_timeout
        if self._now - self._moved_at > allowed and not self._ending:
            error = causes.stall(self._has_moved, self.tally.step, allowed)
            self._ending = (Outcome("failed", JobError.exit_code, error), self._now)

    def _hear_last_words(self, outcome: Outcome, since: float) -> None:
        """Before a success the ps get time to leave, and before a hang is reported the stacks get time to come."""
        at_work = sorted((seat for seat in self.seats.values() if seat.at_work), key=lambda seat: seat.slot)
        late = self._now - since > LAST_WORDS_SECONDS
        if outcome.error:
            if late or all(seat.report.stacks for seat in at_work):
                self.fail(causes.with_stacks(outcome.error, at_work), outcome.exit_code)
        elif raised := [seat for seat in at_work if seat.phase == Phase.FAILED and seat.report.fault == Fault.ERROR]:
            self.fail(causes.failure(raised[0]), JobError.exit_code)
        elif late or not at_work:
            self.outcome = outcome

    # What to tell the containers

    def _orders(self, seat: Seat) -> Orders:
        hung = bool(self._ending and self._ending[0].error)
        if seat.is_ps:
            finish = bool(self._ending) and not hung
        else:
            finish = self._stop_since is not None or seat.leaving_since is not None
        return Orders(seat.incarnation, self._cluster_for(seat), finish, hung, self._enough)

    def _cluster_for(self, seat: Seat) -> dict[str, list[str]] | None:
        if not self._released or seat.phase != Phase.WAITING:
            return None
        if not seat.is_ps and any(ps.phase not in (Phase.RUNNING, Phase.DONE) for ps in self._role(PS)):
            return None
        cluster = {}
        for role in SERVER_ROLES:
            addresses = [self._addresses.get((role, index), "") for index in range(self.wanted[role])]
            cluster[role] = list(itertools.dropwhile(lambda address: not address, addresses[::-1]))[::-1]
        return cluster
