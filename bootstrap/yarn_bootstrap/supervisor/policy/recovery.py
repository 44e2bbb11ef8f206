"""What to do about a container or a task that is lost: start it again, with how much memory, or fail the run."""

import collections
from collections.abc import Mapping, Sequence

from yarn_bootstrap.errors import ClusterError, JobError, UsageError
from yarn_bootstrap.protocol.config import RunConfig
from yarn_bootstrap.protocol.messages import PS, ROLES, Container, Fault, Phase
from yarn_bootstrap.supervisor.policy import explain
from yarn_bootstrap.supervisor.policy.explain import Ending
from yarn_bootstrap.supervisor.policy.lifecycle import STOPPED, Lifecycle, Stage
from yarn_bootstrap.supervisor.policy.membership import CHIEF, Member, Membership
from yarn_bootstrap.supervisor.policy.totals import Restart, Totals

FAILED_STARTS = 3  # containers of one role in a row that end before their first heartbeat
STORAGE_RETRIES = 3


class Recovery:
    def __init__(
        self,
        config: RunConfig,
        members: Membership,
        lifecycle: Lifecycle,
        totals: Totals,
        sizes: Mapping[str, Sequence[int]],
        start_hint: str,
    ) -> None:
        self.size = dict.fromkeys(ROLES, 0)  # of each role's next container, as an index into its sizes
        self._config, self._members, self._lifecycle, self._totals = config, members, lifecycle, totals
        self._sizes, self._start_hint = sizes, start_hint
        self._spent = collections.Counter[str]()  # restarts, by fault
        self._failed_starts = dict.fromkeys(ROLES, 0)
        self._pending_blame: dict[int, dict[str, int]] = {}  # by failed task, the heartbeat that clears each peer

    def step(self, containers: Sequence[Container], joined: Sequence[Member], now: float) -> None:
        """Losses come first, those of a ps before all, since they explain the errors that follow them."""
        timeout = self._config.heartbeat_timeout
        self._failed_starts |= {member.container.role: 0 for member in joined}
        for container in containers:
            if container.state == "ended" and container.id not in self._members.gone:
                self.lose(container, *explain.of_ended_container(container))
        if self._lifecycle.stage >= Stage.ENDING:
            return
        for member in sorted(self._members, key=lambda member: not member.is_ps):
            if now - member.heard_at > timeout:
                self.lose(member.container, explain.silence(timeout), Ending.TAKEN)
            elif member.phase == Phase.FAILED and member.heartbeat.fault in (Fault.KILLED, Fault.FROZEN, Fault.STORAGE):
                self._retry(member, now - timeout * (member.heartbeat.fault == Fault.FROZEN))
        failed = [member for member in self._members if member.phase == Phase.FAILED]
        first = min(failed, key=lambda m: (m.heartbeat.fault == Fault.PEER, m.heartbeat.failed_at), default=None)
        if not first or not self._are_peers_cleared(first):
            return
        if first.heartbeat.fault == Fault.PEER:
            self._retry(first, now)
        else:
            error = UsageError if first.heartbeat.fault == Fault.USAGE else JobError
            self._lifecycle.fail(explain.failure(first), error.exit_code)

    def lose(self, container: Container, cause: str, kind: Ending) -> None:
        """A container has ended or gone silent. That is no fault of the job's, and spends no budget."""
        member, role = self._members.by_container.get(container.id), container.role
        self._members.dismiss(container.id)
        if self._lifecycle.stage >= Stage.ENDING or (member and not member.at_work and kind != Ending.MEMORY):
            return
        who = str(member or f"a {role} container on {container.host or 'no host yet'}")
        if kind == Ending.MEMORY:
            self._grow(container, who, cause)
        elif not member and kind == Ending.EXITED:
            self._failed_starts[role] += 1
            if self._failed_starts[role] >= FAILED_STARTS or not self._members.recover:
                self._give_up(f"{who} ended before its task could start: {cause}{self._start_hint}")
        if member and member.at_work:
            self._restart(member, cause, member.heard_at)

    def _give_up(self, error: str) -> None:
        self._lifecycle.fail(error, ClusterError.exit_code)

    def _grow(self, container: Container, who: str, cause: str) -> None:
        role, sizes = container.role, self._sizes.get(container.role, ())
        if container.size + 1 >= len(sizes):
            self._lifecycle.fail(explain.out_of_memory(who, cause, role, sizes), JobError.exit_code)
        else:
            self.size[role] = max(self.size[role], container.size + 1)
            self._totals.note(explain.more_memory(who, cause, role, sizes[self.size[role]]))

    def _are_peers_cleared(self, failed: Member) -> bool:
        """An error is the job's own only if every ps, or in a plain job every task, has been heard from since."""
        peers, members = self._members if self._config.plain else self._members.of(PS), self._members.by_container
        serving = {m.container.id: m.heartbeat.sequence + 2 for m in peers if m.phase == Phase.RUNNING}
        awaited = self._pending_blame.setdefault(failed.incarnation, serving)
        return all(peer in members and members[peer].heartbeat.sequence >= due for peer, due in awaited.items())

    def _retry(self, member: Member, since: float) -> None:
        self._spent[member.heartbeat.fault] += 1
        if not self._members.recover:
            self._give_up(explain.failure(member))
        elif self._spent[Fault.STORAGE] > STORAGE_RETRIES:
            self._give_up(f"{explain.failure(member)}\n  It was tried {self._spent[Fault.STORAGE]} times.")
        elif self._spent.total() > self._config.max_restarts:
            self._give_up(explain.out_of_restarts(member, self._config.max_restarts))
        else:
            self._restart(member, member.heartbeat.message, since)

    def _restart(self, member: Member, cause: str, since: float) -> None:
        """Give up a member's task, and with it every task that cannot go on without it."""
        members, plain = self._members, self._config.plain
        if not members.recover:
            self._give_up(f"{member} was lost: {cause}")
        if self._lifecycle.outcome:
            return
        chief_at_work = member.slot == CHIEF and member.phase in (Phase.RUNNING, Phase.FAILED)
        chief_holds_state = chief_at_work and not (members.managed_session and members.wanted[PS])
        everyone = members.is_released and (member.is_ps or chief_holds_state or plain)
        if self._lifecycle.stage == Stage.STOPPING:
            if member.is_ps or member.slot == CHIEF:
                self._totals.note(
                    f"{member} was lost while the run stopped, so the last checkpoint may be older: {cause}"
                )
                self._lifecycle.end(STOPPED)
        elif member.leaving_since is None:
            effect = explain.effect(everyone, member.is_ps or plain)
            waits_for = None if everyone or member.is_ps else member.slot
            self._totals.restarts.append(
                Restart(str(member), cause, effect, since, waits_for, members.last_incarnation)
            )
        members.give_up(member, everyone)
